"""Where a model's layout comes from: a template if one is given, ptq's own table, or else llama.cpp's converter."""

from dataclasses import replace
from pathlib import Path

from ptq.export.gguf.conversion import listed_layout
from ptq.export.gguf.converter import FETCH_IT, ConverterError, converter_for, find_checkout
from ptq.export.gguf.general import general_metadata
from ptq.export.gguf.placement import EMBEDDING, Layout, NotListedError, to_metadata
from ptq.export.gguf.template import MismatchError, template_layout
from ptq.export.gguf.tokenizer import chat_metadata, describe_tokenizer
from ptq.model.skeleton import Skeleton
from ptq.util.messages import PtqError

UNCHECKED = "No build of llama.cpp at hand runs this model, so ptq could not check that it computes it rightly."


def _with_tokenizer(layout: Layout, skeleton: Skeleton) -> Layout:
    embedding = next(placement for placement in layout.placements if placement.name == EMBEDDING)
    general = general_metadata(skeleton.source, layout)
    name = general["general.name"].value
    metadata, conditions = describe_tokenizer(skeleton.source, embedding.shape[0], name, layout.architecture)
    metadata |= to_metadata({f"{layout.architecture}.vocab_size": embedding.shape[0]})
    return replace(layout, metadata=general | layout.metadata | metadata, conditions=layout.conditions + conditions)


def _from_template(skeleton: Skeleton, template: str | Path) -> Layout:
    """How to chat and when to stop are the model's own, as a fine-tune may change those alone."""
    layout = template_layout(skeleton, template)
    if "tokenizer.ggml.tokens" not in layout.metadata:
        return layout
    tokens = layout.metadata["tokenizer.ggml.tokens"].value
    return replace(layout, metadata=layout.metadata | chat_metadata(skeleton.source, len(tokens)))


def _from_converter(skeleton: Skeleton, llama_cpp: str | None, reason: NotListedError) -> Layout:
    if skeleton.quantization:
        raise PtqError(f"{reason} Quantize the original, with --llama-cpp.") from reason
    checkout = find_checkout(llama_cpp)
    if checkout is None:
        raise PtqError(f"{reason} {FETCH_IT}") from reason
    converter = converter_for(checkout, skeleton)
    try:
        layout = _from_template(skeleton, converter.language_model())
    except ConverterError as error:
        raise PtqError(f"{reason} And {error}") from error
    except MismatchError as error:
        raise PtqError(f"The file from llama.cpp's converter {error.reason}. Choose another --format.") from error
    return replace(layout, converter=converter)


def checked_in_llama_cpp(layout: Layout) -> Layout:
    if layout.converter is None or layout.converter.is_faithful:
        return layout
    if layout.converter.is_faithful is None:
        return replace(layout, conditions=[*layout.conditions, UNCHECKED])
    raise PtqError(
        f"Even unquantized, llama.cpp computes other logits for this {layout.architecture} model than transformers "
        "does. It or its converter may ignore a setting of config.json. Update them, or choose another --format."
    )


def find_layout(
    skeleton: Skeleton, template: str | Path | None = None, llama_cpp: str | None = None, with_tokenizer: bool = True
) -> Layout:
    if template:
        return _from_template(skeleton, template)
    try:
        layout = listed_layout(skeleton)
        return _with_tokenizer(layout, skeleton) if with_tokenizer else layout
    except NotListedError as error:
        return _from_converter(skeleton, llama_cpp, error)

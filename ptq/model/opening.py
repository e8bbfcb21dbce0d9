"""From whatever a user has, be it a checkpoint, an adapter or an object, to the Source that it stands for."""

import os

import torch

from ptq.model.keys import parameter_names
from ptq.model.skeleton import build_skeleton, with_untied_head
from ptq.sources.adapter import MERGE_IT, Adapter
from ptq.sources.foreign import ForeignSource, foreign_layout
from ptq.sources.fp8 import Fp8Source, is_fp8
from ptq.sources.memory import MemorySource
from ptq.sources.merged import MergedSource
from ptq.sources.mxfp4 import Mxfp4Source, is_mxfp4
from ptq.sources.opening import open_base_and_adapter
from ptq.sources.source import ModelRef, Source
from ptq.sources.stale_config import WithoutStaleQuantization, has_stale_quantization
from ptq.util.errors import PtqError


def _dequantized(source: Source, remedy: str = "Start from the original model.") -> Source:
    if is_fp8(source):
        source = Fp8Source(source)
    elif is_mxfp4(source):
        source = Mxfp4Source(source)
    if getattr(source.load_config(), "quantization_config", None) or foreign_layout(source):
        raise PtqError(f"{source.name} is already quantized, and not to FP8 or MXFP4. {remedy}")
    return source


def _merged(base: Source, adapter: Adapter) -> Source:
    skeleton = build_skeleton(base)
    changes = adapter.changes()
    names = parameter_names(skeleton.model, changes)
    by_parameter = {names.get(name, name): change for name, change in changes.items()}
    for copy, original in skeleton.tied.items():
        if original in by_parameter and by_parameter[original].token_rows:  # which PEFT keeps tied
            by_parameter.setdefault(copy, by_parameter[original])
    if not {*skeleton.tied, *skeleton.tied.values()}.isdisjoint(by_parameter):
        skeleton = with_untied_head(skeleton)  # the adapter changes each on its own

    of_vocabulary = {
        f"{skeleton.embedding_matrix}.weight",
        f"{skeleton.head_name}.weight",
        f"{skeleton.head_name}.bias",
    }
    of_vocabulary &= skeleton.keys.keys()
    vocabulary = adapter.vocabulary_size([by_parameter.get(name) for name in of_vocabulary])
    for name, change in by_parameter.items():
        if name not in skeleton.keys:
            raise PtqError(f"{adapter.name} changes {name}, which {base.name} does not store so. {MERGE_IT}")
        shape = skeleton.source.headers[skeleton.keys[name]].shape
        if vocabulary and name in of_vocabulary:
            shape = torch.Size([vocabulary, *shape[1:]])
        adapter.check_fits(name, change, shape, name in skeleton.transposed)
    by_key = {skeleton.keys[name]: change for name, change in by_parameter.items()}
    conv1d = {skeleton.keys[name] for name in skeleton.transposed}
    return MergedSource(skeleton.source, adapter, by_key, conv1d, vocabulary)


def _open(ref: ModelRef) -> Source:
    if not isinstance(ref.model, str | os.PathLike):
        if ref.revision:
            raise PtqError("revision is for models on the Hub. Leave it out.")
        return getattr(ref.model, "ptq_source", None) or MemorySource(ref.model, ref.tokenizer, ref.trust_remote_code)
    if ref.tokenizer is not None:
        raise PtqError(f"tokenizer= is for a model in memory, and {ref.model} has its own. Leave it out.")
    stored, adapter = open_base_and_adapter(ref)
    source = WithoutStaleQuantization(stored) if has_stale_quantization(stored) else stored
    if adapter is None:
        return source
    return _merged(_dequantized(source, f"Name the 16-bit model under {adapter.name} with --base."), adapter)


def check_base_is_used(ref: ModelRef, *sources: Source | None) -> None:
    if ref.base and not any(source and source.origin.base for source in sources):
        raise PtqError("--base names the base of a LoRA adapter, and no adapter is given. Leave it out.")


def open_unquantized(ref: ModelRef) -> Source:
    """A model to quantize or calibrate."""
    return _dequantized(_open(ref))


def open_runnable(ref: ModelRef) -> Source:
    """A model to run, quantized or not, with its weights fetched."""
    source = _open(ref)
    source.fetch()
    if foreign_layout(source):
        return ForeignSource(source)
    is_deepseek_layout = (source.config.get("quantization_config") or {}).get("quant_method") == "fp8"
    has_no_kernel_of_ours = (is_deepseek_layout and is_fp8(source)) or is_mxfp4(source)
    return _dequantized(source) if has_no_kernel_of_ours else source

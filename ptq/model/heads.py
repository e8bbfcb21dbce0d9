"""What a checkpoint is for: writing text, classifying it, or embedding it."""

from typing import Any

import transformers

from ptq.sources.source import Source
from ptq.util.errors import PtqError

CLASSIFIERS = ("ForSequenceClassification", "ForTokenClassification", "ForQuestionAnswering")
SENTENCE_TRANSFORMERS_FILE = "modules.json"


def check_is_decoder(config: Any) -> None:
    if getattr(config, "is_encoder_decoder", False):
        raise PtqError(f"{config.model_type} is not a decoder-only language model, which is what ptq works on.")
    is_causal = getattr(config, "is_decoder", False) or getattr(config, "causal", False)
    looks_ahead = type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING or getattr(config, "attn_type", "") == "bi"
    if looks_ahead and not is_causal:
        raise PtqError(f"{config.model_type} is an encoder, and ptq works on decoder-only models.")


def language_model_class(config: Any) -> Any:
    has_other_parts = config.get_text_config() is not config
    needs_it = has_other_parts or type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    if needs_it and type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        return transformers.AutoModelForImageTextToText
    return transformers.AutoModelForCausalLM


def _is_pooling_model(source: Source, config: Any, architecture: str) -> bool:
    auto_map = getattr(config, "auto_map", None) or {}
    is_bare_decoder = architecture.endswith("Model") and not architecture.endswith("HeadModel")
    if is_bare_decoder and not auto_map.get("AutoModelForCausalLM", "").endswith(f".{architecture}"):
        return True
    if getattr(config, "use_bidirectional_attention", None) is True:  # in a text config, it is only for a prompt
        return True
    return SENTENCE_TRANSFORMERS_FILE in source.assets().copied


def other_head_class(source: Source, config: Any) -> Any | None:
    """The Auto class of a decoder that has a classifier, reward or pooling head. None for a language model."""
    architecture = str(next(iter(config.architectures or ()), ""))
    for suffix in CLASSIFIERS:
        if architecture.endswith(suffix):
            return getattr(transformers, f"AutoModel{suffix}")
    return transformers.AutoModel if _is_pooling_model(source, config, architecture) else None

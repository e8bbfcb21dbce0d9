"""Which of transformers' classes a checkpoint is for."""

from typing import Any

import transformers

from ptq.sources.source import Source
from ptq.util.messages import PtqError

# As the names of transformers' classes end.
HEADS = (
    *("ForSequenceClassification", "ForTokenClassification", "ForQuestionAnswering", "ForMaskedLM"),
    *("ForImageClassification", "ForAudioClassification", "ForCTC"),
)
LANGUAGE_MODELS = ("AutoModelForCausalLM", "AutoModelForImageTextToText")
ENCODER_DECODERS = ("AutoModelForSpeechSeq2Seq", "AutoModelForSeq2SeqLM", "AutoModelForImageTextToText")
SENTENCE_TRANSFORMERS_FILE = "modules.json"


def _knows(auto_class: str, config: Any) -> bool:
    has_own_code = auto_class in (getattr(config, "auto_map", None) or {})
    return has_own_code or type(config) in getattr(transformers, auto_class)._model_mapping


def is_decoder(config: Any) -> bool:
    """Whether it is built as a language model is, with whatever head."""
    is_causal = getattr(config, "is_decoder", False) or getattr(config, "causal", False)
    looks_ahead = type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING or getattr(config, "attn_type", "") == "bi"
    if getattr(config, "is_encoder_decoder", False) or (looks_ahead and not is_causal):
        return False
    return any(_knows(auto_class, config) for auto_class in LANGUAGE_MODELS)


def language_model_class(config: Any) -> Any:
    has_other_parts = config.get_text_config() is not config
    needs_it = has_other_parts or type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    if needs_it and type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        return transformers.AutoModelForImageTextToText
    return transformers.AutoModelForCausalLM


def _has_no_head(source: Source, config: Any, architecture: str) -> bool:
    auto_map = getattr(config, "auto_map", None) or {}
    is_bare = architecture.endswith("Model") and not architecture.endswith("HeadModel")
    if is_bare and not auto_map.get("AutoModelForCausalLM", "").endswith(f".{architecture}"):
        return True
    if getattr(config, "use_bidirectional_attention", None) is True:  # in a text config, it is only for a prompt
        return True
    return SENTENCE_TRANSFORMERS_FILE in source.assets().copied


def auto_class_of(source: Source, config: Any) -> Any:
    architecture = str(next(iter(config.architectures or ()), ""))
    if head := next((head for head in HEADS if head in architecture), None):
        return getattr(transformers, f"AutoModel{head}")
    if is_decoder(config):
        return transformers.AutoModel if _has_no_head(source, config, architecture) else language_model_class(config)
    if architecture.endswith("EncoderModel") and _knows("AutoModelForTextEncoding", config):
        return transformers.AutoModelForTextEncoding
    if getattr(config, "is_encoder_decoder", False):
        candidates = list(ENCODER_DECODERS)
    elif not architecture or _has_no_head(source, config, architecture):
        candidates = ["AutoModel"]
    else:
        candidates = ["AutoModelForMaskedLM"] if architecture.endswith(("ForPreTraining", "WithLMHeadModel")) else []
    if found := next((name for name in candidates if _knows(name, config)), None):
        return getattr(transformers, found)
    raise PtqError(
        f"ptq cannot tell what a {architecture or config.model_type} would lose. It takes language models, "
        "embedders, classifiers, and encoder-decoders that write text."
    )

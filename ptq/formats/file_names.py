"""What the files of a model's folder are for, by their names. No torch here."""

import re
from fnmatch import fnmatchcase
from pathlib import PurePath

# ptq writes these beside every format's own.
MODEL_CARD = "README.md"
RECORD = "ptq.json"
REPORT = "report.html"
REPORT_FILES = (MODEL_CARD, RECORD, REPORT)

BASE_PREFIX = "base-"  # of the card and the licence of an adapter's base

CHECKPOINT_FILE = re.compile(r"(pytorch_)?model([-.]\d+-of-\d+)?\.(safetensors|bin|onnx)(\.index\.json|\.data)?")
CHAT_TEMPLATES = ("chat_template.jinja", "chat_template.json", "additional_chat_templates/*.jinja")
TOKENIZER_FILES = (
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "tekken.json"),
    *("vocab.json", "vocab.txt", "merges.txt", "tokenizer.model", "tokenizer.model.v?", "tiktoken.model", "*.tiktoken"),
    *("spiece.model", "spm.model", "sentencepiece.model", "sentencepiece.bpe.model", "emoji.json", *CHAT_TEMPLATES),
)
SETTINGS_FILES = (
    *("generation_config.json", "processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json"),
    *("audio_tokenizer_config.json", "modules.json", "config_sentence_transformers.json", "sentence_*_config.json"),
)
CARDS = re.compile(r"((original|base)-)*readme\.md", re.IGNORECASE)
LICENCES = re.compile(r"([\w.-]*[-_])?(licen[cs]e|notice|copying|use[-_]policy)([-_.][\w.-]*)?", re.IGNORECASE)
DOCUMENT_SUFFIXES = ("", ".md", ".txt", ".rst", ".pdf")


def matches(name: str, patterns: tuple[str, ...]) -> bool:
    """A `*` stands for part of one name, and never for a folder."""
    return any(fnmatchcase(name, pattern) and name.count("/") == pattern.count("/") for pattern in patterns)


def is_read_by_runtimes(name: str) -> bool:
    """Besides the config and the weights."""
    return matches(name, (*TOKENIZER_FILES, *SETTINGS_FILES))


def is_licence(name: str) -> bool:
    is_document = PurePath(name).suffix.lower() in DOCUMENT_SUFFIXES or name.isupper()  # as in LICENSE.MODEL
    return is_document and bool(LICENCES.fullmatch(name))


def is_terms(name: str) -> bool:
    """A card or a licence, which every format keeps."""
    return is_licence(name) or bool(CARDS.fullmatch(name))

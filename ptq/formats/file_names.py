"""What the files of a model's folder are for, by their names. No torch here."""

import re
from fnmatch import fnmatchcase
from pathlib import PurePath

from ptq.util.messages import PtqError

# ptq writes these beside every format's own.
MODEL_CARD = "README.md"
RECORD = "ptq.json"
REPORT = "report.html"
LADDER_PLOT = "ladder.svg"
REPORT_FILES = (MODEL_CARD, RECORD, REPORT)

BASE_PREFIX = "base-"  # of the card and the licence of an adapter's base

CHECKPOINT_FILE = re.compile(r"(pytorch_)?model([-.]\d+-of-\d+)?\.(safetensors|bin|onnx)(\.index\.json|\.data)?")
GGUF_PART = re.compile(r"-\d{5}-of-\d{5}(?=\.gguf$)")
IMPORTANCE_MATRIX = re.compile(r".*imatrix.*\.(gguf|dat)|.*\.imatrix", re.IGNORECASE)
NO_NEED_OF_IMATRIX = "an importance matrix, which ptq measures itself. Pass the model, and any text as --dataset"
TOWER_FILE = "mmproj-F16.gguf"
CHAT_TEMPLATES = ("chat_template.jinja", "chat_template.json", "additional_chat_templates/*.jinja")
TOKENIZER_FILES = (
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "tekken.json"),
    *("vocab.json", "vocab.txt", "merges.txt", "tokenizer.model", "tokenizer.model.v?", "tiktoken.model", "*.tiktoken"),
    *("spiece.model", "spm.model", "sentencepiece.model", "sentencepiece.bpe.model", "emoji.json", *CHAT_TEMPLATES),
    *(
        "normalizer.json",
        "source.spm",
        "target.spm",
        "target_vocab.json",
        "vocab-*.json",
        "bpe.codes",
        "entity_vocab.json",
    ),
)
SETTINGS_FILES = (
    *("generation_config.json", "processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json"),
    *("audio_tokenizer_config.json", "modules.json", "config_sentence_transformers.json", "sentence_*_config.json"),
)
CARDS = re.compile(r"((original|base)-)*readme\.md", re.IGNORECASE)
LICENCES = re.compile(r"([\w.-]*[-_])?(licen[cs]e|notice|copying|use[-_]policy)([-_.][\w.-]*)?", re.IGNORECASE)
DOCUMENT_SUFFIXES = ("", ".md", ".txt", ".rst", ".pdf")


def refuse_importance_matrix(path: str | PurePath) -> None:
    """By its name, where no GGUF file would do. Models that were made with one say so in theirs, beside a type."""
    name = PurePath(path).name
    if IMPORTANCE_MATRIX.fullmatch(name) and not re.search(r"Q\d", name, re.IGNORECASE):
        raise PtqError(f"{path} is {NO_NEED_OF_IMATRIX}.")


def split_names(name: str, count: int) -> list[str]:
    """Of a GGUF file's parts."""
    stem = name.removesuffix(".gguf")
    return [name] if count == 1 else [f"{stem}-{number:05}-of-{count:05}.gguf" for number in range(1, count + 1)]


def unsplit_name(name: str) -> str:
    return GGUF_PART.sub("", name)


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

"""A tokenizer as GGUF's metadata. Its splitting rules must be among those that llama.cpp has built in."""

import json
import re
from typing import Any, NamedTuple

from gguf import GGUFValue, GGUFValueType, TokenType
from tokenizers import Tokenizer

from ptq.data.encoding import Encoder
from ptq.export.gguf.placement import Metadata, NotListedError, to_metadata
from ptq.sources.source import Source
from ptq.util.messages import PtqError

SPACE = "▁"
BYTE_TOKEN = re.compile(r"<0x[0-9A-F]{2}>")

# The parts of the regular expressions that tokenizers split by.
CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
LEAD = r"[^\r\n\p{L}\p{N}]?"
UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
WORDS = rf"{CONTRACTION}|{LEAD}\p{{L}}+"
SIGNS = r" ?[^\s\p{L}\p{N}]+[\r\n]*"
SIGNS_AND_SLASHES = r" ?[^\s\p{L}\p{N}]+[\r\n/]*"
LLAMA3_RULE = rf"{WORDS}|\p{{N}}{{1,3}}|{SIGNS}|{SPACES}"
QWEN2_RULE = rf"{WORDS}|\p{{N}}|{SIGNS}|{SPACES}"
TEKKEN_RULE = rf"{LEAD}{UPPER}*{LOWER}+|{LEAD}{UPPER}+{LOWER}*|\p{{N}}|{SIGNS_AND_SLASHES}|{SPACES}"
GPT4O_WORDS = rf"{LEAD}{UPPER}*{LOWER}+{CONTRACTION}?|{LEAD}{UPPER}+{LOWER}*{CONTRACTION}?"
GPT4O_RULE = rf"{GPT4O_WORDS}|\p{{N}}{{1,3}}|{SIGNS_AND_SLASHES}|{SPACES}"
QWEN35_RULE = rf"{CONTRACTION}|{LEAD}[\p{{L}}\p{{M}}]+|\p{{N}}| ?[^\s\p{{L}}\p{{M}}\p{{N}}]+[\r\n]*|{SPACES}"
DEEPSEEK_RULES = (
    r"\p{N}{1,3}",
    "[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+",
    r"""[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|"""
    + SPACES,
)
GPT2_RULE = "ByteLevel's own"
DIGITS_RULE = "each digit"
# llama.cpp's name for a sequence of rules, by whether a word that is in the vocabulary skips the merges.
PRE_TOKENIZERS = {
    ((GPT2_RULE,), False): "gpt-2",
    ((DIGITS_RULE, GPT2_RULE), False): "smollm",
    ((LLAMA3_RULE,), True): "llama-bpe",
    ((LLAMA3_RULE,), False): "dbrx",
    ((QWEN2_RULE,), False): "qwen2",
    ((TEKKEN_RULE,), True): "tekken",
    ((GPT4O_RULE,), False): "gpt-4o",
    ((GPT4O_RULE,), True): "gpt-4o",  # each of its tokens is reached by merges too, as it was trained by them
    ((QWEN35_RULE,), False): "qwen35",
    (DEEPSEEK_RULES, False): "deepseek-v3",
}
# llama.cpp strips the spaces after special tokens if, and only if, the model's name has this in it.
PHI3_NAME = re.compile(r"(phi)-?(3)", re.IGNORECASE)
PHI3_TOKENS = ("<unk>", "<s>", "</s>", "<|endoftext|>")

NO_SCORE = -1000.0
# llama.cpp's chat parser must see these of Gemma 4's, and it hides a control token.
SHOWN_TOKENS = (
    "<|channel>",
    "<channel|>",
    "<|tool_call>",
    "<tool_call|>",
    "<|tool_response>",
    "<tool_response|>",
    '<|"|>',
)

STOP_SLOTS = ("eos", "eot", "eom", "fim_pad", "fim_sep", "fim_rep")  # a token in any of them stops llama.cpp
# And these do by their names.
KNOWN_STOPS = ("<|eot_id|>", "<|eom_id|>", "<|im_end|>", "<end_of_turn>", "<|endoftext|>", "<|end_of_text|>")

Step = dict[str, Any]  # a normalizer or a pre-tokenizer, as tokenizer.json has it


class GgufTokenizer(NamedTuple):
    metadata: Metadata
    conditions: list[str]  # where llama.cpp will tokenize otherwise


def _steps(step: Step | None) -> list[Step]:
    if step is None:
        return []
    if step["type"] != "Sequence":
        return [step]
    return [inner for part in step.get("normalizers") or step.get("pretokenizers") or () for inner in _steps(part)]


def _unknown(what: str) -> PtqError:
    return NotListedError(f"ptq knows no tokenizer of llama.cpp's that matches this model's {what}.")


def _splitting_rules(step: Step) -> list[str]:
    if step["type"] == "ByteLevel" and not step["add_prefix_space"]:
        return [GPT2_RULE] if step["use_regex"] else []
    if step["type"] == "Digits" and step["individual_digits"]:
        return [DIGITS_RULE]
    keeps_matches = (step.get("behavior"), step.get("invert")) in (("Isolated", False), ("Removed", True))
    if step["type"] == "Split" and keeps_matches and "Regex" in step["pattern"]:
        return [step["pattern"]["Regex"].replace("\r", r"\r").replace("\n", r"\n")]
    raise _unknown(f"{step['type']} pre-tokenizer")


def _byte_level(description: dict[str, Any]) -> tuple[dict[str, Any], list[str]]:
    model = description["model"]
    normalizers = [step["type"] for step in _steps(description["normalizer"])]
    if normalizers not in ([], ["NFC"]):
        raise _unknown(f"{' and '.join(normalizers)} normalizer")
    rules = tuple(rule for step in _steps(description["pre_tokenizer"]) for rule in _splitting_rules(step))
    name = PRE_TOKENIZERS.get((rules, model["ignore_merges"]))
    if name is None:
        raise _unknown("pre-tokenizer")
    merges = [" ".join(pair) for pair in model["merges"]]
    values: dict[str, Any] = {"model": "gpt2", "pre": name, "merges": merges, "add_space_prefix": False}
    if not normalizers:
        return values, []
    return values | {"normalizer.nfc": True}, ["Older builds of llama.cpp do not compose accents (NFC)."]


def _space_prefix(description: dict[str, Any]) -> str:
    """Where SentencePiece adds a space: "never", "first" (at the start), or "always" (after special tokens too)."""
    prefix = "never"
    for step in (*_steps(description["normalizer"]), *_steps(description["pre_tokenizer"])):
        if step["type"] == "Prepend" and step["prepend"] == SPACE:
            prefix = "always"
        elif step["type"] == "Metaspace" and not step["split"]:
            prefix = step["prepend_scheme"]
        elif step["type"] not in ("Replace", "Split") or step["pattern"] != {"String": " "}:
            raise _unknown(f"{step['type']} step")
    return prefix


def _sentencepiece(
    description: dict[str, Any], tokens: list[str], is_for_chat: bool
) -> tuple[dict[str, Any], list[str]]:
    # SentencePiece makes the merge whose result scores highest, so the merges' order gives the scores.
    merges = description["model"]["merges"]
    ranks = {"".join(pair): rank for rank, pair in reversed(list(enumerate(merges)))}
    scores = [-float(ranks.get(token, len(merges))) for token in tokens]
    prefix = _space_prefix(description)
    adds_space = prefix == "always" or (prefix == "first" and not is_for_chat)
    conditions = []
    if prefix == "first":  # which llama.cpp cannot do, so the model's main use is kept exact
        difference = "adds a space after each special token" if adds_space else "adds no space ahead of plain text"
        conditions.append(f"Unlike transformers, llama.cpp {difference}.")
    return {"model": "llama", "pre": "default", "scores": scores, "add_space_prefix": adds_space}, conditions


def _merged_pieces(description: dict[str, Any], size: int) -> tuple[dict[str, Any], list[str]]:
    """Gemma 4's, for which llama.cpp follows the merges themselves."""
    if _space_prefix(description) != "never":
        raise _unknown("leading space")
    merges = [" ".join(pair) for pair in description["model"]["merges"]]
    values = {"model": "gemma4", "merges": merges, "scores": [NO_SCORE] * size}
    return values | {"add_space_prefix": False, "add_sep_token": False}, []


def _tokens_and_types(description: dict[str, Any], size: int) -> tuple[list[str], list[int]]:
    model = description["model"]
    found = {}
    for token, index in model["vocab"].items():
        is_byte = model["byte_fallback"] and BYTE_TOKEN.fullmatch(token)
        found[index] = (token, TokenType.BYTE if is_byte else TokenType.NORMAL)
    for added in description["added_tokens"]:
        if added["special"]:
            found[added["id"]] = (added["content"], TokenType.CONTROL)
        elif SPACE in added["content"] and model["byte_fallback"]:  # in text it is spaces, which merges reach
            found[added["id"]] = (added["content"], TokenType.NORMAL)
        else:
            found[added["id"]] = (added["content"], TokenType.USER_DEFINED)
    # A token beyond the embeddings could never be run, and a row beyond the tokens needs a name.
    entries = [found.get(index, (f"[PAD{index}]", TokenType.UNUSED)) for index in range(size)]
    return [token for token, _ in entries], [int(kind) for _, kind in entries]


def _special_tokens(source: Source, tokenizer: Any, size: int) -> dict[str, Any]:
    encoder = Encoder(tokenizer)
    opening = encoder.opening
    closing = tokenizer("a").input_ids[len(opening) + len(encoder.encode("a")) :]
    if len(opening) > 1 or closing not in ([], [tokenizer.eos_token_id]):
        raise _unknown("way of opening and closing a text")
    config = source.load_config().get_text_config()
    own_ids = {"bos": opening[0] if opening else tokenizer.bos_token_id, "padding": tokenizer.pad_token_id}
    ids = {
        "bos": getattr(config, "bos_token_id", None),
        "padding": getattr(config, "pad_token_id", None),
        "unknown": tokenizer.unk_token_id,
        "seperator": tokenizer.sep_token_id,  # as GGUF spells it
        "mask": tokenizer.mask_token_id,
    }
    ids |= {name: index for name, index in own_ids.items() if index is not None}
    values = {f"{name}_token_id": index for name, index in ids.items() if index is not None and 0 <= index < size}
    return values | {"add_bos_token": bool(opening), "add_eos_token": bool(closing)}


def _chat_templates(tokenizer: Any) -> dict[str, Any]:
    templates = tokenizer.chat_template
    if not isinstance(templates, dict):
        return {"tokenizer.chat_template": templates or None}
    others = {f"tokenizer.chat_template.{name}": text for name, text in templates.items() if name != "default"}
    names = [name for name in templates if name != "default"] or None
    return {"tokenizer.chat_template": templates.get("default"), "tokenizer.chat_templates": names, **others}


def stop_tokens(source: Source, tokenizer: Any) -> list[int]:
    """The tokenizer's own, and those at which transformers stops generating."""
    stops = getattr(source.load_generation_config() or source.load_config().get_text_config(), "eos_token_id", None)
    stops = stops if isinstance(stops, list) else [stops]
    return [index for index in dict.fromkeys([tokenizer.eos_token_id, *stops]) if index is not None]


def chat_metadata(source: Source, size: int) -> Metadata:
    """`size` is the number of the file's tokens."""
    tokenizer = source.load_tokenizer()
    stops = [index for index in stop_tokens(source, tokenizer) if index < size]
    needing_slots = stops[:1] + [each for each in stops[1:] if tokenizer.convert_ids_to_tokens(each) not in KNOWN_STOPS]
    if len(needing_slots) > len(STOP_SLOTS):
        raise PtqError(
            f"llama.cpp would stop at only {len(STOP_SLOTS)} of this model's {len(needing_slots)} stop tokens. "
            "Shorten eos_token_id in its generation_config.json, or choose another --format."
        )
    slots = {f"tokenizer.ggml.{slot}_token_id": index for slot, index in zip(STOP_SLOTS, needing_slots, strict=False)}
    return to_metadata(slots | _chat_templates(tokenizer))


def _name(title: str, description: dict[str, Any]) -> str:
    added = {token["content"]: token for token in description["added_tokens"]}
    strips_like_phi3 = all(token in added for token in PHI3_TOKENS) and added["</s>"]["rstrip"]
    if not strips_like_phi3:
        return PHI3_NAME.sub(r"\1 \2", title)
    return title if PHI3_NAME.search(title) else f"{title} (Phi-3)"


def _as_trained(source: Source, description: dict[str, Any]) -> dict[str, Any]:
    """transformers splits text as a tokenizer's class does, even where tokenizer.json says otherwise."""
    path = source.assets().copied.get("tokenizer.json")
    if path is None:
        return description
    stored = json.loads(Tokenizer.from_file(str(path)).to_str())
    model = description["model"] | {"ignore_merges": stored["model"].get("ignore_merges", False)}
    return description | {"model": model, "normalizer": stored["normalizer"], "pre_tokenizer": stored["pre_tokenizer"]}


def describe_tokenizer(source: Source, size: int, name: str, architecture: str) -> GgufTokenizer:
    """`size` is the number of the embeddings' rows, and `name` the model's."""
    tokenizer = source.load_tokenizer()
    backend = getattr(tokenizer, "backend_tokenizer", None)
    description = json.loads(backend.to_str()) if backend else {"model": {"type": type(tokenizer).__name__}}
    if description["model"]["type"] != "BPE" or not description["model"]["merges"]:
        raise _unknown(f"{description['model']['type']} tokenizer")
    tokens, types = _tokens_and_types(description, size)
    if description["model"]["byte_fallback"] and architecture == "gemma4":
        values, conditions = _merged_pieces(description, size)
        types = [
            int(TokenType.USER_DEFINED) if token in SHOWN_TOKENS else kind
            for token, kind in zip(tokens, types, strict=True)
        ]
    elif description["model"]["byte_fallback"]:
        values, conditions = _sentencepiece(description, tokens, is_for_chat=bool(tokenizer.chat_template))
    else:
        values, conditions = _byte_level(_as_trained(source, description))
    values |= {"tokens": tokens, "clean_spaces": bool(tokenizer.clean_up_tokenization_spaces)}
    values |= _special_tokens(source, tokenizer, size)
    values = {f"tokenizer.ggml.{key}": value for key, value in values.items()}
    metadata = to_metadata({"general.name": _name(name, description)} | values) | chat_metadata(source, size)
    metadata["tokenizer.ggml.token_type"] = GGUFValue(types, GGUFValueType.ARRAY, GGUFValueType.INT32)
    return GgufTokenizer(metadata, conditions)

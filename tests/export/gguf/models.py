"""Tiny models with real kinds of tokenizer, and llama.cpp as the independent reader."""

import json
import struct
import subprocess
from functools import cache

import numpy as np
import torch
from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers
from transformers import GemmaTokenizer, LlamaTokenizer, PreTrainedTokenizerFast

from ptq.export.gguf.contents import tensor_content
from ptq.export.gguf.gguf_exporter import Gguf
from ptq.export.gguf.writing import write_gguf
from ptq.export.shards import SolvedModel
from ptq.model.opening import open_source
from ptq.model.skeleton import build_skeleton
from ptq.model.stacked_experts import with_experts_split
from ptq.recipe import Recipe
from ptq.sources.model_ref import ModelRef
from tests.tiny import tiny_model

TEXT = """The café's owner didn't open until 10:45, and we'd walked 12345 steps.  Twice!
He said: "naïve résumés aren't READ"; she laughed... 今日は雨です。 Привет, мир! 🙂

def total(items):
    return sum(item.price for item in items) / 100  # in HTTPServer/paths
"""
UNSEEN = "Größe ≠ 2026/12, they'RE   ㅎ🦙 McDonald's\n\n\n\t 1 x"
CHAT = [{"role": "user", "content": "Is the café open?"}, {"role": "assistant", "content": "Until 10:45."}]
TEMPLATE = "{{ bos_token }}{% for turn in messages %}<|turn|>{{ turn.role }}\n{{ turn.content }}</s>\n{% endfor %}"
SPECIAL = ["<unk>", "<s>", "</s>", "<|turn|>"]
VOCABULARY = 512
SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
SMALL = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
CAPITAL = r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
SUFFIX = "(?i:'s|'t|'re|'ve|'m|'ll|'d)"
SPLITS = {
    "llama-bpe": SUFFIX + r"|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|" + SPACES,
    "qwen2": SUFFIX + r"|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|" + SPACES,
    "tekken": f"{CAPITAL}*{SMALL}+|{CAPITAL}+{SMALL}*" + r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|" + SPACES,
    "gpt-4o": f"{CAPITAL}*{SMALL}+{SUFFIX}?|{CAPITAL}+{SMALL}*{SUFFIX}?"
    + r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|"
    + SPACES,
}
SPLITS["dbrx"] = SPLITS["llama-bpe"]
SPLITS["qwen35"] = SUFFIX + r"|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|" + SPACES
DEEPSEEK_SPLITS = (
    r"\p{N}{1,3}",
    "[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+",
    "[!\"#$%&'()*+,\\-./:;<=>?@\\[\\\\\\]^_`{|}~][A-Za-z]+|[^\r\n\\p{L}\\p{P}\\p{S}]?[\\p{L}\\p{M}]+"
    "| ?[\\p{P}\\p{S}]+[\r\n]*|\\s*[\r\n]+|\\s+(?!\\S)|\\s+",
)
SIZES = {"vocab_size": VOCABULARY, "hidden_size": 256, "intermediate_size": 512, "head_dim": 64}
LLAMA3_ROPE = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
ROPE = {"rope_theta": 5000.0, "original_max_position_embeddings": 32}
LONG_ROPE = {"rope_type": "longrope", "short_factor": [1.5] * 24, "long_factor": [4.0] * 24}
GEMMA_ROPE = {
    "sliding_attention": {"rope_type": "default", "rope_theta": 300.0},
    "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 9000.0},
}
YARN = ROPE | {"rope_type": "yarn", "factor": 8.0}
SCALED_YARN = YARN | {"mscale": 1.0, "mscale_all_dim": 1.0}
WIDE_EXPERTS = {"moe_intermediate_size": 256}
RECURRENT = {"linear_key_head_dim": 64, "linear_value_head_dim": 64}
QWEN_ROPE = {"rope_type": "default", "rope_theta": 5000.0, "partial_rotary_factor": 0.25, "mrope_section": [3, 3, 2]}
GROUPED = WIDE_EXPERTS | {"n_group": 2, "topk_group": 1, "routed_scaling_factor": 1.5}
# The tokenizer, and settings that a wrong conversion would get wrong.
MODELS = {
    "llama": ("llama-bpe", {"rope_parameters": ROPE | LLAMA3_ROPE, "mlp_bias": True}),
    "mistral": ("tekken", {"head_dim": 32, "sliding_window": None}),
    "qwen2": ("qwen2", {"rope_parameters": YARN}),
    "qwen3": ("qwen2", {"head_dim": 128}),
    "qwen3_moe": ("qwen2", {"num_experts": 4, "norm_topk_prob": True, "moe_intermediate_size": 256}),
    "gemma3_text": (
        "gemma",
        {"num_hidden_layers": 6, "layer_types": None, "query_pre_attn_scalar": 64, "rope_parameters": GEMMA_ROPE},
    ),
    "phi3": (
        "llama",
        {"rope_parameters": ROPE | LONG_ROPE, "original_max_position_embeddings": 32, "partial_rotary_factor": 0.75},
    ),
    "granite": ("smollm", {"embedding_multiplier": 3.0, "attention_multiplier": 0.05, "logits_scaling": 2.0}),
    "granitemoe": ("smollm", {"embedding_multiplier": 3.0, "attention_multiplier": 0.05, "residual_multiplier": 0.5}),
    "gpt2": ("gpt-2", {}),
    "ministral3": ("tekken", {"rope_parameters": SCALED_YARN | {"llama_4_scaling_beta": 0.5}, "sliding_window": None}),
    "qwen3_next": ("qwen2", RECURRENT | WIDE_EXPERTS),
    "qwen3_5_text": ("qwen35", RECURRENT | {"rope_parameters": QWEN_ROPE}),
    "qwen3_5_moe_text": ("qwen35", RECURRENT | WIDE_EXPERTS | {"rope_parameters": QWEN_ROPE}),
    "gemma4_text": ("gemma", {"vocab_size_per_layer_input": VOCABULARY, "global_head_dim": 128}),
    "gpt_oss": ("gpt-4o", {"max_position_embeddings": 2**17, "intermediate_size": 256}),
    "deepseek_v3": ("deepseek-v3", GROUPED | {"head_dim": 16, "rope_parameters": SCALED_YARN}),
    "glm4_moe": ("llama-bpe", GROUPED | {"use_qk_norm": True, "attention_bias": True}),
}


def _trained_without_splitting(text, alphabet):
    """Its merges cross every boundary, so a wrong splitting rule gives other tokens."""
    core = Tokenizer(models.BPE())
    trainer = trainers.BpeTrainer(vocab_size=len(alphabet) + 140, initial_alphabet=alphabet, show_progress=False)
    core.train_from_iterator([text[start : start + 4] for start in range(len(text))], trainer)
    model = json.loads(core.to_str())["model"]
    return list(model["vocab"]), list(map(tuple, model["merges"]))


def _byte_level(kind):
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    text = as_bytes.pre_tokenize_str(TEXT + "12345 HTTPS n't " * 9)[0][0]
    pieces, merges = _trained_without_splitting(text, pre_tokenizers.ByteLevel.alphabet())
    vocabulary = {token: index for index, token in enumerate(SPECIAL + pieces)}
    core = Tokenizer(models.BPE(vocabulary, merges, ignore_merges=kind in ("llama-bpe", "tekken")))
    steps = [pre_tokenizers.ByteLevel(add_prefix_space=False)]
    if kind in SPLITS:
        steps = [pre_tokenizers.Split(Regex(SPLITS[kind]), "isolated"), as_bytes]
    elif kind == "deepseek-v3":
        steps = [*(pre_tokenizers.Split(Regex(rule), "isolated") for rule in DEEPSEEK_SPLITS), as_bytes]
    elif kind == "smollm":
        steps.insert(0, pre_tokenizers.Digits(individual_digits=True))
    core.pre_tokenizer = pre_tokenizers.Sequence(steps)
    core.decoder = decoders.ByteLevel()
    if kind.startswith("qwen"):
        core.normalizer = normalizers.NFC()
    if kind in ("llama-bpe", "tekken"):
        core.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    return PreTrainedTokenizerFast(tokenizer_object=core, bos_token="<s>", eos_token="</s>", unk_token="<unk>")


def _sentencepiece(kind):
    text = TEXT.replace(" ", "▁")
    pieces, merges = _trained_without_splitting(text, sorted(set(text)))
    # As in a converted SentencePiece model, any two pieces that spell a third are a merge.
    made = ["".join(pair) for pair in merges]
    cuts = [(piece[:cut], piece[cut:]) for piece in dict.fromkeys(made) for cut in range(1, len(piece))]
    merges = [pair for pair in cuts if set(pair) <= set(pieces)]
    tokens = SPECIAL + [f"<0x{byte:02X}>" for byte in range(256)] + pieces
    vocabulary = {token: index for index, token in enumerate(tokens)}
    names = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>", "pad_token": "<unk>", "add_bos_token": True}
    if kind == "gemma":
        return GemmaTokenizer(vocab=vocabulary, merges=merges, mask_token="<unk>", **names)
    return LlamaTokenizer(vocab=vocabulary, merges=merges, **names)


@cache
def tokenizer_of(kind, has_template=True):
    tokenizer = _sentencepiece(kind) if kind in ("llama", "gemma") else _byte_level(kind)
    tokenizer.add_tokens(["<|turn|>"], special_tokens=True)
    tokenizer.add_tokens(["<think>"])
    tokenizer.chat_template = TEMPLATE if has_template else None
    return tokenizer


def save_model(folder, family="llama", tokenizer=None, **overrides):
    kind, settings = MODELS.get(family, ("gpt-2", {}))
    tiny_model(family, **SIZES | settings | overrides).save_pretrained(folder)
    (tokenizer or tokenizer_of(kind)).save_pretrained(folder)
    return folder


def write_unquantized(source, path):
    skeleton = with_experts_split(build_skeleton(open_source(ModelRef(source))))
    layout = Gguf(skeleton, Recipe(weights="q8_0")).layout
    nothing_solved = SolvedModel(path.parent, skeleton, {}, False, checkpoint=skeleton.source)
    write_gguf(path, layout, {}, {}, tensor_content(nothing_solved, layout, {}, torch.device("cpu")))
    return path


def run_llama_cpp(program, *arguments):
    done = subprocess.run([f"llama-{program}", *map(str, arguments)], capture_output=True, text=True, errors="replace")
    assert done.returncode == 0, done.stderr[-2000:]
    return done.stdout


def llama_cpp_tokens(model, text, *flags):
    prompt = model.with_name(".prompt")
    prompt.write_text(text)
    return json.loads(run_llama_cpp("tokenize", "-m", model, "-f", prompt, "--ids", "--no-escape", *flags))


def llama_cpp_log_probabilities(model, length=64):
    """One window's tokens, and the predictions in its second half, which are all that llama.cpp keeps."""
    text, saved = model.with_name(".text"), model.with_name(".logits")
    text.write_text(TEXT * 3)
    exactly = ("-ctk", "f32", "-ctv", "f32", "-fa", "off", "-t", 1, "--no-warmup")
    window = ("-c", length, "-b", length, "--chunks", 1)
    run_llama_cpp("perplexity", "-m", model, "-f", text, "--kl-divergence-base", saved, *window, *exactly)
    content = saved.read_bytes()
    _, vocabulary, _ = struct.unpack_from("<3i", content, 8)
    tokens = np.frombuffer(content, np.int32, length, 20)
    row = np.dtype([("scale", "f4"), ("lowest", "f4"), ("steps", "u2", vocabulary + vocabulary % 2)])
    rows = np.frombuffer(content, row, offset=20 + 4 * length)
    values = rows["lowest"][:, None] + rows["scale"][:, None] * rows["steps"][:, :vocabulary]
    return torch.tensor(tokens).long(), torch.tensor(values)


def largest_difference(path, model):
    """Between llama.cpp's log-probabilities for a file and a model's, over every token and position."""
    tokens, found = llama_cpp_log_probabilities(path)
    logits = model(tokens[None]).logits[0, len(tokens) // 2 : -1, : found.shape[1]]
    expected = logits.log_softmax(-1)
    floor = expected.amax(-1, keepdim=True) - 16  # of what llama.cpp saves
    return (found - expected.maximum(floor)).abs().max().item()

"""Write a tiny model of every causal type as GGUF, and run the files in real llama.cpp.

    LLAMA_CPP=CHECKOUT python benchmarks/gguf_sweep.py [TYPE ...] [--jobs N]

A type counts if llama.cpp's converter takes it, and llama.cpp runs the result. It is right
if llama.cpp gives ptq's log-probabilities at Q8_0 and Q4_K_M, and neither file is larger than llama-quantize's.
llama.cpp's programs must be on the PATH.
"""

import contextlib
import io
import logging
import os
import random
import re
import runpy
import signal
import string
import subprocess
import sys
import tempfile
import traceback
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import transformers
from sweep import Outcome, WrongError, check, run_sweep
from tiny_models import SIZES, VOCABULARY, all_types, auto_class, tiny_model
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import ptq
from ptq.export.gguf import converter, cross_check
from ptq.export.gguf.gguf_source import open_gguf
from ptq.export.gguf.reader import GgufFile
from ptq.model.loader import load_whole_model
from ptq.model.opening import open_source
from ptq.model.skeleton import build_skeleton
from ptq.model.stacked_experts import with_experts_split
from ptq.sources.model_ref import ModelRef
from ptq.util.devices import CPU
from ptq.util.files import read_json, write_json
from ptq.util.messages import first_line

WINDOW = 64
PATIENCE = 60  # seconds
# Of the spread of a position's log-probabilities. The median position counts, as routing may flip at a few.
TOLERANCE = 0.01
MOST_LOSS = {"q8_0": 0.06, "q4_k_m": 0.3}
ROUTING_NAMES = "num_experts_per_tok num_experts_per_token moe_top_k moe_topk moe_k top_k_experts"
# What the released models have, where the converter or llama.cpp reads no other setting.
AS_RELEASED: dict[str, dict[str, Any]] = {
    "gpt2": {"n_ctx": VOCABULARY},
    "deepseek_v3": {"scoring_func": "sigmoid"},
    "solar_open": {"scoring_func": "sigmoid", "partial_rotary_factor": 1.0},
    "smollm3": {"no_rope_layers": [1, 1, 1, 0]},
    "cohere2": {"rotary_pct": 1.0, "layer_types": ["sliding_attention"] * 3 + ["full_attention"]},
    "exaone4": {"sliding_window": None, "sliding_window_pattern": None, "layer_types": ["full_attention"] * 4},
    "falcon_h1": {"head_dim": 32},
    "minimax_m2": {"rotary_dim": 32},
    "gemma2": {"query_pre_attn_scalar": 32},
    "qwen3_moe": {"norm_topk_prob": True},
}
SIZES.update(intermediate_size=256, n_inner=256, ffn_dim=256)  # so that some layers take K types
SIZES.update(dict.fromkeys(ROUTING_NAMES.split(), SIZES["num_experts"]))  # as rounding would tip near ties


def save_tokenizer(folder: Path) -> None:
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False)
    letters = sorted({letter for word, _ in as_bytes.pre_tokenize_str(string.printable) for letter in word})
    pairs = [(first, second) for first in string.ascii_lowercase for second in string.ascii_lowercase]
    merges = pairs[: VOCABULARY - len(letters) - 3]
    tokens = ["<unk>", "<s>", "</s>", *letters, *map("".join, merges)]
    core = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, merges))
    core.pre_tokenizer = as_bytes
    core.decoder = decoders.ByteLevel()
    names = {"unk_token": "<unk>", "pad_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>"}
    transformers.PreTrainedTokenizerFast(tokenizer_object=core, **names).save_pretrained(folder)


def _convert_in_this_process(arguments: list[str]) -> None:
    """The converter knows only real tokenizers, so it is told which kind this one is."""
    checkout = Path(arguments[0]).parent
    sys.path[:0] = [str(checkout), str(checkout / "gguf-py")]
    for name in [name for name in sys.modules if name.partition(".")[0] == "gguf"]:
        del sys.modules[name]
    base = __import__("conversion.base").base
    start = base.TextModel.__init__

    def start_with_plain_tokenizer(self: Any, *others: Any, **named: Any) -> None:
        self.set_vocab = self._set_vocab_gpt2
        self.get_vocab_base_pre = lambda _: "gpt-2"
        start(self, *others, **named)

    base.TextModel.__init__ = start_with_plain_tokenizer
    sys.argv = arguments
    runpy.run_path(arguments[0], run_name="__main__")


def run_converter(command: list[str], **_: Any) -> subprocess.CompletedProcess[str]:
    """In a fork, which saves importing torch hundreds of times."""
    with tempfile.TemporaryFile("w+") as log:
        if (child := os.fork()) == 0:
            signal.alarm(PATIENCE)
            try:
                _convert_in_this_process(command[1:])
                os._exit(0)
            except BaseException as error:
                print(repr(error), file=log, flush=True)
                os._exit(1)
        status = os.waitpid(child, 0)[1]
        log.seek(0)
        return subprocess.CompletedProcess(command, status, "", log.read())


def run_llama_cpp(program: str, *arguments: Any) -> None:
    command = [f"llama-{program}", *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=PATIENCE)
    causes = [line for line in done.stderr.splitlines() if re.search("error|ASSERT|failed", line)]
    check(done.returncode == 0, f"llama-{program} fails: {[*causes, done.returncode][0]}")


def difference(path: Path, model: Any, text: Path) -> float:
    saved = path.with_suffix(".logits")
    run_llama_cpp("perplexity", *cross_check.predicting_flags(path, text, saved), "-t", 1)
    tokens, found = cross_check.saved_predictions(saved)
    return cross_check.difference(found, model(input_ids=tokens[None], use_cache=False).logits[0])


def check_ptq(folder: Path, converted: Path, model: Any) -> Outcome:
    text = folder / "text.txt"
    common: dict[str, Any] = {"dataset": text, "samples": 4, "seq_len": WINDOW, "device": "cpu", "validate": False}
    try:
        ptq.quantize(folder / "in", folder / "out", weights="q8_0", dry_run=True, **common)
    except ptq.PtqError as error:
        return Outcome("refused", first_line(error, 200))
    original = with_experts_split(build_skeleton(open_source(ModelRef(folder / "in"))))
    remark = ""
    for mix in ("q8_0", "q4_k_m"):
        result = ptq.quantize(folder / "in", folder / mix, weights=mix, **common)
        ours, theirs, widened = folder / mix / result["file"], folder / "theirs.gguf", folder / "widened.gguf"
        loss = difference(ours, model, text)
        # With float weights, llama.cpp does not round the activations.
        run_llama_cpp("quantize", "--allow-requantize", ours, widened, "f32", 1)
        as_validated = load_whole_model(build_skeleton(open_gguf(ours, original, None, CPU)), CPU)
        found = difference(widened, as_validated, text)
        check(found < TOLERANCE, f"at {mix} the log-probabilities differ by {found:.3f}")
        try:
            run_llama_cpp("quantize", converted, theirs, mix, 1)
        except WrongError:  # for a matrix too thin for any block
            remark = "llama-quantize writes no file to compare with"
            check(loss < MOST_LOSS[mix], f"at {mix} it loses {loss:.3f}")
            continue
        check(loss < 2 * difference(theirs, model, text), f"at {mix} it loses {loss:.3f}, twice llama-quantize's loss")
        excess = GgufFile(ours).tensor_bytes - GgufFile(theirs).tensor_bytes
        check(excess <= 0, f"at {mix} it is {excess} bytes larger")
    return Outcome("right", remark)


@torch.no_grad()
def sweep_one(model_type: str, with_traceback: bool = False) -> Outcome:
    transformers.logging.set_verbosity(logging.CRITICAL)
    torch.set_num_threads(1)
    forked = mock.patch.object(converter, "subprocess", mock.Mock(run=run_converter))
    with tempfile.TemporaryDirectory() as name, contextlib.redirect_stderr(io.StringIO()), forked:
        folder = Path(name)
        (folder / "text.txt").write_text("".join(random.Random(0).choices(string.ascii_letters + " " * 8, k=2000)))
        stage = "not built"
        try:
            tiny_model(model_type).save_pretrained(folder / "in")
            save_tokenizer(folder / "in")
            config = read_json(folder / "in" / "config.json")
            write_json(folder / "in" / "config.json", config | AS_RELEASED.get(model_type, {}))
            model = auto_class(model_type).from_pretrained(folder / "in", dtype=torch.float32).eval()
            stage = "not converted"
            converted = folder / "converted.gguf"
            script = Path(os.environ["LLAMA_CPP"], converter.SCRIPT)
            command = [sys.executable, str(script), str(folder / "in"), "--outfile", str(converted), "--outtype", "f32"]
            if run_converter([*command, "--no-mtp"]).returncode and (done := run_converter(command)).returncode:
                raise ValueError(done.stderr)
            stage = "not run"
            difference(converted, model, folder / "text.txt")
        except Exception as error:
            return Outcome(stage, first_line(error, 150))
        try:
            return check_ptq(folder, converted, model)
        except Exception as error:
            return Outcome("wrong", traceback.format_exc(-8) if with_traceback else f"{error!r}"[:300])


if __name__ == "__main__":
    run_sweep(sweep_one, [name for name in all_types() if name in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES], __doc__)

"""Quantize a tiny model of every causal and image-text type that the installed transformers has, and check each claim.

    python benchmarks/sweep.py [TYPE ...] [--jobs N]

Each type is right, partly quantized (and ptq says so), refused in the plan, or wrong. One that stock transformers
cannot build, save and run at this size is not counted.
"""

import argparse
import contextlib
import io
import logging
import math
import multiprocessing
import tempfile
import traceback
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from tiny_models import VOCABULARY, all_types, auto_class, save_with_tokenizer, tiny_model
from torch import Tensor

import ptq
from ptq.model.opening import open_source
from ptq.model.skeleton import build_skeleton
from ptq.sources.model_ref import ModelRef
from ptq.util.messages import first_line

SEQ_LEN = 32
WINDOWS = 4
FIRST_PLAIN_TOKEN = 8
NEARLY_ALL = 0.9  # of the blocks' weights
THINNEST = 32  # a thinner matrix, such as a router, is a large share only of a tiny model
TOLERANCE = 1e-3
MAX_8_BIT_KL = 0.01  # a flipped routing makes far more than rounding does


class Outcome(NamedTuple):
    kind: str
    detail: str = ""


class WrongError(Exception):
    pass


def check(holds: Any, what: str) -> None:
    if not holds:
        raise WrongError(what)


def logits_of(model: Any, tokens: Tensor) -> Tensor:
    return torch.cat([model(input_ids=row[None], use_cache=False).logits for row in tokens]).float()


def perplexity_of(logits: Tensor, tokens: Tensor) -> float:
    return math.exp(torch.nn.functional.cross_entropy(logits[:, :-1].flatten(0, 1), tokens[:, 1:].flatten()))


def agree(found: Tensor, expected: Tensor) -> bool:
    return bool((found - expected).norm() <= TOLERANCE * expected.norm())


def stock_logits(model_type: str, folder: Path, tokens: Tensor) -> Tensor:
    model, report = auto_class(model_type).from_pretrained(folder, dtype=torch.float32, output_loading_info=True)
    check(not report["missing_keys"], f"it lacks {sorted(report['missing_keys'])[:1]}")
    return logits_of(model.eval(), tokens)


def stock_failure(model_type: str, folder: Path, tokens: Tensor, expected: Tensor) -> str | None:
    try:
        return None if agree(stock_logits(model_type, folder, tokens), expected) else "other logits"
    except Exception as error:
        return first_line(error, 100)


def generate(model: Any, tokens: Tensor) -> Tensor:
    prompt = tokens[:1, :4]
    return model.generate(input_ids=prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=3, do_sample=False)


def check_result(model_type: str, result: dict[str, Any], tokens: Tensor, original: Tensor) -> None:
    scores = result["validation"]
    loaded = ptq.load(result["output"], device="cpu")
    logits = logits_of(loaded, tokens)
    for name, own in (("reference_perplexity", original), ("perplexity", logits)):
        expected = perplexity_of(own, tokens)
        check(math.isclose(scores[name], expected, rel_tol=TOLERANCE), f"{name} is {scores[name]}, not {expected}")
    check(generate(loaded, tokens).shape[1] > 4, "it generates nothing")
    failure = stock_failure(model_type, Path(result["output"]), tokens, logits)
    warning = result["runtimes"]["transformers"]
    check(warning or not failure, f"stock transformers fails, unannounced: {failure}")
    check(failure or not warning, f"stock transformers works, though: {warning}")


def quantized_share_of_blocks(folder: Path) -> float:
    """Of the weight matrices, by what the written files still hold in floats."""
    counts = []
    for name in ("in", "default"):
        skeleton = build_skeleton(open_source(ModelRef(folder / name)))
        parameters = dict(skeleton.block_parameters())
        keys = {key for name, key in skeleton.keys.items() if name in parameters}
        keys |= {key for key, name in skeleton.converted.items() if name in parameters}
        headers = [skeleton.source.headers[key] for key in keys & skeleton.source.headers.keys()]
        counts.append(sum(each.numel() for each in headers if each.dim() > 1 and min(each.shape[-2:]) >= THINNEST))
    return 1 - counts[1] / counts[0]


def check_ptq(model_type: str, folder: Path, tokens: Tensor, original: Tensor) -> Outcome:
    (folder / "ids.jsonl").write_text("\n".join(map(str, tokens.tolist())))
    common: dict[str, Any] = {"eval_dataset": folder / "ids.jsonl", "samples": 8, "seq_len": SEQ_LEN, "device": "cpu"}
    try:
        ptq.quantize(folder / "in", folder / "default", dry_run=True, **common)
    except ptq.PtqError as error:
        return Outcome("refused", str(error))
    default = ptq.quantize(folder / "in", folder / "default", **common)
    check_result(model_type, default, tokens, original)
    # In 8 bits, a wrong fold or rotation stands out from the rounding.
    awq = ptq.quantize(
        folder / "in", folder / "awq", method="awq", bits=8, rotate="rotation" in default["method"], **common
    )
    check_result(model_type, awq, tokens, original)
    check(awq["validation"]["kl"] < MAX_8_BIT_KL, f"in 8 bits the KL is {awq['validation']['kl']:.3f}")
    if (share := quantized_share_of_blocks(folder)) < NEARLY_ALL:
        check("stay as they are" in str(default["notes"]), f"only {share:.0%} is quantized, unannounced")
        return Outcome("partly", f"{share:.0%} of the blocks' weights")
    remarks = ["rotated"] if "rotation" in default["method"] else []
    remarks += ["not for stock transformers"] if default["runtimes"]["transformers"] else []
    return Outcome("right", "; ".join(remarks))


@torch.no_grad()
def sweep_one(model_type: str, with_traceback: bool = False) -> Outcome:
    transformers.logging.set_verbosity(logging.CRITICAL)
    tokens = torch.randint(
        FIRST_PLAIN_TOKEN, VOCABULARY, (WINDOWS, SEQ_LEN), generator=torch.Generator().manual_seed(0)
    )
    with tempfile.TemporaryDirectory() as name, contextlib.redirect_stderr(io.StringIO()):
        folder = Path(name)
        try:
            model = tiny_model(model_type)
            save_with_tokenizer(model, folder / "in")
            original = stock_logits(model_type, folder / "in", tokens)
            check(agree(original, logits_of(model, tokens)), "saving changes its logits")
            generate(model, tokens)
        except Exception as error:
            return Outcome("not built", first_line(error, 100))
        try:
            return check_ptq(model_type, folder, tokens, original)
        except Exception as error:
            return Outcome("wrong", traceback.format_exc(-8) if with_traceback else f"{error!r}"[:300])


def run_sweep(sweep: Callable[[str, bool], Outcome], usual_types: list[str], description: str) -> None:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("types", nargs="*")
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("--traceback", action="store_true")
    arguments = parser.parse_args()
    types = arguments.types or usual_types
    counts: Counter[str] = Counter()
    with ProcessPoolExecutor(arguments.jobs, multiprocessing.get_context("spawn")) as pool:
        outcomes = pool.map(sweep, types, [arguments.traceback] * len(types))
        for model_type, outcome in zip(types, outcomes, strict=True):
            counts[outcome.kind] += 1
            print(f"{model_type}\t{outcome.kind}\t{outcome.detail}", flush=True)
    print(", ".join(f"{count} {kind}" for kind, count in counts.most_common()))


if __name__ == "__main__":
    run_sweep(sweep_one, all_types(), __doc__)

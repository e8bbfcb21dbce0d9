"""Sentences and figures that the terminal, the model card and the HTML report share. No torch here."""

import shlex
from collections.abc import Mapping
from pathlib import PurePath
from typing import Any, NamedTuple

from ptq.util.text import counted, examples, format_size

Result = Mapping[str, Any]


class Runtime(NamedTuple):
    name: str
    when_it_works: str


RUNTIMES = {
    "transformers": Runtime("Stock transformers", "loads it with compressed-tensors installed, but dequantizes it"),
    "vllm": Runtime("vLLM", "takes this scheme, if it knows the architecture"),
    "llama.cpp": Runtime("llama.cpp", "runs it, and Ollama imports it through the Modelfile"),
    "ptq": Runtime("ptq.load", "runs it packed"),
}
VERDICT_ADVICE = {
    "noticeable loss": "Check it on your own task.",
    "heavy loss": "Try more bits or smaller groups.",
    "ruined": "Do not serve this model. Try more bits.",
}


def verdict_line(result: Result) -> str:
    if not result["validation"]:
        return "Not validated."
    sentences = [f"Verdict: {result['verdict']}, at a KL of {result['validation']['kl']:.3g}."]
    if result["verdict"] in VERDICT_ADVICE:
        sentences.append(VERDICT_ADVICE[result["verdict"]])
    if not result["passed"]:
        sentences.append("It is over --max-kl.")
    return " ".join(sentences)


def size_warnings(result: Result) -> list[str]:
    if result["quantized_share"] >= 0.5:
        return []
    return [
        f"Most weights stay unquantized: {1 - result['quantized_share']:.0%} of them, so the model takes "
        f"{result['model_bits_per_weight']:.1f} bits per weight. --dry-run shows which they are."
    ]


def runtime_lines(result: Result) -> list[str]:
    lines = []
    for key, obstacle in result["runtimes"].items():
        name, when_it_works = RUNTIMES[key]
        lines.append(f"{name} cannot serve it: {obstacle}." if obstacle else f"{name} {when_it_works}.")
    lines += result["conditions"]
    if result["tensor_parallel"]:
        lines.append(f"Tensor-parallel sizes that fit: {', '.join(map(str, result['tensor_parallel']))}.")
    return lines


def run_commands(result: Result, folder: str) -> list[str]:
    """For a result that is one file."""
    if not result["file"]:
        return []
    model, modelfile = (shlex.quote(str(PurePath(folder, name))) for name in (result["file"], "Modelfile"))
    return [f"llama-cli -m {model}", f"ollama create my-model -f {modelfile}"]


def runtime_warnings(obstacles: Mapping[str, str | None]) -> list[str]:
    return [f"{RUNTIMES[key].name} cannot serve the result: {why}." for key, why in obstacles.items() if why]


def other_notes(result: Result) -> list[str]:
    """The notes without the runtimes' warnings, for pages that show those apart."""
    warnings = runtime_warnings(result["runtimes"])
    return [note for note in result["notes"] if note not in warnings]


def fallback_heading(what: str, layers: list[str]) -> str:
    return f"{counted(len(layers), 'layer')} {what}"


def fallback_lines(result: Result) -> list[str]:
    return [f"{fallback_heading(what, layers)}: {examples(layers)}" for what, layers in result["fallbacks"].items()]


def mean_kl(scores: Result) -> str:
    if scores["kl_standard_error"] is None:
        return f"{scores['kl']:.4f}"
    return f"{scores['kl']:.4f} ± {scores['kl_standard_error']:.4f}"


def figures(result: Result) -> list[tuple[str, str]]:
    """A run's figures, as labels and values."""
    rows = [
        ("Size", f"{format_size(result['bytes'])}, from {format_size(result['original_bytes'])}"),
        ("Bits per quantized weight", f"{result['bits_per_weight']:.2f}"),
        ("Bits per weight, whole model", f"{result['model_bits_per_weight']:.2f}"),
        ("Calibration tokens", f"{result['calibration_tokens']:,}"),
    ]
    if scores := result["validation"]:
        text = "its own samples" if scores["dataset"] == "self" else scores["dataset"].rpartition("/")[2]
        rows += [
            ("Perplexity", f"{scores['perplexity']:.3f}, from {scores['reference_perplexity']:.3f}"),
            ("KL, nats per token", mean_kl(scores)),
            ("KL, 99th percentile", f"{scores['kl_99th_percentile']:.3f}"),
            ("Top token agrees", f"{scores['top1_agreement']:.1%}"),
            ("Validated on", f"{scores['tokens']:,} tokens of {text}"),
            ("Backend", f"{scores['backend']}, in {scores['dtype']}"),
        ]
    return rows

"""Results as text for a person. No torch here."""

from collections.abc import Callable, Mapping
from typing import Any

from ptq.words import duration, examples, memory, size

VERDICT_ADVICE = {
    "noticeable loss": " Check it on your own task.",
    "heavy loss": " Try more bits or smaller groups.",
    "ruined": " Do not serve this model. Try more bits.",
}
RUNTIMES = {
    "transformers": ("Stock transformers", "loads it with compressed-tensors installed, but widens the weights"),
    "vllm": ("vLLM", "takes this scheme, if it knows the architecture"),
    "ptq": ("ptq.load", "runs it packed"),
}


def table(rows: list[list[str]], left: int = 1) -> str:
    """The first `left` columns are text, and the rest figures."""
    widths = [max(len(row[column]) for row in rows) for column in range(len(rows[0]))]
    lines = ([*map(str.ljust, row[:left], widths), *map(str.rjust, row[left:], widths[left:])] for row in rows)
    return "\n".join("  ".join(line).rstrip() for line in lines)


def verdict_line(result: Mapping[str, Any]) -> str:
    if not (scored := result["validation"]):
        return "Not validated."
    advice = VERDICT_ADVICE.get(result["verdict"], "") + " It is over --max-kl." * (not result["passed"])
    return f"Verdict: {result['verdict']}, at a KL of {scored['kl']:.3g}.{advice}"


def runtime_lines(result: Mapping[str, Any]) -> list[str]:
    lines = [
        f"{name} cannot serve it: {why}." if (why := result["runtimes"][key]) else f"{name} {works}."
        for key, (name, works) in RUNTIMES.items()
    ]
    return [*lines, f"Tensor-parallel sizes that fit: {', '.join(map(str, result['tensor_parallel']))}."]


def runtime_warnings(found: Mapping[str, str | None]) -> list[str]:
    return [f"{RUNTIMES[name][0]} cannot serve the result: {why}." for name, why in found.items() if why]


def other_notes(result: Mapping[str, Any]) -> list[str]:
    """The notes but for the runtimes' warnings, for pages that show those apart."""
    warnings = runtime_warnings(result["runtimes"])
    return [note for note in result["notes"] if note not in warnings]


def fallback_lines(result: Mapping[str, Any]) -> list[str]:
    return [f"{len(names)} layers {what}: {examples(names)}" for what, names in result["fallbacks"].items()]


def figures(result: Mapping[str, Any]) -> list[tuple[str, str]]:
    """A run's figures, for the model card and the report."""
    rows = [
        ("Size", f"{size(result['bytes'])}, from {size(result['original_bytes'])}"),
        ("Bits per quantized weight", f"{result['bits_per_weight']:.2f}"),
        ("Calibration tokens", f"{result['calibration_tokens']:,}"),
    ]
    if scored := result["validation"]:
        text = "its own samples" if scored["dataset"] == "self" else scored["dataset"].rpartition("/")[2]
        rows += [
            ("Perplexity", f"{scored['perplexity']:.3f}, from {scored['reference_perplexity']:.3f}"),
            ("KL, nats per token", _mean_kl(scored)),
            ("KL, 99th percentile", f"{scored['kl_99th_percentile']:.3f}"),
            ("Top token agrees", f"{scored['top1_agreement']:.1%}"),
            ("Validated on", f"{scored['tokens']:,} tokens of {text}"),
            ("Back end", f"{scored['backend']}, in {scored['dtype']}"),
        ]
    return rows


def _mean_kl(scored: Mapping[str, Any]) -> str:
    return f"{scored['kl']:.4f}" + (
        "" if scored["kl_standard_error"] is None else f" ± {scored['kl_standard_error']:.4f}"
    )


def _protocol(scored: dict[str, Any]) -> str:
    dataset = "the original's own samples" if scored["dataset"] == "self" else scored["dataset"]
    return (
        f"{scored['tokens']:,} tokens scored in {scored['windows']} separate windows of {scored['seq_len']}, "
        f"from {dataset}\nBack end: {scored['backend']}, on {scored['device']} in {scored['dtype']}"
    )


def _divergence(scored: dict[str, Any]) -> str:
    return (
        f"KL {_mean_kl(scored)} nats per token (99th percentile {scored['kl_99th_percentile']:.3f}); "
        f"the top token agrees {scored['top1_agreement']:.1%} of the time"
    )


def evaluation(scored: dict[str, Any]) -> str:
    lines = [f"Perplexity {scored['perplexity']:.3f}"]
    if "kl" in scored:
        lines = [f"{lines[0]} (reference {scored['reference_perplexity']:.3f})", _divergence(scored)]
    return "\n".join([*lines, _protocol(scored)])


def quantization(result: dict[str, Any]) -> str:
    rows = [["", "original", "quantized"], ["Size", size(result["original_bytes"]), size(result["bytes"])]]
    if scored := result["validation"]:
        rows.append(["Perplexity", f"{scored['reference_perplexity']:.3f}", f"{scored['perplexity']:.3f}"])
    lines = [
        f"Wrote {result['output']} in {result['seconds']:.0f} s: {result['layers']} layers with {result['scheme']}, "
        f"{result['bits_per_weight']:.2f} bits per weight",
        "",
        table(rows),
        "",
        *([_divergence(scored), _protocol(scored)] if scored else []),
    ]
    if len(result["layers_by_type"]) > 1:
        lines.append("Layers: " + ", ".join(f"{count} in {name}" for name, count in result["layers_by_type"].items()))
    worst = list(result["worst_layers"].items())[:3]
    lines.append("Largest errors: " + ", ".join(f"{name} {error**0.5:.1%}" for name, error in worst))
    if counts := [count for block in result["expert_tokens"].values() for count in block]:
        lines.append(f"Tokens per expert: from {min(counts):,} to {max(counts):,}")
    lines += fallback_lines(result)
    warnings = runtime_warnings(result["runtimes"])
    return "\n".join([*lines, "", *warnings, f"{verdict_line(result)} See {result['output']}/report.html"])


def plan(result: dict[str, Any]) -> str:
    rows = [["Layers", "Become", "count", "before", "after"]]
    for kind in result["kinds"]:
        rows.append(
            [kind["layers"], kind["action"], str(kind["count"]), size(kind["original_bytes"]), size(kind["bytes"])]
        )
    rows.append(
        [
            "Total",
            f"{result['bits_per_weight']:.2f} bits per quantized weight",
            "",
            size(result["original_bytes"]),
            size(result["bytes"]),
        ]
    )
    text = f"{result['calibration_tokens']:,} tokens" if result["calibration_tokens"] else "no text"
    lines = [
        f"Would write {result['output']} from {result['model']}, by {result['method']}, on {text}.",
        "",
        table(rows, left=2),
        "",
        f"Needs about {memory(result['memory_bytes'])} on {result['device']}, {size(result['disk_bytes'])} of disk "
        f"and {duration(result['seconds'])}, computing in {result['dtype']}.",
        *runtime_lines(result),
        *other_notes(result),
        result["advice"],
    ]
    return "\n".join(lines)


def inspection(result: dict[str, Any]) -> str:
    rows = [["Scheme", "layers", "size", "bits per weight"]]
    for scheme, totals in result["schemes"].items():
        bits = f"{8 * totals['bytes'] / totals['weights']:.2f}" if totals["weights"] else ""
        rows.append([scheme, str(totals["layers"]), size(totals["bytes"]), bits])
    rest = result["bytes"] - sum(totals["bytes"] for totals in result["schemes"].values())
    lines = [
        f"{result['model']}: {result['architecture']}, {size(result['bytes'])}"
        + ", quantized KV cache" * result["kv_cache"],
        "",
        table([*rows, ["not quantized", "", size(rest), ""]]),
        "",
        *([f"When it was made: {_divergence(result['validation'])}"] if result["validation"] else []),
        *(f"Not checked: {line}" for line in result["unchecked"]),
        *(result["damage"][:20] or ["No damage found."]),
    ]
    return "\n".join(lines)


def calibration(result: dict[str, Any], most: int | None) -> str:
    layers = result["layers"]
    rows = [["Input of", "range", "threshold", "clipped", "SNR (dB)", "outlier ratio"]]
    for layer in layers[:most]:
        name, *others = layer["layers"]
        rows.append(
            [
                "/".join([name, *(other.rpartition(".")[2] for other in others)]),
                f"{layer['min']:.3g} .. {layer['max']:.3g}",
                f"{layer['threshold']:.3g}",
                f"{layer['clipped']:.3%}",
                f"{layer['snr_db']:.1f}",
                f"{layer['outlier_ratio']:.1f}",
            ]
        )
    rest = [f"... and {len(layers) - most} more; --top 0 lists all"] if most and len(layers) > most else []
    closing = (
        f"Wrote {result['output']}: {result['method']} thresholds for {result['type']}, on {result['tokens']:,} tokens"
    )
    return "\n".join([table(rows), *rest, "", closing])


def generation(result: dict[str, Any]) -> str:
    rate = f", then {result['tokens_per_second']:.1f} a second" if result["tokens_per_second"] else ""
    return f"{result['tokens']} tokens: the first in {result['first_token_seconds']:.2f} s{rate}."


def bench(result: dict[str, Any]) -> str:
    models = result["models"]
    shown: list[tuple[str, str, Callable[[Any], str]]] = [
        ("", "model", str),
        ("Back end", "backend", str),
        ("Decoding, tokens/s", "decode_tokens_per_second", "{:,.1f}".format),
        ("Prefill, tokens/s", "prefill_tokens_per_second", "{:,.0f}".format),
        ("Weights in memory", "weight_bytes", memory),
        ("Peak on the card", "peak_bytes", memory),
    ]
    rows = [[label, *(form(each[key]) for each in models)] for label, key, form in shown if models[0][key]]
    how = (
        f"{result['prompt_tokens']} tokens read and {result['tokens']} decoded at batch 1"
        + ", compiled" * result["compiled"]
    )
    return f"{table(rows)}\n\n{how}, on {models[0]['device']} in {models[0]['dtype']}"

"""Results as text for a person. No torch here."""

from typing import Any

from ptq.presets import examples


def size(count: float) -> str:
    return f"{count / 1e9:.2f} GB" if count >= 1e9 else f"{count / 1e6:.1f} MB"


def table(rows: list[list[str]]) -> str:
    widths = [max(len(row[column]) for row in rows) for column in range(len(rows[0]))]
    lines = ([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])] for row in rows)
    return "\n".join("  ".join(line).rstrip() for line in lines)


def _protocol(scored: dict[str, Any]) -> str:
    dataset = "the original's own samples" if scored["dataset"] == "self" else scored["dataset"]
    return (
        f"{scored['tokens']:,} tokens scored in {scored['windows']} separate windows of {scored['seq_len']}, "
        f"from {dataset}\nBack end: {scored['backend']}, on {scored['device']} in {scored['dtype']}"
    )


def _divergence(scored: dict[str, Any]) -> str:
    spread = "" if scored["kl_standard_error"] is None else f" ± {scored['kl_standard_error']:.4f}"
    return (
        f"KL {scored['kl']:.4f}{spread} nats per token (99th percentile {scored['kl_99th_percentile']:.3f}); "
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
        *([_divergence(scored), _protocol(scored)] if scored else ["Not validated"]),
    ]
    worst = list(result["worst_layers"].items())[:3]
    lines.append("Largest errors: " + ", ".join(f"{name} {error**0.5:.1%}" for name, error in worst))
    if counts := [count for block in result["expert_tokens"].values() for count in block]:
        lines.append(f"Tokens per expert: from {min(counts):,} to {max(counts):,}")
    lines += [f"{len(names)} layers {what}: {examples(names)}" for what, names in result["fallbacks"].items()]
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

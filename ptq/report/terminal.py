"""Each command's result as text for a person. No torch here."""

from collections.abc import Callable
from typing import Any

from ptq.report import phrases, variants
from ptq.report.measures import is_by_example, measure_summary
from ptq.report.phrases import Result
from ptq.util.numbers import counted, format_duration, format_memory, format_size

SHOWN_WORST_LAYERS = 3
SHOWN_PROMPT_CHARACTERS = 100
SHOWN_CONTEXT = 30
SHOWN_FAULTS = 20


def _table(rows: list[list[str]], text_columns: int = 1) -> str:
    """Text is aligned to the left, and the figures after it to the right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = []
    for row in rows:
        cells = []
        for index, (cell, width) in enumerate(zip(row, widths, strict=True)):
            cells.append(cell.ljust(width) if index < text_columns else cell.rjust(width))
        lines.append("  ".join(cells).rstrip())
    return "\n".join(lines)


def _backend(scores: Result) -> str:
    return f"Backend: {scores['backend']}, on {scores['device']} in {scores['dtype']}"


def _protocol(scores: Result) -> list[str]:
    dataset = "the original's own samples" if scores["dataset"] == "self" else scores["dataset"]
    windows = counted(scores["windows"], "window")
    details = ["", _table(phrases.score_table(scores)), ""] if len(phrases.score_rows(scores)) > 1 else []
    return [
        *details,
        f"{counted(scores['tokens'], 'token')} scored in {windows} of {scores['seq_len']}, from {dataset}",
        _backend(scores),
    ]


def _divergence(scores: Result) -> str:
    if is_by_example(scores):
        return measure_summary(scores)
    return (
        f"KL {phrases.mean_kl(scores)} nats per token (99th percentile {scores['kl_99th_percentile']:.3f}); "
        f"the top token agrees {scores['top1_agreement']:.1%} of the time"
    )


def perplexity_text(scores: Result) -> str:
    headline = f"Perplexity {scores['perplexity']:.3f}"
    if "kl" not in scores:
        return "\n".join([headline, *_protocol(scores)])
    headline += f" (reference {scores['reference_perplexity']:.3f})"
    return "\n".join([headline, _divergence(scores), *_protocol(scores)])


def tasks_text(result: Result) -> str:
    return "\n".join([_table(phrases.task_table(result["tasks"]), text_columns=2), _backend(result)])


def compare_text(result: Result) -> str:
    sections = [f"{heading}:\n{_table(table)}" for heading, table in phrases.ranking_tables(result)]
    for candidate in result["candidates"]:
        if candidate["tasks"]:
            sections.append(
                f"Tasks, {candidate['model']}:\n{_table(phrases.task_table(candidate['tasks']), text_columns=2)}"
            )
    report = [f"See {result['report']}"] if result["report"] else []
    return "\n\n".join([*sections, "\n".join([*phrases.difference_lines(result), *result["notes"], *report])]).rstrip()


def recipes_text(files: dict[str, str]) -> str:
    """Each recipe's file opens with a line of comment."""
    return _table([[name, text.splitlines()[0].removeprefix("# ")] for name, text in files.items()], text_columns=2)


def _sample_lines(result: Result) -> list[str]:
    """Quoted, so that no character of the model's can reach the terminal as a command."""
    if not result["answers"]:
        return []
    sample = result["answers"][0]
    ellipsis = "..." if len(sample["prompt"]) > SHOWN_PROMPT_CHARACTERS else ""
    return [
        "",
        f"Prompt     {ellipsis}{sample['prompt'][-SHOWN_PROMPT_CHARACTERS:]!r}",
        f"Original   {''.join(sample['original'])!r}",
        f"Quantized  {''.join(sample['answer'])!r}",
    ]


def _passage_lines(result: Result) -> list[str]:
    """The report is published, so passages of the user's own text are shown only here."""
    if not result["passages"] or result["validation"]["dataset"] == "self":
        return []
    if is_by_example(result["validation"]):
        return ["", "Where it differs most:", *(f"  {each['text']!r}" for each in result["passages"])]
    passages = (
        f"  {each['context'][-SHOWN_CONTEXT:] + each['text']!r}  KL {each['kl']:.2f}" for each in result["passages"]
    )
    return ["", "Where it differs most:", *passages]


def _next_commands(result: Result) -> str:
    commands = phrases.run_commands(result, result["output"])
    if phrases.is_fit_to_serve(result):
        commands.append(phrases.upload_command(result["output"]))
    return _table([[f"{purpose}:", command] for purpose, command in commands], text_columns=2)


def quantize_text(model: str, result: Result) -> str:
    scores = result["validation"]
    rows = [
        ["", "original", "quantized"],
        ["Size", format_size(result["original_bytes"]), format_size(result["bytes"])],
    ]
    if scores and not is_by_example(scores):
        rows.append(["Perplexity", f"{scores['reference_perplexity']:.3f}", f"{scores['perplexity']:.3f}"])
    headline = (
        f"Wrote {result['output']} in {result['seconds']:.0f} s: {counted(result['layers'], 'layer')} with "
        f"{result['scheme']}, {result['bits_per_weight']:.2f} bits per weight, and "
        f"{result['model_bits_per_weight']:.2f} over the whole model"
    )
    lines = [headline, "", _table(rows), ""]
    if scores and is_by_example(scores):
        lines += [_table(phrases.score_table(scores)), "", _backend(scores)]
    elif scores:
        lines += [_divergence(scores), *_protocol(scores)]
    if len(result["layers_by_type"]) > 1:
        lines.append("Layers: " + ", ".join(f"{count} in {name}" for name, count in result["layers_by_type"].items()))
    worst = list(result["worst_layers"].items())[:SHOWN_WORST_LAYERS]
    lines.append("Largest RMS output errors: " + ", ".join(f"{name} {error**0.5:.1%}" for name, error in worst))
    if expert_tokens := [count for counts in result["expert_tokens"].values() for count in counts]:
        lines.append(f"Tokens per expert: from {min(expert_tokens):,} to {max(expert_tokens):,}")
    lines += [
        *_sample_lines(result),
        *_passage_lines(result),
        "",
        *phrases.runtime_warnings(result),
        *result["conditions"],
        *phrases.serving_lines(result),
    ]
    lines.append(f"{phrases.verdict_line(result)} See {result['output']}/report.html")
    lines += result["caveats"]
    if remedy := phrases.remedy_lines(result, model, result["output"]):
        lines += [remedy[0], f"  {remedy[1]}"]
    return "\n".join([*lines, "", _next_commands(result), *phrases.size_warnings(result)])


def ladder_text(result: Result) -> str:
    rungs = result["variants"]
    if "passed" not in result:
        heading = f"Would write {result['output']}, in at most about {format_duration(result['seconds'])}:"
        return "\n".join([heading, "", _table(variants.table(rungs))])
    heading = f"Wrote {result['output']} in {result['seconds']:.0f} s:"
    lines = [heading, "", _table(variants.table(rungs)), "", *variants.advice(rungs), *variants.caveats(rungs)]
    return "\n".join([*lines, _next_commands(variants.pick(rungs) | {"output": result["output"]})])


def export_text(result: Result) -> str:
    headline = (
        f"Wrote {result['output']}: {counted(result['layers'], 'layer')} with {result['scheme']}, "
        f"in {format_size(result['bytes'])}. No code changed."
    )
    return "\n".join([headline, *phrases.runtime_lines(result), "", _next_commands(result)])


def dry_run_text(result: Result) -> str:
    def sizes(entry: Result) -> list[str]:
        return [format_size(entry["original_bytes"]), format_size(entry["bytes"])]

    rows = [["Layers", "Become", "count", "before", "after"]]
    rows += [[kind["layers"], kind["action"], str(kind["count"]), *sizes(kind)] for kind in result["kinds"]]
    bits = f"{result['bits_per_weight']:.2f} bits per quantized weight, {result['model_bits_per_weight']:.2f} overall"
    rows.append(["Total", bits, "", *sizes(result)])
    text = counted(result["calibration_tokens"], "token") if result["calibration_tokens"] else "no text"
    needs = (
        f"Needs about {format_memory(result['memory_bytes'])} on {result['device']}, "
        f"{format_size(result['disk_bytes'])} of disk and {format_duration(result['seconds'])}, "
        f"computing in {result['dtype']}."
    )
    efforts = ", ".join(f"{name} {format_duration(seconds)}" for name, seconds in result["seconds_by_effort"].items())
    lines = [
        *phrases.size_warnings(result),
        f"Would write {result['output']} from {result['model']}, by {result['method']}, on {text}.",
        "",
        _table(rows, text_columns=2),
        "",
        needs,
        f"By --effort: {efforts}.",
        *phrases.serving_lines(result),
        *phrases.runtime_lines(result),
        *phrases.other_notes(result),
        result["advice"],
    ]
    return "\n".join(lines).rstrip()


def inspect_text(result: Result) -> str:
    headline = f"{result['model']}: {result['architecture']}, {format_size(result['bytes'])}"
    if result["kv_cache"]:
        headline += ", quantized KV cache"
    rows = [["Scheme", "layers", "size", "bits per weight"]]
    for scheme, totals in result["schemes"].items():
        bits = f"{8 * totals['bytes'] / totals['weights']:.2f}" if totals["weights"] else ""
        rows.append([scheme, str(totals["layers"]), format_size(totals["bytes"]), bits])
    other_bytes = result["bytes"] - sum(totals["bytes"] for totals in result["schemes"].values())
    rows.append(["all else", "", format_size(other_bytes), ""])
    lines = [headline, "", _table(rows), ""]
    if result["validation"]:
        lines.append(f"When it was made: {_divergence(result['validation'])}")
    lines += [f"Not checked: {line}" for line in result["unchecked"]]
    lines += result["damage"][:SHOWN_FAULTS] or ["No damage found."]
    return "\n".join(lines)


def calibrate_text(result: Result, top: int) -> str:
    """`top` inputs are listed, or all if it is 0."""
    inputs = result["layers"]
    shown = inputs[:top] if top else inputs
    rows = [["Input of", "range", "threshold", "clipped", "SNR (dB)", "outlier ratio"]]
    for entry in shown:
        first, *others = entry["layers"]
        row = [
            "/".join([first, *(other.rpartition(".")[2] for other in others)]),
            f"{entry['min']:.3g} .. {entry['max']:.3g}",
            f"{entry['threshold']:.3g}",
            f"{entry['clipped']:.3%}",
            f"{entry['snr_db']:.1f}",
            f"{entry['outlier_ratio']:.1f}",
        ]
        rows.append(row)
    lines = [_table(rows)]
    if len(shown) < len(inputs):
        lines.append(f"... and {len(inputs) - len(shown)} more; --top 0 lists all")
    tokens = counted(result["tokens"], "token")
    lines += ["", f"Wrote {result['output']}: {result['method']} thresholds for {result['type']}, on {tokens}"]
    return "\n".join(lines)


def generate_text(result: Result) -> str:
    text = f"{counted(result['tokens'], 'token')}: the first in {result['first_token_seconds']:.2f} s"
    if result["tokens_per_second"]:
        text += f", then {result['tokens_per_second']:.1f} a second"
    return f"{text}."


def bench_text(result: Result) -> str:
    models = result["models"]
    figures: list[tuple[str, str, Callable[[Any], str]]] = [
        ("", "model", str),
        ("Backend", "backend", str),
        ("A step", "decoding", str),
        ("Decoding, tokens/s", "decode_tokens_per_second", "{:,.1f}".format),
        ("Prefill, tokens/s", "prefill_tokens_per_second", "{:,.0f}".format),
        ("Weights in memory", "weight_bytes", format_memory),
        ("Peak GPU memory", "peak_bytes", format_memory),
    ]
    rows = [[label, *(as_text(model[key]) for model in models)] for label, key, as_text in figures if models[0][key]]
    protocol = f"{counted(result['prompt_tokens'], 'token')} read and {result['tokens']} decoded at batch 1"
    return f"{_table(rows)}\n\n{protocol}, on {models[0]['device']} in {models[0]['dtype']}"

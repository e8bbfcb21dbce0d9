"""Sentences and figures that the terminal, the model card and the HTML report share. No torch here."""

import re
import shlex
from collections.abc import Mapping
from itertools import pairwise
from pathlib import PurePath
from typing import Any

from ptq.data.dataset import dataset_title as dataset_title
from ptq.report.measures import is_by_example, measure_rows, measure_summary, measure_table
from ptq.util.numbers import counted, format_memory, format_size

Result = Mapping[str, Any]


VERDICT_ADVICE = {"noticeable loss": "Check it on your own task.", "ruined": "Do not serve this model."}
GPTQ_SETTINGS = ("track", "act_order")
SIGNIFICANCE = 0.05


def grounds(scores: Result) -> str:
    """What follows a verdict."""
    if is_by_example(scores):
        return f" ({measure_summary(scores)})"
    text = f", at a KL of {scores['kl']:.3g}"
    if "kl_with_images" in scores:
        text += f": {scores['kl_with_images']:.3g} with images, and {scores['kl_without_images']:.3g} without"
    return text


def verdict_line(result: Result) -> str:
    if not result["validation"]:
        return "Not validated."
    sentences = [f"Verdict: {result['verdict']}{grounds(result['validation'])}."]
    if result["verdict"] in VERDICT_ADVICE:
        sentences.append(VERDICT_ADVICE[result["verdict"]])
    if not result["passed"]:
        sentences.append(f"It is over {'--target-kl' if 'tries' in result else '--max-kl'}.")
    return " ".join(sentences)


def failure_line(result: Result) -> str:
    """For a result that has not passed."""
    if "variants" in result:
        over = [each["weights"] for each in result["variants"] if not each["passed"]]
        return f"The KL of {', '.join(over)} is over --max-kl. The files are kept."
    kl = result["validation"]["kl"]
    if "tries" in result:
        return f"No size that was tried is under --target-kl. The closest, at a KL of {kl:.4f}, is kept."
    if size := result["passing_bytes"]:
        advice = f"About {format_size(size)} would pass: give --target-kl in its place, and ptq finds the size."
    else:
        advice = "Try a larger scheme."
    return f"The KL of {kl:.4f} is over --max-kl. The files are kept. {advice}"


def serving_lines(result: Result) -> list[str]:
    if not (serving := result["serving"]):
        return []
    return [
        f"Serving {counted(serving['context'], 'token')} takes about {format_memory(serving['total_bytes'])}, "
        f"of which the KV cache is {format_memory(serving['kv_cache_bytes'])}."
    ]


def remedy_lines(result: Result, model: str, folder: str) -> list[str]:
    """A sentence, and a command to paste."""
    if not result["remedy"]:
        return []
    record = str(PurePath(folder, "ptq.json"))
    output = "better" if folder == "." else f"{PurePath(folder)}-better"
    command = f"{shlex.join(['ptq', 'quantize', model, '--config', record])} {result['remedy']['flags']}"
    return [f"The likeliest cause is {result['remedy']['cause']}. Try:", f"{command} -o {shlex.quote(output)}"]


def used_settings(record: Result) -> dict[str, Any]:
    settings = {name: value for name, value in record["recipe"].items() if value not in (None, [], {})}
    if "GPTQ" not in record["result"]["method"]:
        settings = {name: value for name, value in settings.items() if name not in GPTQ_SETTINGS}
    return settings


def size_warnings(result: Result) -> list[str]:
    if result["quantized_share"] >= 0.5:
        return []
    return [
        f"Most weights stay unquantized: {1 - result['quantized_share']:.0%} of them, so the model takes "
        f"{result['model_bits_per_weight']:.1f} bits per weight."
    ]


def runtime_lines(result: Result) -> list[str]:
    lines = [*result["support"].values(), *result["conditions"]]
    if result.get("tensor_parallel"):
        lines.append(f"Tensor-parallel sizes that fit: {', '.join(map(str, result['tensor_parallel']))}.")
    return lines


def is_fit_to_serve(result: Result) -> bool:
    return result.get("passed", True) and result.get("verdict") != "ruined"


def run_commands(result: Result, folder: str) -> list[tuple[str, str]]:
    """What each command is for, and the command."""
    commands = []
    for command in result["commands"]:
        words = [re.sub("^FOLDER", lambda _: str(PurePath(folder)), word) for word in command["words"]]
        commands.append((command["purpose"], shlex.join(words)))
    return commands


def upload_command(folder: str) -> tuple[str, str]:
    return "Upload it", shlex.join(["hf", "upload", PurePath(folder).name or "my-model", folder])


def score_rows(scores: Result) -> list[tuple[str, Result]]:
    """Each dataset's figures, and those of its assistant's turns."""
    rows = []
    for each in scores["datasets"]:
        rows.append((dataset_title(each["dataset"]), each))
        if each.get("assistant"):
            rows.append(("  the assistant's turns", each["assistant"]))
    return rows


def score_table(scores: Result) -> list[list[str]]:
    if is_by_example(scores):
        cells = [([name, f"{each['examples']:,}"], each) for name, each in score_rows(scores)]
        return measure_table(["Data", "Examples"], cells)
    if "kl" not in scores:
        rows = [[name, f"{each['tokens']:,}", f"{each['perplexity']:.3f}"] for name, each in score_rows(scores)]
        return [["Text", "Tokens", "Perplexity"], *rows]
    table = [["Text", "Tokens", "KL", "Top token agrees", "Perplexity", "Original's"]]
    for name, each in score_rows(scores):
        perplexities = (f"{each[key]:.3f}" for key in ("perplexity", "reference_perplexity"))
        table.append([name, f"{each['tokens']:,}", mean_kl(each), f"{each['top1_agreement']:.1%}", *perplexities])
    return table


def task_table(rows: list[Result]) -> list[list[str]]:
    def percent(share: float | None) -> str:
        return "" if share is None else f"{share:.1%}"

    has_reference = "recovery" in rows[0]
    table = [["Task", "Metric", "Score", *(["Original's", "Recovery", "Flipped"] if has_reference else [])]]
    for row in rows:
        error = "" if row["standard_error"] is None else f" ± {row['standard_error']:.4f}"
        cells = [row["task"], row["metric"], f"{row['score']:.4f}{error}"]
        if has_reference:
            cells += [f"{row['reference_score']:.4f}", percent(row["recovery"]), percent(row["flipped"])]
        table.append(cells)
    return table


def _ranking_by_token(result: Result, name: str, scores: list[Result]) -> tuple[str, list[list[str]]]:
    table = [["Model", "Size", "KL", "Top token agrees", "Perplexity"]]
    for candidate, each in sorted(zip(result["candidates"], scores, strict=True), key=lambda pair: pair[1]["kl"]):
        figures = [mean_kl(each), f"{each['top1_agreement']:.1%}", f"{each['perplexity']:.3f}"]
        table.append([candidate["model"], format_size(candidate["bytes"]), *figures])
    original = format_size(result["reference_bytes"])
    table.append(["The original", original, "", "", f"{scores[0]['reference_perplexity']:.3f}"])
    return f"On {name}, {counted(scores[0]['tokens'], 'token')}", table


def _ranking_by_example(result: Result, name: str, scores: list[Result]) -> tuple[str, list[list[str]]]:
    ranked = sorted(zip(result["candidates"], scores, strict=True), key=lambda pair: pair[1]["loss"])
    rows = [([candidate["model"], format_size(candidate["bytes"])], each) for candidate, each in ranked]
    rows.append((["The original", format_size(result["reference_bytes"])], {}))
    return f"On {name}, {counted(scores[0]['examples'], 'example')}", measure_table(["Model", "Size"], rows)


def ranking_tables(result: Result) -> list[tuple[str, list[list[str]]]]:
    """For each dataset, and its assistant's turns: a heading, and the candidates best first."""
    ranking = _ranking_by_example if is_by_example(result["candidates"][0]) else _ranking_by_token
    return [
        ranking(result, rows[0][0].strip(), [scores for _, scores in rows])
        for rows in zip(*map(score_rows, result["candidates"]), strict=True)
    ]


def difference_lines(result: Result) -> list[str]:
    """Between neighbours in the ranking, and wherever one dataset really orders two of them the other way."""
    names = [candidate["model"] for candidate in result["candidates"]]
    neighbours = list(pairwise(names))
    lines = []
    for pair in result["differences"]:
        better, worse = pair["better"], pair["worse"]
        chance = "p < 0.001" if pair["p_value"] < 0.001 else f"p = {pair['p_value']:.2g}"
        if pair["dataset"] is None and (better, worse) in neighbours:
            finding = f"{better} is really closer than {worse}" if pair["is_real"] else f"{better} and {worse} are tied"
            is_for_want_of_text = not pair["is_real"] and pair["p_value"] < SIGNIFICANCE
            lines.append(f"{finding} ({'on so little text' if is_for_want_of_text else chance}).")
        elif pair["dataset"] and pair["is_real"] and names.index(better) > names.index(worse):
            lines.append(f"But on {dataset_title(pair['dataset'])}, {better} is really closer than {worse} ({chance}).")
    return lines


def runtime_warnings(result: Result) -> list[str]:
    return [result["support"][runtime] for runtime, obstacle in result["runtimes"].items() if obstacle]


def other_notes(result: Result) -> list[str]:
    """The notes without the runtimes' warnings, for pages that show those apart."""
    return [note for note in result["notes"] if note not in runtime_warnings(result)]


def mean_kl(scores: Result) -> str:
    if scores.get("kl_standard_error") is None:
        return f"{scores['kl']:.4f}"
    return f"{scores['kl']:.4f} ± {scores['kl_standard_error']:.4f}"


def loss_label(scores: Result) -> str:
    return "KL" if "kl" in scores else {"embedding": "1 - cosine", "scores": "Squared error"}[scores["task"]]


def mean_loss(scores: Result) -> str:
    return mean_kl(scores) if "kl" in scores else f"{scores['loss']:.3g}"


def size_figures(result: Result) -> list[tuple[str, str]]:
    rows = [
        ("Size", f"{format_size(result['bytes'])}, from {format_size(result['original_bytes'])}"),
        ("Bits per quantized weight", f"{result['bits_per_weight']:.2f}"),
        ("Bits per weight, whole model", f"{result['model_bits_per_weight']:.2f}"),
    ]
    if serving := result["serving"]:
        memory = format_memory(serving["total_bytes"])
        rows.append((f"Memory to serve {counted(serving['context'], 'token')}", f"about {memory}"))
    return [*rows, ("Calibration tokens", f"{result['calibration_tokens']:,}")]


def figures(result: Result) -> list[tuple[str, str]]:
    """A run's figures, as labels and values."""
    rows = size_figures(result)
    if not (scores := result["validation"]):
        return rows
    if is_by_example(scores):
        rows += measure_rows(scores)
        amount = counted(scores["examples"], "example")
    else:
        rows += [
            ("Perplexity", f"{scores['perplexity']:.3f}, from {scores['reference_perplexity']:.3f}"),
            ("KL, nats per token", mean_kl(scores)),
            ("KL, 99th percentile", f"{scores['kl_99th_percentile']:.3f}"),
            ("Top token agrees", f"{scores['top1_agreement']:.1%}"),
        ]
        amount = counted(scores["tokens"], "token")
    data = " and ".join(dataset_title(each["dataset"]) for each in scores["datasets"])
    return [*rows, ("Validated on", f"{amount} of {data}"), ("Backend", f"{scores['backend']}, in {scores['dtype']}")]

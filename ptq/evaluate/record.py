"""What the output folder says about itself: a JSON record, a model card and an HTML report."""

import re
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
import transformers
import yaml

import ptq
from ptq.display import fallback_lines, figures, other_notes, runtime_lines, runtime_warnings, verdict_line
from ptq.evaluate.report import render_report
from ptq.model.files import checksums, replacing, write_json, written_checksum
from ptq.model.output import visible_files
from ptq.model.placement import dtype_name
from ptq.model.source import Source
from ptq.model.writer import CARD, RECORD, REPORT, copied_name, other_files, tied_copies
from ptq.plan import Plan

VERSION = 1
INHERITED = ("license", "license_name", "license_link", "language", "pipeline_tag")


def _front_matter(source: Source) -> dict[str, Any]:
    """The original card's terms hold for the quantized model too."""
    card = source.folder / CARD
    match = re.match(r"---\n(.*?)\n---", card.read_text("utf-8-sig", "replace") if card.is_file() else "", re.S)
    try:
        found = yaml.safe_load(match[1]) if match else None
    except (yaml.YAMLError, RecursionError):
        found = None
    matter = {key: found[key] for key in INHERITED if isinstance(found, dict) and key in found}
    if source.revision:
        matter |= {"base_model": source.name, "base_model_relation": "quantized"}
    return matter | {"tags": ["ptq", "compressed-tensors"]}


def _card(source: Source, name: str, result: Mapping[str, Any]) -> str:
    rows = [f"| {label} | {value} |" for label, value in figures(result)]
    warnings = [f"> **Warning.** {note}\n" for note in runtime_warnings(result["runtimes"])]
    remarks = [f"- {line}" for line in (*other_notes(result), *fallback_lines(result))]
    original = f" The original's card is [{copied_name(source, CARD)}]({copied_name(source, CARD)})."
    lines = [
        f"---\n{yaml.safe_dump(_front_matter(source), sort_keys=False)}---\n",
        f"# {name}, quantized\n",
        *warnings,
        f"{result['layers']} layers have {result['scheme']}. Made by ptq with {result['method']}.\n",
        f"**{verdict_line(result)}**\n",
        "| Figure | Value |\n|---|---|",
        *rows,
        "\n## Loading\n",
        *(f"- {line}" for line in runtime_lines(result)),
        *(["\n## Notes\n", *remarks] if remarks else []),
        f"\n[{REPORT}]({REPORT}) shows the error of each layer. `ptq quantize MODEL --config {RECORD}` repeats the run."
        + original * (source.folder / CARD).is_file(),
    ]
    return "\n".join(lines) + "\n"


def write_record(folder: Path, plan: Plan, result: dict[str, Any], errors: Mapping[str, float], tokens: str) -> None:
    """`tokens` is a digest of the calibration rows."""
    skeleton, source = plan.skeleton, plan.skeleton.source
    dropped = [*tied_copies(skeleton), *(key for key in source.files if key not in source.headers)]
    covered = [name for name in visible_files(folder) if name not in (CARD, RECORD, REPORT)]
    record = {
        "version": VERSION,
        "software": {"ptq": ptq.__version__, "torch": torch.__version__, "transformers": transformers.__version__},
        "model": source.name,
        "revision": source.revision,
        "device": plan.device.type,
        "dtype": dtype_name(skeleton.dtype),
        "recipe": asdict(plan.recipe),
        "tokens_sha256": tokens,
        "result": result,
        "layers": {name: {"type": plan.schemes[name].weights.element.name, "error": e} for name, e in errors.items()},
        "left_out": {"files": other_files(source)[1], "tensors": dropped},
        "files": checksums(folder, covered, written_checksum),
    }
    name = source.name if source.revision else source.folder.resolve().name
    pages = {CARD: _card(source, name, result), REPORT: render_report(name, record, skeleton.blocks_name)}
    for file, text in pages.items():
        with replacing(folder / file) as aside:
            aside.write_text(text, "utf-8")
    write_json(folder / RECORD, record)

"""Going on after an interruption, but only with work that was done under the same conditions."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor

from ptq.export.output_folder import clear_work, has_shards
from ptq.pipeline.sequences import Sequences, gather_sequences
from ptq.pipeline.work import count_finished_blocks, drop_damaged_work
from ptq.planning.plan import Plan
from ptq.util.distributed import get_world_size
from ptq.util.errors import PtqError
from ptq.util.files import checksum, json_digest, read_json, write_json
from ptq.util.progress import note
from ptq.version import __version__

STATE = ".state.json"
STATE_VERSION = 2
CANNOT_CHANGE_A_TENSOR = ("validate", "eval_dataset", "max_kl", "tensor_parallel")
COMPARED_BY_THEIR_EFFECT = ("dataset", "datasets", "chat_options", "calibration", "max_memory", "base", "gguf_template")


def tokens_digest(sequences: Sequence[Tensor]) -> str:
    return json_digest([hashlib.sha256(sequence.numpy().tobytes()).hexdigest() for sequence in sequences])


def _size_and_time(path: Path) -> list[int]:
    status = path.stat()
    return [status.st_size, status.st_mtime_ns]


def _conditions(plan: Plan) -> dict[str, Any]:
    """The keys are worded for a message."""
    recipe = plan.recipe
    skipped = (*CANNOT_CHANGE_A_TENSOR, *COMPARED_BY_THEIR_EFFECT)
    conditions = {name: value for name, value in asdict(recipe).items() if name not in skipped}
    conditions |= {
        "the model's files": json_digest(plan.skeleton.source.stamp()),
        "the calibration file": checksum(Path(recipe.calibration)) if recipe.calibration else None,
        "the template": _size_and_time(Path(recipe.gguf_template).expanduser()) if recipe.gguf_template else None,
        "the work that fits in memory": [plan.memory.batch_tokens, plan.memory.weights_at_once],
        "the number of ranks": get_world_size(),
        "device": plan.device.type,
        "the software's version": [STATE_VERSION, __version__, torch.__version__, transformers.__version__],
    }
    return json.loads(json.dumps(conditions))  # as they will be read back


def _previous_conditions(work: Path) -> dict[str, Any]:
    try:
        return read_json(work / STATE)
    except (FileNotFoundError, PtqError):
        return {}


def _drop_stale_work(work: Path, conditions: Mapping[str, Any], overwrite: bool) -> None:
    previous = _previous_conditions(work)
    if not previous and has_shards(work) and not overwrite:
        raise PtqError(
            f"{work.parent} holds an unfinished run whose settings are lost. Pass --overwrite to start afresh."
        )
    changed = [name for name, value in conditions.items() if name not in previous or previous[name] != value]
    if not changed:
        return
    if has_shards(work) and not overwrite:
        name = changed[0]
        what = name if name.startswith("the ") else f"{name} (it was {previous.get(name)})"
        raise PtqError(
            f"{work.parent} holds an unfinished run, and {what} changed since. "
            "Repeat that run's command to finish it, or pass --overwrite to start afresh."
        )
    clear_work(work)


def begin_or_resume(work: Path, plan: Plan, overwrite: bool) -> Sequences:
    """The run's text, with what is in `work` checked against it and the plan."""
    text = plan.text
    conditions = _conditions(plan)
    _drop_stale_work(work, conditions, overwrite)
    drop_damaged_work(work, plan.skeleton)
    if not has_shards(work):
        write_json(work / STATE, conditions)  # so that sampled text is kept from its first batch
    memory_limit = plan.memory.tensor_limit(plan.device)
    sequences = gather_sequences(
        plan.original, plan.recipe, text.sequences_to_draw, text.seq_len, plan.device, memory_limit, keep_in=work
    )
    conditions["the calibration text"] = tokens_digest(sequences.calibration)
    if has_shards(work):
        _drop_stale_work(work, conditions, overwrite)
    write_json(work / STATE, conditions)
    if finished := count_finished_blocks(work, plan.skeleton):
        note(f"Going on from an earlier run, which finished {finished} of {plan.skeleton.depth} blocks.")
    return sequences

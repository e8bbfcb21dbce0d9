"""Going on after an interruption. A block is finished once its shard exists; its activations are then recomputed."""

import hashlib
import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict
from itertools import takewhile
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import load_file
from torch import Tensor, nn

import ptq
from ptq import ranks
from ptq.errors import PtqError
from ptq.formats.compressed import layer_keys, read_layer
from ptq.model.files import write_json, write_shard
from ptq.model.output import clear
from ptq.model.source import read_json
from ptq.model.writer import shard_paths
from ptq.plan import Plan
from ptq.progress import note

STATE, VERSION = ".state.json", 1
# The first four cannot change a tensor. What the others change is compared in their place.
FREE_SETTINGS = ("validate", "eval_dataset", "max_kl", "tensor_parallel", "dataset", "calibration", "max_memory")
Rows = tuple[list[Tensor], list[Tensor]]


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()


def tokens_digest(rows: Sequence[Tensor]) -> str:
    return digest([hashlib.sha256(row.numpy().tobytes()).hexdigest() for row in rows])


def _identity(plan: Plan) -> dict[str, Any]:
    source, recipe = plan.skeleton.source, plan.recipe
    # Sizes and times, since reading every weight twice would cost more than some whole runs.
    stamps = sorted((path.name, path.stat().st_size, path.stat().st_mtime_ns) for path in set(source.files.values()))
    calibration = recipe.calibration and hashlib.sha256(Path(recipe.calibration).read_bytes()).hexdigest()
    identity = {name: value for name, value in asdict(recipe).items() if name not in FREE_SETTINGS} | {
        "the model's files": digest([source.config, stamps]),
        "the calibration file": calibration,
        "the work that fits in memory": [plan.budget.batch_tokens, plan.budget.weights_at_once],
        "the number of ranks": ranks.count(),
        "device": plan.device.type,
        "the software's version": [VERSION, ptq.__version__, torch.__version__, transformers.__version__],
    }
    return json.loads(json.dumps(identity))


def finished_blocks(work: Path, plan: Plan) -> int:
    return len(list(takewhile(Path.exists, shard_paths(work, plan.skeleton)[:-1])))


def _settle(work: Path, now: Mapping[str, Any], overwrite: bool) -> None:
    """Leave only work that was done under the same conditions."""
    before = read_json(work / STATE) if (work / STATE).exists() else {}
    if changed := [name for name, value in now.items() if before.get(name, "unknown") != value]:
        if any(work.glob("model-*.safetensors")) and not overwrite:
            what = changed[0] if changed[0].startswith("the ") else f"{changed[0]} (it was {before.get(changed[0])})"
            raise PtqError(
                f"{work.parent} holds an unfinished run, and {what} changed since. "
                "Repeat that run's command to finish it, or pass --overwrite to start afresh."
            )
        clear(work)


def begin(work: Path, plan: Plan, overwrite: bool, gather: Callable[[], Rows]) -> Rows:
    """The run's rows, with `work` checked against them and the plan."""
    identity, recipe = _identity(plan), plan.recipe
    _settle(work, identity, overwrite)
    # Text that the model wrote is kept, since writing it takes minutes.
    sampled = work / f".rows-{digest([recipe.validate, recipe.eval_dataset])[:8]}.safetensors"
    is_own = recipe.dataset == "self" and recipe.eval_dataset in (None, "self")
    if is_own and sampled.exists():
        kept = load_file(sampled)["rows"]
        rows, held_out = list(kept[: plan.rows_drawn]), list(kept[plan.rows_drawn :])
    else:
        rows, held_out = gather()
    identity["the calibration text"] = tokens_digest(rows)
    if any(work.glob("model-*.safetensors")):
        _settle(work, identity, overwrite)
    write_json(work / STATE, identity)
    if is_own and rows:
        write_shard(sampled, {"rows": torch.stack(rows + held_out)})
    if done := finished_blocks(work, plan):
        note(f"Going on from an earlier run, which finished {done} of {len(plan.skeleton.blocks)} blocks.")
    return rows, held_out


def restore(plan: Plan, index: int, block: nn.Module, shard: Mapping[str, Tensor]) -> None:
    """Give the original block the weights that were written for it."""
    skeleton, prefix = plan.skeleton, plan.skeleton.prefix(index)
    for name, value in block.named_parameters(prefix=prefix[:-1]):
        layer, stored = name.removesuffix(".weight"), skeleton.stored.get(name, "")
        base = stored.removesuffix(".weight")
        if layer in plan.schemes and f"{base}.weight_scale" in shard:
            tensors = {suffix: shard[key].to(value.device) for suffix, key in layer_keys(base, shard).items()}
            value.copy_(read_layer(base, tensors, plan.schemes[layer], *plan.shapes[layer]).weight.dense())
        elif stored in shard:
            value.copy_(shard[stored].T if name in skeleton.transposed else shard[stored])

"""A run's work folder, and going on from it after an interruption, but only under the same conditions."""

import json
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict
from itertools import takewhile
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import load_file
from torch import Tensor, nn

from ptq.data.examples import tensors_digest
from ptq.export.output_folder import clear_work, has_shards
from ptq.export.shards import block_shard, outside_shard, restore_block, shard_paths
from ptq.formats.grid import QuantizedLayer
from ptq.formats.scheme import Schemes
from ptq.model.skeleton import Skeleton
from ptq.pipeline.job import Findings, Solution
from ptq.pipeline.sequences import Sequences, plan_sequences
from ptq.planning.plan import Plan
from ptq.recipe import as_requested, settings_of
from ptq.sources.weight_files import read_headers
from ptq.tasks.task import Samples
from ptq.util.checksums import WriteTensors, background_writer, checksum
from ptq.util.devices import CPU, synchronize
from ptq.util.distributed import broadcast, get_world_size
from ptq.util.files import json_digest, read_json, visible_files, write_json, write_tensors
from ptq.util.messages import PtqError, note
from ptq.util.numbers import examples
from ptq.version import __version__

TUNED = ".tuned.safetensors"  # once it exists the tuning is over, and shards may hold its scales
ROTATIONS = ".rotations.safetensors"
SPILL_PREFIX = ".spill-"
WRITER_THREADS_BESIDE_GPU = 8
STATE = ".state.json"
STATE_VERSION = 2
CANNOT_CHANGE_A_TENSOR = ("validate", "eval_dataset", "max_kl", "tensor_parallel", "context")
ONLY_FOR_WRITING = ("name", "max_shard_size", "llama_cpp")
COMPARED_BY_THEIR_EFFECT = ("dataset", "datasets", "chat_options", "calibration", "max_memory", "base", "gguf_template")


def _findings_path(folder: Path, shard: int) -> Path:
    return folder / f".findings-{shard}.json"


def read_findings(folder: Path, skeleton: Skeleton) -> Findings:
    findings = Findings()
    for shard in range(skeleton.depth + 1):
        findings.merge(Findings(**read_json(_findings_path(folder, shard))))
    return findings


def count_finished_blocks(folder: Path, skeleton: Skeleton) -> int:
    """A block is finished once its shard exists."""
    return len(list(takewhile(Path.exists, shard_paths(folder, skeleton)[:-1])))


def _is_readable(path: Path) -> bool:
    try:
        if path.suffix == ".json":
            Findings(**read_json(path))
        else:
            read_headers(path)
    except (PtqError, FileNotFoundError, TypeError):
        return False
    return True


def drop_damaged_work(folder: Path, skeleton: Skeleton) -> None:
    """What a crash or a careless copy spoiled is done again."""
    shards = shard_paths(folder, skeleton)
    damaged = [path for path in sorted(folder.glob("*.safetensors")) if not _is_readable(path)]
    for index, shard in enumerate(shards):
        if shard.exists() and shard not in damaged and not _is_readable(_findings_path(folder, index)):
            damaged.append(shard)
    if damaged:
        names = examples([path.name for path in damaged])
        note(f"Some of the earlier run's work is damaged, and is done again: {names}.")
    # Tuning changes all shards together, so none of them can be made again alone.
    if (folder / TUNED).exists() and (damaged or not all(shard.exists() for shard in shards)):
        damaged += [*shards, folder / TUNED]
    for path in damaged:
        path.unlink(missing_ok=True)


class Work:
    """The folder as all ranks see it. Rank 0 has the files; on the others, saving does nothing."""

    def __init__(
        self, folder: Path | None, skeleton: Skeleton, device: torch.device, with_kept_matrices: bool = True
    ) -> None:
        """`folder` is None on all ranks but the first."""
        self.folder = folder
        self.skeleton = skeleton
        self.device = device
        self.with_kept_matrices = with_kept_matrices
        self._write: WriteTensors = write_tensors

    def finished_blocks(self) -> int:
        count = count_finished_blocks(self.folder, self.skeleton) if self.folder else None
        return int(broadcast(count, self.device))

    def is_tuned(self) -> bool:
        return bool(broadcast(self.folder and (self.folder / TUNED).exists(), self.device))

    def saved_rotations(self) -> dict[str, Tensor] | None:
        if self.folder and (self.folder / ROTATIONS).exists():
            return {name: matrices.clone() for name, matrices in load_file(self.folder / ROTATIONS).items()}
        return None

    def save_rotations(self, learned: Mapping[str, Tensor]) -> None:
        """Whatever was solved under others is dropped."""
        if self.folder:
            for path in (*shard_paths(self.folder, self.skeleton), self.folder / TUNED):
                path.unlink(missing_ok=True)
            write_tensors(self.folder / ROTATIONS, {name: each.to(CPU, copy=True) for name, each in learned.items()})

    def restore_block(self, index: int, block: nn.Module, schemes: Schemes) -> dict[str, QuantizedLayer]:
        shard = load_file(shard_paths(self.folder, self.skeleton)[index]) if self.folder else None
        return restore_block(self.skeleton, index, block, broadcast(shard, self.device), schemes)

    @contextmanager
    def saving_in_background(self) -> Iterator[None]:
        threads = 1 if self.device == CPU else WRITER_THREADS_BESIDE_GPU  # a GPU leaves the host's cores free
        with background_writer(threads) as self._write:
            yield
        self._write = write_tensors

    def _write_shard(self, path: Path, shard: Mapping[str, Tensor]) -> None:
        synchronize(self.device)  # its tensors may still be on their way to the host
        self._write(path, shard)

    def save_block(self, index: int, block: nn.Module, solution: Solution) -> None:
        if not self.folder:
            return
        findings = Findings()
        findings.merge(solution.findings, self.skeleton.prefix(index))
        write_json(_findings_path(self.folder, index), asdict(findings))
        shard = block_shard(
            self.skeleton,
            index,
            block,
            solution.layers,
            solution.changed_modules,
            solution.kv_scales,
            self.with_kept_matrices,
        )
        self._write_shard(shard_paths(self.folder, self.skeleton)[index], shard)

    def save_outside(self, solution: Solution) -> None:
        """The embeddings, the head and all else that is in no block. `solution` has the head if it is quantized."""
        if not self.folder:
            return
        write_json(_findings_path(self.folder, self.skeleton.depth), asdict(solution.findings))
        path = shard_paths(self.folder, self.skeleton)[-1]
        if not path.exists():
            self._write_shard(path, outside_shard(self.skeleton, solution.layers, self.with_kept_matrices))

    @contextmanager
    def spill_folder(self) -> Iterator[Path]:
        if self.folder:
            for leftover in self.folder.glob(f"{SPILL_PREFIX}*"):
                shutil.rmtree(leftover)
        with tempfile.TemporaryDirectory(prefix=SPILL_PREFIX, dir=self.folder) as folder:
            yield Path(folder)


def tokens_digest(samples: Samples) -> str:
    sequences = [tensors_digest([sequence]) for sequence in samples.sequences]
    return json_digest(sequences + [example.digest for example in samples.examples])


def _size_and_time(path: Path) -> list[int]:
    status = path.stat()
    return [status.st_size, status.st_mtime_ns]


def _conditions(plan: Plan) -> dict[str, Any]:
    """The keys are worded for a message."""
    recipe = plan.recipe
    memory = plan.memory
    skipped = (*CANNOT_CHANGE_A_TENSOR, *ONLY_FOR_WRITING, *COMPARED_BY_THEIR_EFFECT)
    conditions = {name: value for name, value in settings_of(recipe).items() if name not in skipped}
    conditions |= {
        "the model's files": json_digest(plan.skeleton.source.stamp()),
        "the calibration file": checksum(Path(recipe.calibration)) if recipe.calibration else None,
        "the template": _size_and_time(Path(recipe.gguf_template).expanduser()) if recipe.gguf_template else None,
        "the work that fits in memory": [memory.batch_tokens, memory.weights_at_once, memory.expert_bytes_at_once],
        "the number of ranks": get_world_size(),
        "device": plan.device.type,
        "the software's version": [STATE_VERSION, __version__, torch.__version__, transformers.__version__],
    }
    return json.loads(json.dumps(conditions))  # as they will be read back


def request_digest(plan: Plan) -> str:
    """It is the same for a later command that asks for the same result."""
    settings = settings_of(as_requested(plan.recipe))
    files = [each.path for each in plan.datasets.values() if each.path.is_file()]
    folders = [each.path for each in plan.datasets.values() if each.records is None and each.path.is_dir()]
    files += [folder / name for folder in folders for name in visible_files(folder)]
    files += [Path(name).expanduser() for name in (plan.recipe.calibration, plan.recipe.gguf_template) if name]
    return json_digest([settings, plan.original.source.stamp(), list(map(_size_and_time, files))])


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
    conditions = _conditions(plan)
    _drop_stale_work(work, conditions, overwrite)
    drop_damaged_work(work, plan.skeleton)
    if not has_shards(work):
        write_json(work / STATE, conditions)  # so that sampled text is kept from its first batch
    sequences = plan_sequences(plan, keep_in=work)
    conditions["the calibration text"] = tokens_digest(sequences.calibration)
    if has_shards(work):
        _drop_stale_work(work, conditions, overwrite)
    write_json(work / STATE, conditions)
    if finished := count_finished_blocks(work, plan.skeleton):
        note(f"Going on from an earlier run, which finished {finished} of {plan.skeleton.depth} blocks.")
    return sequences

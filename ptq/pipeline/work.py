"""A run's work folder as all ranks see it. Rank 0 has the files; on the others, saving does nothing."""

import shutil
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict
from itertools import takewhile
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from ptq.export.shards import Schemes, block_shard, outside_shard, restore_block, shard_paths
from ptq.formats.grid import QuantizedLayer
from ptq.model.skeleton import Skeleton
from ptq.pipeline.solution import Findings, Solution
from ptq.sources.weight_files import read_headers
from ptq.util.devices import CPU
from ptq.util.distributed import broadcast
from ptq.util.errors import PtqError
from ptq.util.files import WriteTensors, background_writer, read_json, write_json, write_tensors
from ptq.util.progress import note
from ptq.util.text import examples

TUNED = ".tuned.safetensors"  # once it exists the tuning is over, and shards may hold its scales
ROTATIONS = ".rotations.safetensors"
SPILL_PREFIX = ".spill-"
WRITER_THREADS_BESIDE_GPU = 8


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
    def __init__(self, folder: Path | None, skeleton: Skeleton, device: torch.device) -> None:
        """`folder` is None on all ranks but the first."""
        self.folder = folder
        self.skeleton = skeleton
        self.device = device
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

    def save_block(self, index: int, block: nn.Module, solution: Solution) -> None:
        if not self.folder:
            return
        findings = Findings()
        findings.merge(solution.findings, self.skeleton.prefix(index))
        write_json(_findings_path(self.folder, index), asdict(findings))
        shard = block_shard(self.skeleton, index, block, solution.layers, solution.changed_modules, solution.kv_scales)
        self._write(shard_paths(self.folder, self.skeleton)[index], shard)

    def save_outside(self, solution: Solution) -> None:
        """The embeddings, the head and all else that is in no block. `solution` has the head if it is quantized."""
        if not self.folder:
            return
        write_json(_findings_path(self.folder, self.skeleton.depth), asdict(solution.findings))
        path = shard_paths(self.folder, self.skeleton)[-1]
        if not path.exists():
            self._write(path, outside_shard(self.skeleton, solution.layers))

    @contextmanager
    def spill_folder(self) -> Iterator[Path]:
        if self.folder:
            for leftover in self.folder.glob(f"{SPILL_PREFIX}*"):
                shutil.rmtree(leftover)
        with tempfile.TemporaryDirectory(prefix=SPILL_PREFIX, dir=self.folder) as folder:
            yield Path(folder)

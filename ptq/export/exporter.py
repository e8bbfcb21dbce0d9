"""The interface of an output format."""

import shutil
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import torch

from ptq.export.fused_layers import Readers
from ptq.export.redaction import redact_files
from ptq.export.shards import Schemes, SolvedModel
from ptq.formats.file_names import MODEL_CARD, is_terms
from ptq.formats.grid import QuantSpec
from ptq.formats.scheme import Scheme
from ptq.formats.shapes import Shapes
from ptq.model.skeleton import Skeleton
from ptq.sources.source import Source


class Serving(NamedTuple):
    obstacles: dict[str, str | None]  # by runtime
    conditions: list[str]  # of the runtimes that have no obstacle
    flags: list[str]  # for the command that serves the result


class Exporter(ABC):
    name: str
    model_file: str | None = None  # if the result is one file, and not the folder
    publishes_shards = True  # whether the work shards are part of the result
    scratch_copies = 0  # of the result, that `write` keeps on disk for a while
    fused_layers: Sequence[Sequence[str]] = ()  # that its runtimes always run as one
    is_rehearsed = False  # whether the plan first exports a small stand-in, as another program has the last word
    checks_its_files = False  # whether `write` runs them in their runtime
    scaling_obstacle: str | None = None  # why no scales may be folded into norms and neighbouring layers

    # Asked by the plan, before any weight is read.

    @abstractmethod
    def check_scheme(self, scheme: Scheme) -> None:
        """Raise PtqError if the format cannot hold the scheme."""

    def check_model(self, schemes: Schemes, shapes: Shapes, has_kv_scales: bool) -> None:  # noqa: B027
        """Raise PtqError if the format cannot hold these layers together."""

    @abstractmethod
    def quant_spec(self, scheme: Scheme, dtype: torch.dtype) -> QuantSpec:
        """How the format stores the scheme's scales, so that the solver rounds against them. `dtype` is the model's."""

    @abstractmethod
    def scheme_sets(self, skeleton: Skeleton, names: Iterable[str], readers: Readers = ()) -> list[list[str]]:
        """The layers, in sets that must share a scheme. `readers` are those of each input, where they are known."""

    @abstractmethod
    def target_options(self, default: Scheme, columns: int) -> list[Scheme]:
        """What a target chooses among for a layer of this input size, smallest first."""

    @abstractmethod
    def layer_bits(self, scheme: Scheme, shape: tuple[int, int], dtype: torch.dtype) -> int:
        """The size of a layer's codes, scales and zero points."""

    @abstractmethod
    def layer_bytes(self, scheme: Scheme, shape: tuple[int, int], dtype: torch.dtype) -> int:
        """The size of all of a layer's tensors, with any padding."""

    @abstractmethod
    def unquantized_bytes(self, skeleton: Skeleton) -> dict[str, int]:
        """By key, what each tensor that the format keeps would take if it were not quantized."""

    @abstractmethod
    def header_bytes(self, skeleton: Skeleton, shapes: Shapes) -> int:
        """At most, what the weight files hold besides their tensors."""

    @abstractmethod
    def obstacles(
        self, skeleton: Skeleton, schemes: Schemes, shapes: Shapes, has_kv_scales: bool
    ) -> dict[str, str | None]:
        """For each runtime that reads the format: why it cannot serve this result, or None."""

    @abstractmethod
    def conditions(self, skeleton: Skeleton, schemes: Schemes) -> dict[str, list[str]]:
        """By runtime, sentences on the hardware that it needs, and on where it would not compute what ptq does."""

    def serve_flags(self, skeleton: Skeleton, schemes: Schemes) -> list[str]:
        return []

    def serving(self, skeleton: Skeleton, schemes: Schemes, shapes: Shapes, has_kv_scales: bool) -> Serving:
        obstacles = self.obstacles(skeleton, schemes, shapes, has_kv_scales)
        by_runtime = self.conditions(skeleton, schemes)
        conditions = [line for runtime, lines in by_runtime.items() if not obstacles[runtime] for line in lines]
        return Serving(obstacles, conditions, self.serve_flags(skeleton, schemes))

    # Called once every layer is solved.

    def export(self, solved: SolvedModel) -> None:
        """Make the format's files in `solved.folder`, fit to publish. An interrupted run calls this again."""
        self.write(solved)
        redact_files(solved.folder)

    @abstractmethod
    def write(self, solved: SolvedModel) -> None:
        """The part of `export` that is the format's own."""

    @abstractmethod
    def read_back(self, solved: SolvedModel, device: torch.device) -> Source:
        """What `write` wrote, for validation on `device`."""

    def check_rehearsal(self, solved: SolvedModel) -> None:  # noqa: B027
        """Raise PtqError if the runtime computes something else from the stand-in's files."""

    def variants(self, solved: SolvedModel, written: Source) -> dict[str, Source]:
        """The written model as a runtime changes it on some hardware, by a phrase that says where and how."""
        return {}


def asset_name(source: Source, name: str) -> str:
    """The name of a source's file in the output. Its card makes room for ptq's, also where case is ignored."""
    if name.lower() == MODEL_CARD.lower():
        while name in source.assets().copied:
            name = f"original-{name}"
    return name


def copy_assets(source: Source, folder: Path, only_terms: bool = False) -> None:
    for name, path in source.assets().copied.items():
        if is_terms(name) or not only_terms:
            destination = folder / asset_name(source, name)
            destination.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(path, destination)

"""The interface of an output format."""

from abc import ABC, abstractmethod
from pathlib import Path

import torch

from ptq.export.shards import Schemes, SolvedModel
from ptq.formats.grid import QuantSpec
from ptq.formats.scheme import Scheme
from ptq.model.linears import Shapes
from ptq.model.skeleton import Skeleton
from ptq.sources.source import Source

# Files that ptq writes beside every format's own.
MODEL_CARD = "README.md"
RECORD = "ptq.json"
REPORT = "report.html"
REPORT_FILES = (MODEL_CARD, RECORD, REPORT)


class Exporter(ABC):
    name: str

    # Asked by the plan, before any weight is read.

    @abstractmethod
    def check_scheme(self, scheme: Scheme) -> None:
        """Raise PtqError if the format cannot hold the scheme."""

    @abstractmethod
    def quant_spec(self, scheme: Scheme, dtype: torch.dtype) -> QuantSpec:
        """How the format stores the scheme's scales, so that the solver rounds against them. `dtype` is the model's."""

    @abstractmethod
    def layer_bits(self, scheme: Scheme, shape: tuple[int, int], dtype: torch.dtype) -> int:
        """The size of a layer's codes, scales and zero points."""

    @abstractmethod
    def layer_bytes(self, scheme: Scheme, shape: tuple[int, int], dtype: torch.dtype) -> int:
        """The size of all of a layer's tensors, with any padding."""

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

    # Called once every layer is solved.

    @abstractmethod
    def write(self, solved: SolvedModel) -> None:
        """Make the format's files in `solved.folder`. An interrupted run calls this again."""

    @abstractmethod
    def read_back(self, folder: Path, trust_remote_code: bool) -> Source:
        """What `write` wrote, for validation."""


def asset_name(source: Source, name: str) -> str:
    """The name of a source's file in the output. One whose name ptq needs for a report gets another."""
    if name in REPORT_FILES:
        while name in source.assets().copied:
            name = f"original-{name}"
    return name

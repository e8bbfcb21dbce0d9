"""One block to solve, and what has been measured of it so far."""

from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from ptq.calibrate.hessian import InputStats
from ptq.calibrate.sensitivity import Sensitivity
from ptq.formats.histogram import Histogram
from ptq.formats.scheme import Scheme
from ptq.model.stream import Stream
from ptq.model.structure import BlockStructure, SharedInput


@dataclass(frozen=True)
class BlockJob:
    """Names are relative to the block."""

    prefix: str  # of its names in the model, for messages
    block: nn.Module
    structure: BlockStructure
    schemes: dict[str, Scheme]
    stored_dtypes: dict[str, torch.dtype]  # of its parameters in the checkpoint
    stream: Stream | None = None  # through the model as quantized so far; None if the run needs no text
    original: nn.Module | None = None  # an untouched copy of the block, for tracking
    original_stream: Stream | None = None  # through the original model, likewise
    file_histograms: dict[str, Histogram] = field(default_factory=dict)  # from a calibration file


@dataclass
class Measurements:
    """Hessians are large, so each is dropped once its layers are rounded."""

    stats: dict[SharedInput, InputStats] = field(default_factory=dict)
    histograms: dict[str, Histogram] = field(default_factory=dict)
    input_scales: dict[str, Tensor] = field(default_factory=dict)  # what folds have divided each layer's input by
    sensitivity: Sensitivity = field(default_factory=Sensitivity)

"""The calibration file: histograms of every layer's input, as safetensors. docs/formats.md describes it."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from ptq.formats.histogram import BINS, Histogram
from ptq.sources.source import Source
from ptq.util.errors import PtqError, first_line
from ptq.util.files import write_tensors

METADATA_KEY = "ptq-calibration"
VERSION = 1
HEADER_FIELDS = ("model", "fingerprint", "method", "percentile", "readers")


@dataclass(frozen=True)
class Calibration:
    """An input is named after the first layer that reads it; keys and values after their scales."""

    model: str
    fingerprint: str
    method: str
    percentile: float
    histograms: dict[str, Histogram]
    thresholds: dict[str, Tensor]
    readers: dict[str, list[str]]  # all the layers that read each input

    def histograms_under(self, prefix: str, device: torch.device) -> dict[str, Histogram]:
        """One block's, by each layer's name within it."""
        found = {}
        for name, histogram in self.histograms.items():
            if name.startswith(prefix):
                for reader in self.readers[name]:
                    found[reader.removeprefix(prefix)] = histogram.to(device)
        return found


def write_calibration(path: Path, calibration: Calibration) -> None:
    tensors: dict[str, Tensor] = {}
    for name, histogram in calibration.histograms.items():
        bins = histogram.counts.nonzero()[:, 0]
        parts = {
            "bins": bins.int(),
            "counts": histogram.counts[bins],
            "threshold": calibration.thresholds[name],
            "low": histogram.low,
            "high": histogram.high,
            "squares": histogram.squares,
        }
        tensors |= {f"{name}/{part}": tensor.clone() for part, tensor in parts.items()}
    header = {"version": VERSION} | {key: getattr(calibration, key) for key in HEADER_FIELDS}
    write_tensors(path, tensors, {METADATA_KEY: json.dumps(header)})


def _read_histogram(file: Any, name: str) -> Histogram:
    counts = torch.zeros(BINS, dtype=torch.int64)
    counts[file.get_tensor(f"{name}/bins").long()] = file.get_tensor(f"{name}/counts")
    low, high, squares = (file.get_tensor(f"{name}/{part}") for part in ("low", "high", "squares"))
    return Histogram(counts, low, high, squares)


def read_calibration(path: str) -> Calibration:
    try:
        with safe_open(path, "pt") as file:
            header = json.loads((file.metadata() or {})[METADATA_KEY])
            if header.pop("version") > VERSION:
                raise PtqError(f"A newer ptq wrote {path}. Upgrade ptq.")
            histograms = {name: _read_histogram(file, name) for name in header["readers"]}
            thresholds = {name: file.get_tensor(f"{name}/threshold") for name in header["readers"]}
        return Calibration(**header, histograms=histograms, thresholds=thresholds)
    except (OSError, SafetensorError, KeyError, ValueError, TypeError, IndexError) as error:
        raise PtqError(
            f"{path} is not a calibration file ({first_line(error)}). Make one with `ptq calibrate`."
        ) from error


def check_calibration(path: str, calibration: Calibration, source: Source) -> None:
    if calibration.fingerprint != source.fingerprint():
        raise PtqError(
            f"{path} was measured on other weights ({calibration.model}). Run `ptq calibrate {source.name}`."
        )

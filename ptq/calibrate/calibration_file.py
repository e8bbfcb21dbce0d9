"""The calibration file: histograms of every layer's input, as safetensors. docs/formats.md describes it."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from ptq.formats.file_names import refuse_importance_matrix
from ptq.formats.histogram import BINS, Histogram
from ptq.sources.source import Source
from ptq.util.files import json_digest, write_tensors
from ptq.util.messages import PtqError, first_line
from ptq.util.numbers import examples

METADATA_KEY = "ptq-calibration"
CHECKSUM_KEY = "ptq-checksum"  # of the tensors; it is optional
VERSION = 1
METADATA_BYTES = 256  # at most, ahead of that key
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
    write_tensors(path, tensors, {METADATA_KEY: json.dumps(header), CHECKSUM_KEY: _checksum(tensors)})


def _read_histogram(file: Any, name: str) -> Histogram:
    counts = torch.zeros(BINS, dtype=torch.int64)
    counts[file.get_tensor(f"{name}/bins").long()] = file.get_tensor(f"{name}/counts")
    low, high, squares = (file.get_tensor(f"{name}/{part}") for part in ("low", "high", "squares"))
    return Histogram(counts, low, high, squares)


def _is_sound(histogram: Histogram, threshold: Tensor) -> bool:
    """Each token adds one count for each channel, and the counts and the squares tell of the same values."""
    channels = histogram.low.shape
    if histogram.high.shape != channels or histogram.squares.shape != channels or len(channels) != 1:
        return False
    if not histogram.counts.any():
        return not histogram.squares.any()
    statistics = (histogram.low, histogram.high, histogram.squares, threshold)
    is_ordered = (histogram.low <= histogram.high).all() and (histogram.squares >= 0).all()
    are_counts_whole = (histogram.counts >= 0).all() and histogram.counts.sum() % len(histogram.low) == 0
    are_all_zero = not histogram.counts[1:].any()
    has_range = are_all_zero or (histogram.peaks.any() and histogram.squares.any() and threshold > 0)
    return bool(all(values.isfinite().all() for values in statistics) and is_ordered and are_counts_whole and has_range)


def _check_contents(path: str, calibration: Calibration) -> None:
    histograms = calibration.histograms
    damaged = [name for name in histograms if not _is_sound(histograms[name], calibration.thresholds[name])]
    if damaged or not any(histogram.counts.any() for histogram in histograms.values()):
        what = f"its statistics of {examples(damaged)} are impossible" if damaged else "it has counted no values"
        raise PtqError(f"{path} is damaged: {what}. Make it again with `ptq calibrate`.")


def _checksum(tensors: Mapping[str, Tensor]) -> str:
    return json_digest([hashlib.sha256(tensors[key].numpy().tobytes()).hexdigest() for key in sorted(tensors)])


def is_calibration_file(path: Path) -> bool:
    """Even a truncated one."""
    with path.open("rb") as file:
        return METADATA_KEY.encode() in file.read(METADATA_BYTES)


def read_calibration(path: str) -> Calibration:
    refuse_importance_matrix(path)
    try:
        with safe_open(path, "pt") as file:
            header = json.loads((file.metadata() or {})[METADATA_KEY])
            if header.pop("version") > VERSION:
                raise PtqError(f"A newer ptq wrote {path}. Upgrade ptq.")
            checksum = file.metadata().get(CHECKSUM_KEY)
            if checksum and checksum != _checksum({key: file.get_tensor(key) for key in file.keys()}):  # noqa: SIM118
                raise PtqError(f"{path} is damaged: it has changed since it was written. Run `ptq calibrate` again.")
            histograms = {name: _read_histogram(file, name) for name in header["readers"]}
            thresholds = {name: file.get_tensor(f"{name}/threshold") for name in header["readers"]}
        calibration = Calibration(**header, histograms=histograms, thresholds=thresholds)
    except (OSError, SafetensorError, KeyError, ValueError, TypeError, IndexError) as error:
        raise PtqError(
            f"{path} is not a calibration file ({first_line(error)}). Make one with `ptq calibrate`."
        ) from error
    _check_contents(path, calibration)
    return calibration


def check_calibration(path: str, calibration: Calibration, source: Source) -> None:
    if calibration.fingerprint != source.fingerprint():
        raise PtqError(
            f"{path} was measured on other weights ({calibration.model}). Run `ptq calibrate {source.name}`."
        )

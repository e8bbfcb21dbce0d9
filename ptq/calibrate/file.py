"""The calibration file: histograms of every layer's input, as safetensors. docs/formats.md describes it."""

import hashlib
import json
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from ptq.calibrate.histogram import BINS, Histogram
from ptq.errors import PtqError, first_line
from ptq.model.files import write_shard
from ptq.model.skeleton import Skeleton

KIND, VERSION = "ptq-calibration", 1


@dataclass(frozen=True)
class Calibration:
    model: str
    fingerprint: str
    method: str
    percentile: float
    histograms: dict[str, Histogram]  # by the first layer that reads the input; "<attention>.k_scale" for keys
    thresholds: dict[str, Tensor]  # likewise
    readers: dict[str, list[str]]  # likewise: all the layers that read it


def fingerprint(skeleton: Skeleton) -> str:
    """Tells models apart, fine-tunes included, by the names, shapes and evenly spaced rows of their tensors."""
    digest, source = hashlib.sha256(), skeleton.source
    for key, tensor in sorted(source.read_stored(source.headers).items()):
        rows = torch.atleast_2d(tensor).flatten(0, -2)
        digest.update(f"{key}{list(tensor.shape)}".encode())
        digest.update(rows[:: max(1, len(rows) // 4)].float().numpy().tobytes())
    return digest.hexdigest()


def write_calibration(path: Path, calibration: Calibration) -> None:
    tensors: dict[str, Tensor] = {}
    for name, histogram in calibration.histograms.items():
        bins = histogram.counts.nonzero()[:, 0]
        parts = {"bins": bins.int(), "counts": histogram.counts[bins], "threshold": calibration.thresholds[name]}
        parts |= {"low": histogram.low, "high": histogram.high, "squares": histogram.squares}
        tensors |= {f"{name}/{part}": tensor.clone() for part, tensor in parts.items()}
    header = {key: getattr(calibration, key) for key in ("model", "fingerprint", "method", "percentile", "readers")}
    write_shard(path, tensors, {KIND: json.dumps({"version": VERSION, **header})})


def read_calibration(path: str) -> Calibration:
    histograms, thresholds = {}, {}
    try:
        with safe_open(path, "pt") as file:
            header = json.loads((file.metadata() or {})[KIND])
            if header.pop("version") > VERSION:
                raise PtqError(f"A newer ptq wrote {path}. Upgrade ptq.")
            for name in header["readers"]:
                parts = ("bins", "counts", "threshold", "low", "high", "squares")
                bins, counts, thresholds[name], *channels = (file.get_tensor(f"{name}/{part}") for part in parts)
                dense = torch.zeros(BINS, dtype=torch.int64).index_put_((bins.long(),), counts)
                histograms[name] = Histogram(dense, *channels)
        return Calibration(**header, histograms=histograms, thresholds=thresholds)
    except (OSError, SafetensorError, KeyError, ValueError, TypeError, IndexError) as error:
        raise PtqError(
            f"{path} is not a calibration file ({first_line(error)}). Make one with `ptq calibrate`."
        ) from error


def check_calibration(path: str, calibration: Calibration, skeleton: Skeleton) -> None:
    if calibration.fingerprint != fingerprint(skeleton):
        raise PtqError(
            f"{path} was measured on other weights ({calibration.model}). Run `ptq calibrate {skeleton.source.name}`."
        )

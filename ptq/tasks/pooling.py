"""From an embedder's last hidden states to its vector, as sentence-transformers' modules describe it."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ptq.model.modality import TEXT, modality_of
from ptq.model.model_class import SENTENCE_TRANSFORMERS_FILE
from ptq.model.skeleton import Skeleton
from ptq.sources.weight_files import WEIGHT_FILES, index_files, read_headers, read_tensors
from ptq.util.files import read_json
from ptq.util.messages import PtqError

Step = Callable[[Tensor], Tensor]


def _weighted_mean(states: Tensor) -> Tensor:
    weights = torch.arange(1, states.shape[1] + 1, device=states.device)[:, None]
    return (states * weights).sum(1) / weights.sum()


# In the order in which several are joined. No example is padded.
MODES: dict[str, Step] = {
    "cls": lambda states: states[:, 0],
    "max": lambda states: states.amax(1),
    "mean": lambda states: states.mean(1),
    "mean_sqrt_len_tokens": lambda states: states.sum(1) / states.shape[1] ** 0.5,
    "weightedmean": _weighted_mean,
    "lasttoken": lambda states: states[:, -1],
}
CHANGE_NO_COSINE = ("Transformer", "Dropout")


@dataclass(frozen=True)
class Pooling:
    modes: Sequence[str]  # none for the model's own pooled output, or else the mean
    steps: Sequence[Step] = ()
    caveats: Sequence[str] = ()

    def __call__(self, output: Any) -> Tensor:
        if not self.modes and (pooled := getattr(output, "pooler_output", None)) is not None:
            return pooled.flatten(1)
        states = output[0].float().flatten(1, -2)
        vectors = torch.cat([MODES[mode](states) for mode in self.modes or ["mean"]], 1)
        for step in self.steps:
            vectors = step(vectors)
        return vectors


def _modes(settings: Mapping[str, Any]) -> list[str]:
    """Older releases have a switch for each."""
    if named := settings.get("pooling_mode"):
        return [named] if isinstance(named, str) else list(named)
    endings = ("", "_token", "_tokens")
    return [mode for mode in MODES if any(settings.get(f"pooling_mode_{mode}{ending}") for ending in endings)]


def _dense(folder: Path) -> Step:
    activation = getattr(nn, read_json(folder / "config.json").get("activation_function", "Tanh").rpartition(".")[2])()

    @cache
    def weights() -> tuple[Tensor, Tensor | None]:
        """A plan has not fetched them yet."""
        path = next((folder / name for name in WEIGHT_FILES if (folder / name).exists()), folder / WEIGHT_FILES[0])
        tensors = {
            key: tensor.float() for key, tensor in read_tensors(*index_files({path: read_headers(path)})).items()
        }
        return tensors["linear.weight"], tensors.get("linear.bias")

    return lambda vectors: activation(nn.functional.linear(vectors.cpu(), *weights()))


def _of_modules(path: Path) -> Pooling:
    modes = ["mean"]
    steps: list[Step] = []
    for module in json.loads(path.read_bytes()):
        kind = module["type"].rpartition(".")[2]
        if kind == "Pooling":
            modes = _modes(read_json(path.parent / module["path"] / "config.json"))
            if not modes or not MODES.keys() >= set(modes):
                raise LookupError(f"pooling by {modes}")
        elif kind == "Dense":
            steps.append(_dense(path.parent / module["path"]))
        elif kind == "Normalize":
            steps.append(nn.functional.normalize)
        elif kind not in CHANGE_NO_COSINE:
            return Pooling(modes, steps, [f"The vectors were compared ahead of the {kind} module, which ptq lacks."])
    return Pooling(modes, steps)


def read_pooling(skeleton: Skeleton) -> Pooling:
    if path := skeleton.source.assets().copied.get(SENTENCE_TRANSFORMERS_FILE):
        try:
            return _of_modules(path)
        except (OSError, LookupError, AttributeError, TypeError) as error:
            raise PtqError(f"The modules that {path} lists are incomplete or unknown ({error!r}).") from error
    if modality_of(skeleton) != TEXT:
        return Pooling([])
    mode, what = ("lasttoken", "last token") if skeleton.is_decoder else ("mean", "mean over tokens")
    return Pooling([mode], caveats=[f"The model names no pooling, so the {what} was compared."])


def longest_text(skeleton: Skeleton) -> int | None:
    """In tokens. sentence-transformers cuts a text there."""
    path = skeleton.source.assets().copied.get("sentence_bert_config.json")
    length = read_json(path).get("max_seq_length") if path else None
    return length if isinstance(length, int) and length > 1 else None

"""A PEFT adapter as it is stored: which of a model's parameters it changes, and how."""

import math
import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ptq.sources.weight_files import read_headers, read_tensors
from ptq.util.errors import PtqError
from ptq.util.files import read_json

ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
KEY_PREFIX = "base_model.model."
# The ending of each of a module's tensors -> its field in Change.
ROLES = {
    ".lora_A.weight": "down",
    ".lora_B.weight": "up",
    ".lora_embedding_A": "down",
    ".lora_embedding_B": "up",
    ".lora_magnitude_vector": "magnitudes",
}
# Each makes an adapter something other than a product that is added to the base's own weights.
UNMERGEABLE_SETTINGS = (
    *("alora_invocation_tokens", "layer_replication", "target_parameters", "trainable_token_indices"),
    *("lora_bias", "use_qalora", "use_bdlora", "arrow_config"),
)
BASE_CHANGING_STARTS = ("pissa", "olora", "corda", "loftq", "lora_ga")
VALUES_AT_ONCE = 2**20
MERGE_IT = "Merge it with peft's merge_and_unload, and pass the result."


@dataclass(frozen=True)
class Change:
    """To one parameter. Each name is a key of the adapter's."""

    replacement: str | None = None  # of a module that was trained whole
    down: str | None = None  # A [rank, in]
    up: str | None = None  # B [out, rank]
    magnitudes: str | None = None  # DoRA's, of each output
    scaling: float = 0.0
    is_embedding: bool = False


def _check_mergeable(name: str, config: dict[str, Any]) -> None:
    if config.get("peft_type") != "LORA":
        raise PtqError(
            f"{name} holds an adapter of the type {config.get('peft_type')}, and ptq merges LoRA. {MERGE_IT}"
        )
    for setting in filter(config.get, UNMERGEABLE_SETTINGS):
        raise PtqError(f"{name} holds an adapter with {setting}, which ptq cannot merge. {MERGE_IT}")
    if str(config.get("init_lora_weights")).lower().startswith(BASE_CHANGING_STARTS):
        raise PtqError(f"{name}'s adapter was trained on a base that {config['init_lora_weights']} changed. {MERGE_IT}")


class Adapter:
    def __init__(self, name: str, folder: Path, revision: str | None = None) -> None:
        self.name = name
        self.folder = folder
        self.revision = revision
        self.config = read_json(folder / ADAPTER_CONFIG)
        _check_mergeable(name, self.config)
        path = next((folder / file for file in ADAPTER_WEIGHTS if (folder / file).exists()), None)
        if path is None:
            raise PtqError(f"{name} holds an adapter's config, but no {ADAPTER_WEIGHTS[0]}. Save the adapter again.")
        self.path = path
        self.headers = read_headers(path)

    def read(self, keys: Iterable[str]) -> dict[str, Tensor]:
        return read_tensors(dict.fromkeys(self.headers, self.path), keys)

    def _scaling(self, module: str, rank: int) -> float:
        patterns = self.config.get("alpha_pattern") or {}
        matching = (alpha for pattern, alpha in patterns.items() if re.fullmatch(rf"(.*\.)?({pattern})", module))
        alpha = next(matching, self.config.get("lora_alpha"))
        if not isinstance(alpha, int | float):
            raise PtqError(f"{self.name}'s {ADAPTER_CONFIG} has no lora_alpha. Save the adapter again.")
        return alpha / (math.sqrt(rank) if self.config.get("use_rslora") else rank)

    def changes(self) -> dict[str, Change]:
        """By the name of the parameter, in the model that was trained."""
        changes: dict[str, Change] = {}
        for key in self.headers:
            name = key.removeprefix(KEY_PREFIX).replace(".base_layer.", ".")
            ending = next((ending for ending in ROLES if name.endswith(ending)), None)
            fields: dict[str, Any] = {"replacement": key}
            if ending:
                module = name.removesuffix(ending)
                name = f"{module}.weight"
                fields = {ROLES[ending]: key}
                if ROLES[ending] == "down":
                    fields |= {"scaling": self._scaling(module, len(self.headers[key]))}
                    fields |= {"is_embedding": "embedding" in ending}
            changes[name] = replace(changes.get(name, Change()), **fields)
        return changes

    def check_fits(self, parameter: str, change: Change, header: Tensor, is_conv1d: bool) -> None:
        shapes = [self.headers[change.replacement].shape] if change.replacement else []
        if change.down and change.up:
            down, up = self.headers[change.down], self.headers[change.up]
            product = (up @ down).shape if down.dim() == up.dim() == 2 and up.shape[1] == len(down) else torch.Size()
            shapes.append(product[::-1] if change.is_embedding or is_conv1d else product)
        elif change.down or change.up or change.magnitudes:
            raise PtqError(f"{self.name} has only part of its adapter for {parameter}. Save the adapter again.")
        for shape in shapes:
            if shape != header.shape:
                raise PtqError(
                    f"{self.name}'s adapter makes {parameter} {list(shape)}, and its base has {list(header.shape)}. "
                    f"Check the base, and whether its vocabulary was resized. {MERGE_IT}"
                )

    def merge(self, change: Change, weight: Tensor, is_conv1d: bool) -> Tensor:
        """A new tensor like `weight`. It is summed in float32 a few rows at a time, and rounded once."""
        tensors = self.read(filter(None, (change.replacement, change.down, change.up, change.magnitudes)))
        start = tensors[change.replacement] if change.replacement else weight
        merged = start.to(weight.dtype, copy=True, memory_format=torch.contiguous_format)
        if not (change.down and change.up):
            return merged
        down = tensors[change.down].float()
        by_output = merged.T if change.is_embedding or is_conv1d else merged
        step = max(1, VALUES_AT_ONCE // by_output.shape[1])
        for start_row in range(0, len(by_output), step):
            rows = slice(start_row, start_row + step)
            values = by_output[rows].float() + (tensors[change.up][rows].float() @ down) * change.scaling
            if change.magnitudes:
                values *= tensors[change.magnitudes][rows, None] / values.norm(dim=1, keepdim=True)
            by_output[rows] = values
        return merged

"""A PEFT adapter as it is stored, and its base with the adapter merged into each tensor as that is read."""

import math
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ptq.formats.file_names import BASE_PREFIX, TOKENIZER_FILES, is_terms, matches
from ptq.sources.assets import Assets, find_assets
from ptq.sources.folder import TOKENIZER_CONFIG, read_generation_config, read_tokenizer
from ptq.sources.source import Source, WrappedSource, fingerprint_of
from ptq.sources.weight_files import read_headers, read_tensors
from ptq.util.files import link_chain, read_json
from ptq.util.messages import PtqError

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
SECOND_COPIES = re.compile(r"\.(modules_to_save|original_module)\.")  # of resized modules that were trained whole
TOKEN_ROWS = ".token_adapter.trainable_tokens_delta"
# Any other setting that is switched on may make an adapter something else than a product added to the base's weights.
KNOWN_SETTINGS = (
    *(
        "peft_type",
        "peft_version",
        "task_type",
        "auto_mapping",
        "base_model_name_or_path",
        "revision",
        "inference_mode",
    ),
    *("r", "rank_pattern", "lora_alpha", "alpha_pattern", "use_rslora", "use_dora", "fan_in_fan_out", "bias"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "modules_to_save"),
    *("trainable_token_indices", "ensure_weight_tying", "init_lora_weights", "eva_config", "lora_dropout"),
    *("megatron_core", "qalora_group_size", "runtime_config", "unsloth_fixed"),
)
PLAIN_STARTS = ("true", "false", "gaussian", "eva", "orthogonal")  # those that leave the base's weights as they are
VALUES_AT_ONCE = 2**20
MERGE_IT = "Merge it with peft's merge_and_unload, and pass the result."


@dataclass(frozen=True)
class Change:
    """To one parameter. Each name is a key of the adapter's."""

    replacement: str | None = None  # of a module that was trained whole
    down: str | None = None  # A [rank, in]
    up: str | None = None  # B [out, rank]
    magnitudes: str | None = None  # DoRA's, of each output
    token_rows: str | None = None  # of an embedding table, that were trained alone
    token_ids: tuple[int, ...] = ()
    scaling: float = 0.0
    is_embedding: bool = False


def _check_mergeable(name: str, config: dict[str, Any]) -> None:
    if config.get("peft_type") != "LORA":
        raise PtqError(
            f"{name} holds an adapter of the type {config.get('peft_type')}, and ptq merges LoRA. {MERGE_IT}"
        )
    start = config.get("init_lora_weights", True)
    if str(start).lower() not in PLAIN_STARTS:
        raise PtqError(f"{name}'s adapter was trained on a base that {start} changed, or may have. {MERGE_IT}")
    for setting, value in config.items():
        if value and setting not in KNOWN_SETTINGS:
            raise PtqError(f"{name} holds an adapter with {setting}, which ptq cannot merge. {MERGE_IT}")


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
        up_keys = [key for key in self.headers if ".lora_B." in key or key.endswith("_embedding_B")]
        has_only_products = len(self.headers) == 2 * len(up_keys)
        if has_only_products and not any(tensor.any() for tensor in self.read(up_keys).values()):
            raise PtqError(f"{name}'s adapter changes nothing: it is empty, or was never trained. Save it again.")

    def read(self, keys: Iterable[str]) -> dict[str, Tensor]:
        return read_tensors(dict.fromkeys(self.headers, self.path), keys)

    def _scaling(self, module: str, rank: int) -> float:
        try:
            patterns = dict(self.config.get("alpha_pattern") or {})
            matching = (alpha for pattern, alpha in patterns.items() if re.fullmatch(rf"(.*\.)?({pattern})", module))
            alpha = next(matching, self.config.get("lora_alpha"))
        except (re.error, TypeError, ValueError) as error:
            raise PtqError(
                f"alpha_pattern in {self.name}'s {ADAPTER_CONFIG} must map regular expressions to numbers ({error})."
            ) from error
        if not isinstance(alpha, int | float):
            raise PtqError(f"{self.name}'s {ADAPTER_CONFIG} has no lora_alpha. Save the adapter again.")
        return alpha / (math.sqrt(rank) if self.config.get("use_rslora") else rank)

    def _token_ids(self, module: str) -> tuple[int, ...]:
        ids = self.config.get("trainable_token_indices") or ()
        if isinstance(ids, dict):
            ids = next((own for name, own in ids.items() if module.endswith(name)), next(iter(ids.values())))
        return tuple(ids)

    def changes(self) -> dict[str, Change]:
        """By the name of the parameter, in the model that was trained."""
        changes: dict[str, Change] = {}
        for key in self.headers:
            if SECOND_COPIES.search(key):
                continue
            name = key.removeprefix(KEY_PREFIX).replace(".token_adapter.base_layer.", ".").replace(".base_layer.", ".")
            ending = next((ending for ending in ROLES if name.endswith(ending)), None)
            fields: dict[str, Any] = {"replacement": key}
            if ending:
                module = name.removesuffix(ending)
                name = f"{module}.weight"
                fields = {ROLES[ending]: key}
                if ROLES[ending] == "down":
                    fields |= {"scaling": self._scaling(module, len(self.headers[key]))}
                    fields |= {"is_embedding": "embedding" in ending}
            elif name.endswith(TOKEN_ROWS):
                module = name.removesuffix(TOKEN_ROWS)
                name = f"{module}.weight"
                fields = {"token_rows": key, "token_ids": self._token_ids(module)}
            changes[name] = replace(changes.get(name, Change()), **fields)
        return changes

    def vocabulary_size(self, changes: Sequence[Change | None]) -> int | None:
        """Given those of the embeddings and the head. An adapter that added tokens holds all of them whole."""
        sizes = {len(self.headers[change.replacement]) if change and change.replacement else None for change in changes}
        return sizes.pop() if len(sizes) == 1 else None

    def check_fits(self, parameter: str, change: Change, expected: torch.Size, is_conv1d: bool) -> None:
        shapes = [self.headers[change.replacement].shape] if change.replacement else []
        if change.down and change.up:
            down, up = self.headers[change.down], self.headers[change.up]
            product = (up @ down).shape if down.dim() == up.dim() == 2 and up.shape[1] == len(down) else torch.Size()
            shapes.append(product[::-1] if change.is_embedding or is_conv1d else product)
        elif change.down or change.up or change.magnitudes:
            raise PtqError(f"{self.name} has only part of its adapter for {parameter}. Save the adapter again.")
        if change.token_rows:
            ids = change.token_ids
            if self.headers[change.token_rows].shape != (len(ids), expected[1]) or max(ids, default=0) >= expected[0]:
                raise PtqError(f"{self.name} trains rows that {parameter} lacks. Save it with save_embedding_layers.")
        for shape in shapes:
            if shape != expected:
                raise PtqError(
                    f"{self.name}'s adapter makes {parameter} {list(shape)}, and its base has {list(expected)}. "
                    "Check --base. If tokens were added, the adapter must hold both the embeddings and the head."
                )

    def merge(self, change: Change, weight: Tensor, is_conv1d: bool) -> Tensor:
        """A new tensor like `weight`. It is summed in float32 a few rows at a time, and rounded once."""
        keys = (change.replacement, change.down, change.up, change.magnitudes, change.token_rows)
        tensors = self.read(filter(None, keys))
        start = tensors[change.replacement] if change.replacement else weight
        merged = start.to(weight.dtype, copy=True, memory_format=torch.contiguous_format)
        if change.token_rows:
            merged[list(change.token_ids)] = tensors[change.token_rows].to(weight.dtype)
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


class MergedSource(WrappedSource):
    """A tokenizer and settings that were saved with the adapter replace the base's, as training may change them."""

    def __init__(
        self,
        base: Source,
        adapter: Adapter,
        changes: Mapping[str, Change],
        conv1d: Collection[str],
        vocabulary: int | None,
    ) -> None:
        """`changes` are by the base's keys. `conv1d` are the keys that hold [in, out]. None keeps the vocabulary."""
        super().__init__(base)
        self.adapter = adapter
        self.changes = changes
        self.conv1d = conv1d
        self.has_own_tokenizer = (adapter.folder / TOKENIZER_CONFIG).exists()
        self.headers = base.headers | {
            key: adapter.headers[change.replacement].to(base.headers[key].dtype)
            for key, change in changes.items()
            if change.replacement
        }
        self.resized = {"vocab_size": vocabulary} if vocabulary else {}
        if isinstance(text_config := base.config.get("text_config"), dict):
            self.config = base.config | {"text_config": text_config | self.resized}
        else:
            self.config = base.config | self.resized
        title = adapter.name if adapter.revision else adapter.folder.resolve().name
        self.origin = replace(base.origin, name=adapter.name, title=title, revision=adapter.revision, base=base.name)
        self.notes += (f"The adapter is merged into {len(changes)} tensors of {base.name}.",)

    def load_config(self) -> Any:
        config = self.inner.load_config()
        config.get_text_config().update(self.resized)
        return config

    def load_generation_config(self) -> Any | None:
        return read_generation_config(self.name, self.adapter.folder) or self.inner.load_generation_config()

    def read(self, keys: Iterable[str]) -> dict[str, Tensor]:
        tensors = {}
        keys = list(keys)
        for key in filter(self.changes.__contains__, keys):  # one at a time, so that the base's pages are released
            tensors[key] = self.adapter.merge(self.changes[key], self.inner.read([key])[key], key in self.conv1d)
        tensors |= self.inner.read(key for key in keys if key not in self.changes)
        return {key: tensors[key] for key in keys}

    def load_tokenizer(self) -> Any:
        if not self.has_own_tokenizer:
            return self.inner.load_tokenizer()
        return read_tokenizer(self, self.adapter.folder, config=self.load_config())

    def assets(self) -> Assets:
        """The terms of both hold, so the base's stay too, under other names."""
        base = self.inner.assets()
        own = find_assets(self.adapter.folder, [ADAPTER_CONFIG, *ADAPTER_WEIGHTS])
        if self.adapter.folder == self.origin.folder:
            return Assets(base.copied, [name for name in base.skipped if name in own.skipped])
        copied = {}
        for name, path in base.copied.items():
            if is_terms(name):
                copied[f"{BASE_PREFIX}{name}"] = path
            elif not (self.has_own_tokenizer and matches(name, TOKENIZER_FILES)):
                copied[name] = path
        for name, path in own.copied.items():
            if self.has_own_tokenizer or not matches(name, TOKENIZER_FILES):
                copied[name] = path
        return Assets(copied, sorted({*base.skipped, *own.skipped}))

    def paths(self) -> set[Path]:
        own = [self.adapter.path, *self.assets().copied.values()]
        return self.inner.paths().union(*map(link_chain, own))

    def stamp(self) -> Any:
        status = self.adapter.path.stat()
        return [self.inner.stamp(), self.adapter.config, status.st_size, status.st_mtime_ns]

    def fingerprint(self) -> str:
        return self.inner.fingerprint() + fingerprint_of(self.adapter.read(self.adapter.headers))

"""A transformers model in memory, read as the checkpoint that `save_pretrained` would make of it. It is not changed."""

import copy
import hashlib
import re
import tempfile
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers.core_model_loading import revert_weight_conversion
from transformers.dynamic_module_utils import custom_object_save

from ptq.formats.file_names import is_terms
from ptq.sources.assets import Assets, find_assets
from ptq.sources.folder import FolderSource
from ptq.sources.source import Origin
from ptq.util.messages import PtqError

BLOCK_PREFIX = re.compile(r".*?\.\d+\.|")  # a conversion may join several of one block's tensors


def _check_plain(model: Any) -> None:
    if hasattr(model, "peft_config"):
        raise PtqError("The model has a PEFT adapter. Pass model.merge_and_unload(), or the adapter's saved folder.")
    if not isinstance(model, PreTrainedModel):
        raise PtqError(f"The model must be a Hub id, a folder or a transformers model, not a {type(model).__name__}.")
    if getattr(model.config, "quantization_config", None):
        raise PtqError("A quantized model cannot be read from memory. Pass its folder or Hub id.")
    if any(parameter.is_meta for parameter in model.parameters()):
        raise PtqError("Some of the model's weights are offloaded, or were never loaded. Pass its folder or Hub id.")


def _without_tied_copies(model: PreTrainedModel) -> dict[str, Tensor]:
    state = model.state_dict()
    for name, original in (model.all_tied_weights_keys or {}).items():
        if name in state and original in state and state[name].data_ptr() == state[original].data_ptr():
            del state[name]
    return state


def _save_all_but_weights(model: Any, tokenizer: Any, folder: Path) -> None:
    config = copy.deepcopy(model.config)
    config.architectures = [type(model).__name__]
    config.dtype = model.dtype
    if model._auto_class:
        custom_object_save(model, folder, config=config)
    config.save_pretrained(folder)
    if model.can_generate():
        model.generation_config.to_json_file(folder / "generation_config.json")
    if tokenizer is not None:
        tokenizer.save_pretrained(folder)


class MemorySource(FolderSource):
    """Its config and tokenizer lie in a temporary folder, which lasts as long as it does."""

    def __init__(self, model: Any, tokenizer: Any, trust_remote_code: bool) -> None:
        _check_plain(model)
        self.model = model
        self.has_tokenizer = tokenizer is not None
        self.temporary = tempfile.TemporaryDirectory(prefix="ptq-")
        self.folder = Path(self.temporary.name)
        _save_all_but_weights(model, tokenizer, self.folder)
        name = model.name_or_path or type(model).__name__
        self.trust_remote_code = trust_remote_code
        self.config = self._read_config(name)
        loaded_from = Path(model.name_or_path).expanduser() if model.name_or_path else None
        self.origin = Origin(name, Path(name).name, folder=loaded_from)
        self.files = {}

        self.parts: dict[str, dict[str, Tensor]] = defaultdict(dict)
        for parameter, tensor in _without_tied_copies(model).items():
            self.parts[BLOCK_PREFIX.findall(parameter)[0]][parameter] = tensor
        self.headers = {}
        self.part_of: dict[str, str] = {}
        for prefix, part in self.parts.items():
            headers = revert_weight_conversion(model, {name: tensor.to("meta") for name, tensor in part.items()})
            self.headers |= headers
            self.part_of |= dict.fromkeys(headers, prefix)

    def read(self, keys: Iterable[str]) -> dict[str, Tensor]:
        keys = list(keys)
        tensors: dict[str, Tensor] = {}
        for prefix in {self.part_of[key] for key in keys}:
            tensors |= revert_weight_conversion(self.model, dict(self.parts[prefix]))
        return {key: tensors[key].cpu().contiguous() for key in keys}

    def assets(self) -> Assets:
        """With the licence and the card of the folder that it was loaded from."""
        folder = self.origin.folder
        beside = find_assets(folder, ["config.json"]).copied if folder and folder.is_dir() else {}
        return Assets(super().assets().copied | {name: path for name, path in beside.items() if is_terms(name)}, [])

    def load_tokenizer(self) -> Any:
        if not self.has_tokenizer:
            raise PtqError("A model in memory comes without its tokenizer. Pass that too, as tokenizer=.")
        return super().load_tokenizer()

    def load_processor(self, auto_class: str) -> Any:
        if not self.has_tokenizer:
            raise PtqError("A model in memory comes without its processor. Pass that too, as tokenizer=.")
        return super().load_processor(auto_class)

    def stamp(self) -> Any:
        digest = hashlib.sha256()
        for part in self.parts.values():
            for tensor in part.values():
                digest.update(tensor.cpu().contiguous().flatten().view(torch.uint8).numpy().data)
        return [self.config, digest.hexdigest()]

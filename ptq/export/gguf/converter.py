"""Run the converter of a checkout of llama.cpp, on a model as ptq reads it."""

import os
import shutil
import subprocess
import sys
import tempfile
import weakref
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from ptq.export.gguf.cross_check import computes_alike
from ptq.export.gguf.general import write_public_card
from ptq.formats.file_names import is_terms
from ptq.kernels.compiler import cache_folder
from ptq.model.skeleton import Skeleton
from ptq.sources.folder import FolderSource
from ptq.sources.regrouped import SplitExpertsSource
from ptq.sources.source import Source
from ptq.util.files import json_digest, read_json, write_json, write_tensors
from ptq.util.messages import PtqError, note

SCRIPT = "convert_hf_to_gguf.py"
FETCH_IT = (
    "llama.cpp's converter may know it:\n"
    "  git clone --depth 1 https://github.com/ggml-org/llama.cpp\n"
    "  export LLAMA_CPP=$PWD/llama.cpp    # or pass --llama-cpp to `ptq quantize`"
)
FILE_TYPES = {torch.bfloat16: "bf16", torch.float16: "f16", torch.float32: "f32"}
BYTES_AT_ONCE = 2**26
DRAFT_DEPTHS = ("num_nextn_predict_layers", "mtp_num_hidden_layers")


class ConverterError(PtqError):
    pass


def find_checkout(given: str | None) -> Path | None:
    name = given or os.environ.get("LLAMA_CPP")
    if not name:
        return None
    checkout = Path(name).expanduser().absolute()
    if not (checkout / SCRIPT).is_file():
        setting = "--llama-cpp" if given else "$LLAMA_CPP"
        raise PtqError(f"{setting} should name a checkout of llama.cpp, but {name} has no {SCRIPT}.")
    return checkout


def _key_batches(source: Source) -> Iterator[list[str]]:
    batch: list[str] = []
    size = 0
    for key, header in source.headers.items():
        if batch and size + header.nbytes > BYTES_AT_ONCE:
            yield batch
            batch, size = [], 0
        batch.append(key)
        size += header.nbytes
    yield batch


def _stage_weights(source: Source, folder: Path) -> None:
    files = sorted(source.origin.weight_files)
    if isinstance(source, FolderSource) and all(path.suffix == ".safetensors" for path in files):
        for number, path in enumerate(files):
            (folder / f"model-{number:05}.safetensors").symlink_to(path.absolute())
        return
    for number, keys in enumerate(_key_batches(source)):
        tensors = {key: tensor.contiguous() for key, tensor in source.read(keys).items()}
        write_tensors(folder / f"model-{number:05}.safetensors", tensors)


def _without_draft_layers(config: dict[str, Any]) -> dict[str, Any]:
    kept = {key: value for key, value in config.items() if key not in DRAFT_DEPTHS}
    return {key: _without_draft_layers(value) if key == "text_config" else value for key, value in kept.items()}


def _stage(skeleton: Skeleton, folder: Path) -> None:
    source = skeleton.source.inner if isinstance(skeleton.source, SplitExpertsSource) else skeleton.source
    source.fetch()
    _stage_weights(source, folder)
    for name, path in source.assets().copied.items():
        if not is_terms(name) and (source.trust_remote_code or not name.endswith(".py")):
            (folder / name).parent.mkdir(exist_ok=True)
            shutil.copyfile(path, folder / name)
    write_public_card(source, folder)
    config = {"architectures": [type(skeleton.model).__name__]} | source.config
    if skeleton.source.headers.keys() <= {*skeleton.keys.values(), *skeleton.converted}:
        config = _without_draft_layers(config)  # transformers drops their tensors, and still saves their number
    write_json(folder / "config.json", config)
    # The converter runs any code that these name, without asking.
    for path in () if source.trust_remote_code else folder.glob("*config.json"):
        write_json(path, {key: value for key, value in read_json(path).items() if key != "auto_map"})


class Converter:
    """Its files last as long as it does."""

    def __init__(self, checkout: Path, skeleton: Skeleton) -> None:
        self.checkout = checkout
        self.skeleton = skeleton
        cache_folder().mkdir(parents=True, exist_ok=True)  # a temporary folder is often too small for a model
        self.folder = Path(tempfile.mkdtemp(prefix="converting-", dir=cache_folder()))
        weakref.finalize(self, shutil.rmtree, self.folder, ignore_errors=True)

    def _run(self, output: str, *flags: str) -> Path:
        if (self.folder / output).exists():
            return self.folder / output
        note("Running llama.cpp's converter.")
        model = self.folder / "model" / (self.skeleton.source.origin.title.rpartition("/")[2] or "model")
        if not model.exists():
            model.mkdir(parents=True)
            _stage(self.skeleton, model)
        command = [sys.executable, str(self.checkout / SCRIPT), str(model), "--outfile", str(self.folder / output)]
        environment = os.environ | {"HF_HUB_OFFLINE": "1"}
        done = subprocess.run([*command, *flags], capture_output=True, text=True, errors="replace", env=environment)
        if done.returncode or not (self.folder / output).exists():
            (self.folder / output).unlink(missing_ok=True)
            cause = (done.stderr.strip().splitlines() or [f"status {done.returncode}"])[-1]
            raise ConverterError(f"llama.cpp's converter failed: {cause.replace(str(model), model.name)[:300]}")
        return self.folder / output

    def language_model(self) -> Path:
        arguments = ("template.gguf", "--outtype", FILE_TYPES[self.skeleton.stored_dtype])
        try:
            return self._run(*arguments)
        except ConverterError:
            # For some architectures it expects draft layers unless it is told, and for the rest it refuses that flag.
            with suppress(ConverterError):
                return self._run(*arguments, "--no-mtp")
            raise

    @cached_property
    def is_faithful(self) -> bool | None:
        return computes_alike(self.checkout, self.language_model(), self.skeleton)

    def tower(self, name: str) -> Path:
        return self._run(name, "--mmproj", "--outtype", "f16")


_in_use: weakref.WeakValueDictionary[str, Converter] = weakref.WeakValueDictionary()


def converter_for(checkout: Path, skeleton: Skeleton) -> Converter:
    """Plans that are alive together share one, as its file is as large as the model."""
    source = skeleton.source
    key = json_digest([str(checkout), source.name, source.stamp(), sorted(source.headers), source.trust_remote_code])
    converter = _in_use.get(key) or Converter(checkout, skeleton)
    _in_use[key] = converter
    return converter

"""From a name that a user typed to the checkpoint or adapter that is stored there."""

import os
from pathlib import Path

from ptq.sources.adapter import ADAPTER_CONFIG, MERGE_IT, Adapter
from ptq.sources.folder import FolderSource
from ptq.sources.hub import HubSource, download_for_plan
from ptq.sources.source import ModelRef
from ptq.sources.weight_files import INDEX_SUFFIX, WEIGHT_FILES
from ptq.util.errors import PtqError
from ptq.util.text import examples


def find_gguf(model: str | Path) -> Path | None:
    """A GGUF file, or the only one in a folder that is no checkpoint itself."""
    if not isinstance(model, str | Path):
        return None
    path = Path(model).expanduser()
    if path.suffix.lower() == ".gguf" and not path.is_dir():
        if not path.is_file():
            raise PtqError(f"There is no file {model}.")
        return path
    files = [] if (path / "config.json").exists() else sorted(path.glob("*.gguf"))
    if len(files) > 1:
        raise PtqError(f"{model} holds several GGUF files: {examples([file.name for file in files])}. Name one.")
    return files[0] if files else None


def _find_folder(model: str | Path, revision: str | None) -> tuple[Path, str | None]:
    """Also returns the commit, for a model on the Hub."""
    if find_gguf(model):
        raise PtqError(
            f"{model} is in GGUF, which ptq only scores and inspects. Run it with llama.cpp, or pass the original."
        )
    folder = Path(model).expanduser()
    if (folder / "model.onnx").exists() and not any(folder.glob("*.safetensors")):
        raise PtqError(f"{model} is in ONNX, which ptq only writes. Run it with ONNX Runtime, or pass the original.")
    if folder.is_file():
        raise PtqError(f"{model} is a file. Pass the folder that holds config.json and the weights.")
    if not folder.is_dir():
        snapshot = download_for_plan(str(model), revision)
        return snapshot, snapshot.name
    if revision:
        raise PtqError(f"{model} is a folder, and --revision is for models on the Hub. Leave it out.")
    return folder, None


def _checkpoint_in(name: str, folder: Path, commit: str | None, trust_remote_code: bool) -> FolderSource:
    if commit:
        return HubSource(name, folder, trust_remote_code)
    return FolderSource(name, folder, trust_remote_code)


def open_source(ref: ModelRef) -> FolderSource:
    """A checkpoint as it is stored. Call `fetch` before reading its weights."""
    folder, commit = _find_folder(ref.model, ref.revision)
    if (folder / ADAPTER_CONFIG).exists():
        raise PtqError(f"{ref.model} holds an adapter, where a plain checkpoint is needed. {MERGE_IT}")
    return _checkpoint_in(str(ref.model), folder, commit, ref.trust_remote_code)


def open_base_and_adapter(ref: ModelRef) -> tuple[FolderSource, Adapter | None]:
    """The base is `ref.base`, or else as in transformers: the checkpoint beside the adapter, or the one it names."""
    name = os.fspath(ref.model)
    folder, commit = _find_folder(name, ref.revision)
    adapter = Adapter(name, folder, commit) if (folder / ADAPTER_CONFIG).exists() else None
    if adapter and ref.base:
        return open_source(ref.other(ref.base)), adapter
    has_weights = any((folder / f"{file}{suffix}").exists() for file in WEIGHT_FILES for suffix in ("", INDEX_SUFFIX))
    if adapter is None or has_weights:
        return _checkpoint_in(name, folder, commit, ref.trust_remote_code), adapter
    base = adapter.config.get("base_model_name_or_path")
    try:
        if not base or not isinstance(base, str):
            raise PtqError("It names none.")
        return open_source(ModelRef(base, adapter.config.get("revision"), ref.trust_remote_code)), adapter
    except PtqError as error:
        raise PtqError(f"{name} is an adapter whose base cannot be opened. {error} Name it with --base.") from error

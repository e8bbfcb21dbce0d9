"""From a name that a user typed to the checkpoint or adapter that is stored there."""

from pathlib import Path

from ptq.sources.adapter import ADAPTER_CONFIG, MERGE_IT, Adapter
from ptq.sources.folder import FolderSource
from ptq.sources.hub import HubSource, download_for_plan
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


def open_source(model: str | Path, trust_remote_code: bool = False, revision: str | None = None) -> FolderSource:
    """A checkpoint as it is stored. Call `fetch` before reading its weights."""
    folder, commit = _find_folder(model, revision)
    if (folder / ADAPTER_CONFIG).exists():
        raise PtqError(f"{model} holds an adapter, where a plain checkpoint is needed. {MERGE_IT}")
    return _checkpoint_in(str(model), folder, commit, trust_remote_code)


def open_base_and_adapter(
    model: str, trust_remote_code: bool, revision: str | None
) -> tuple[FolderSource, Adapter | None]:
    """As in transformers, an adapter's base is the checkpoint beside it, or else the one that its config names."""
    folder, commit = _find_folder(model, revision)
    adapter = Adapter(model, folder, commit) if (folder / ADAPTER_CONFIG).exists() else None
    has_weights = any((folder / f"{name}{suffix}").exists() for name in WEIGHT_FILES for suffix in ("", INDEX_SUFFIX))
    if adapter is None or has_weights:
        return _checkpoint_in(model, folder, commit, trust_remote_code), adapter
    base = adapter.config.get("base_model_name_or_path")
    try:
        if not base or not isinstance(base, str):
            raise PtqError("It names none.")
        return open_source(base, trust_remote_code, adapter.config.get("revision")), adapter
    except PtqError as error:
        remedy = f"base_model_name_or_path in its {ADAPTER_CONFIG} must name that"
        raise PtqError(f"{model} is an adapter whose base cannot be opened; {remedy}. {error}") from error

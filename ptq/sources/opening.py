"""From what a user typed to a Source."""

from pathlib import Path

from ptq.sources.folder import FolderSource
from ptq.sources.fp8 import Fp8Source, is_fp8
from ptq.sources.hub import HubSource
from ptq.sources.source import Source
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


def open_source(model: str | Path, trust_remote_code: bool = False, revision: str | None = None) -> FolderSource:
    """A checkpoint as it is stored. Call `fetch` before reading its weights."""
    if not isinstance(model, str | Path):
        raise PtqError(f"The model must be a Hub id or a folder, not a {type(model).__name__}.")
    if find_gguf(model):
        raise PtqError(
            f"{model} is in GGUF, which ptq only scores and inspects. Run it with llama.cpp, or pass the original."
        )
    folder = Path(model).expanduser()
    if folder.is_file():
        raise PtqError(f"{model} is a file. Pass the folder that holds config.json and the weights.")
    if folder.is_dir():
        if revision:
            raise PtqError(f"{model} is a folder, and --revision is for models on the Hub. Leave it out.")
        return FolderSource(str(model), folder, trust_remote_code)
    return HubSource(str(model), trust_remote_code, revision)


def open_unquantized(model: str | Path, trust_remote_code: bool = False, revision: str | None = None) -> Source:
    """A model to quantize or calibrate."""
    source: Source = open_source(model, trust_remote_code, revision)
    if is_fp8(source):
        source = Fp8Source(source)
    if getattr(source.load_config(), "quantization_config", None):
        raise PtqError(f"{source.name} is already quantized, and not to FP8. Start from the original model.")
    return source


def open_runnable(model: str | Path, trust_remote_code: bool = False, revision: str | None = None) -> Source:
    """A model to run, quantized or not, with its weights fetched."""
    source = open_source(model, trust_remote_code, revision)
    source.fetch()
    is_deepseek_layout = (source.config.get("quantization_config") or {}).get("quant_method") == "fp8"
    if is_deepseek_layout and is_fp8(source):
        return Fp8Source(source)  # no kernel of ours reads that layout
    return source

"""From whatever a user has, be it a checkpoint, an adapter or an object, to the Source that it stands for."""

import os
from pathlib import Path

import torch

from ptq.formats.file_names import refuse_importance_matrix, unsplit_name
from ptq.formats.registry import exporter_class, stored_format
from ptq.model.keys import parameter_names
from ptq.model.skeleton import build_skeleton, with_untied_head
from ptq.sources.adapter import ADAPTER_CONFIG, MERGE_IT, Adapter, MergedSource
from ptq.sources.dequantized import Fp8Source, Mxfp4Source, has_stale_quantization, is_fp8, is_mxfp4
from ptq.sources.folder import FolderSource
from ptq.sources.hub import HubSource, download_for_plan
from ptq.sources.in_memory import MemorySource
from ptq.sources.model_ref import ModelRef
from ptq.sources.source import Source, WithoutQuantization
from ptq.sources.weight_files import INDEX_SUFFIX, WEIGHT_FILES
from ptq.util.messages import PtqError
from ptq.util.numbers import examples


def _gguf_files(path: Path) -> list[Path]:
    """Of a split file, the first part. A folder that is a checkpoint itself has none."""
    if path.suffix.lower() == ".gguf" and not path.is_dir():
        if not path.is_file():
            raise PtqError(f"There is no file {path}.")
        return [path]
    files = [] if (path / "config.json").exists() else sorted(path.glob("*.gguf"), reverse=True)
    return sorted({unsplit_name(file.name): file for file in files if "mmproj" not in file.name}.values())


def find_gguf(model: str | Path) -> Path | None:
    """A GGUF file, or the only one in a folder."""
    files = _gguf_files(Path(model).expanduser()) if isinstance(model, str | Path) else []
    if len(files) > 1:
        raise PtqError(f"{model} holds several GGUF files: {examples([file.name for file in files])}. Name one.")
    return files[0] if files else None


def _find_folder(model: str | Path, revision: str | None) -> tuple[Path, str | None]:
    """Also returns the commit, for a model on the Hub."""
    folder = Path(model).expanduser()
    if folder.is_file():
        refuse_importance_matrix(model)
    if _gguf_files(folder):
        raise PtqError(
            f"{model} is in GGUF, which ptq only scores and inspects. Run it with llama.cpp, or pass the original: "
            "the Hub id or the folder that has config.json and safetensors files."
        )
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


def _dequantized(source: Source, remedy: str = "Start from the original model.") -> Source:
    if is_fp8(source):
        source = Fp8Source(source)
    elif is_mxfp4(source):
        source = Mxfp4Source(source)
    if getattr(source.load_config(), "quantization_config", None) or stored_format(source.config):
        raise PtqError(f"{source.name} is already quantized, and not to FP8 or MXFP4. {remedy}")
    return source


def _merged(base: Source, adapter: Adapter) -> Source:
    skeleton = build_skeleton(base)
    changes = adapter.changes()
    names = parameter_names(skeleton.model, changes)
    by_parameter = {names.get(name, name): change for name, change in changes.items()}
    for copy, original in skeleton.tied.items():
        if original in by_parameter and by_parameter[original].token_rows:  # which PEFT keeps tied
            by_parameter.setdefault(copy, by_parameter[original])
    if not {*skeleton.tied, *skeleton.tied.values()}.isdisjoint(by_parameter):
        skeleton = with_untied_head(skeleton)  # the adapter changes each on its own

    of_vocabulary = {
        f"{skeleton.embedding_matrix}.weight",
        f"{skeleton.head_name}.weight",
        f"{skeleton.head_name}.bias",
    }
    of_vocabulary &= skeleton.keys.keys()
    vocabulary = adapter.vocabulary_size([by_parameter.get(name) for name in of_vocabulary])
    for name, change in by_parameter.items():
        if name not in skeleton.keys:
            raise PtqError(f"{adapter.name} changes {name}, which {base.name} does not store so. {MERGE_IT}")
        shape = skeleton.source.headers[skeleton.keys[name]].shape
        if vocabulary and name in of_vocabulary:
            shape = torch.Size([vocabulary, *shape[1:]])
        adapter.check_fits(name, change, shape, name in skeleton.transposed)
    by_key = {skeleton.keys[name]: change for name, change in by_parameter.items()}
    conv1d = {skeleton.keys[name] for name in skeleton.transposed}
    return MergedSource(skeleton.source, adapter, by_key, conv1d, vocabulary)


def _open(ref: ModelRef) -> Source:
    if not isinstance(ref.model, str | os.PathLike):
        if ref.revision:
            raise PtqError("revision is for models on the Hub. Leave it out.")
        return getattr(ref.model, "ptq_source", None) or MemorySource(ref.model, ref.tokenizer, ref.trust_remote_code)
    if ref.tokenizer is not None:
        raise PtqError(f"tokenizer= is for a model in memory, and {ref.model} has its own. Leave it out.")
    stored, adapter = open_base_and_adapter(ref)
    source = WithoutQuantization(stored) if has_stale_quantization(stored) else stored
    if adapter is None:
        return source
    return _merged(_dequantized(source, f"Name the 16-bit model under {adapter.name} with --base."), adapter)


def check_base_is_used(ref: ModelRef, *sources: Source | None) -> None:
    if ref.base and not any(source and source.origin.base for source in sources):
        raise PtqError("--base names the base of a LoRA adapter, and no adapter is given. Leave it out.")


def open_unquantized(ref: ModelRef) -> Source:
    """A model to quantize or calibrate."""
    return _dequantized(_open(ref))


def open_runnable(ref: ModelRef) -> Source:
    """A model to run, quantized or not, with its weights fetched."""
    source = _open(ref)
    source.fetch()
    if format := stored_format(source.config):
        return exporter_class(format).open(source)
    is_deepseek_layout = (source.config.get("quantization_config") or {}).get("quant_method") == "fp8"
    has_no_kernel_of_ours = (is_deepseek_layout and is_fp8(source)) or is_mxfp4(source)
    return _dequantized(source) if has_no_kernel_of_ours else source

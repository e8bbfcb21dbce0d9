"""`ptq inspect`: what a quantized checkpoint holds, whoever wrote it, and whether it is damaged."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torch import Tensor

from ptq.formats.compressed_config import READABLE_METHODS, check_config, check_well_formed, find_scheme
from ptq.formats.compressed_layer import QUANTIZED_SUFFIXES, decode_layer, layer_keys
from ptq.formats.exl3_layer import EXL3_SUFFIXES, RINGS, decode_exl3, exl3_keys
from ptq.formats.exl3_layer import METHOD as EXL3
from ptq.formats.file_names import RECORD
from ptq.formats.registry import stored_format
from ptq.formats.scheme import Scheme
from ptq.formats.trellis import TILE
from ptq.model.linears import weight_of
from ptq.model.opening import find_gguf, open_source
from ptq.model.skeleton import Skeleton, build_skeleton
from ptq.report.record import changed_files, read_record, recorded_validation
from ptq.sources.folder import FolderSource
from ptq.sources.model_ref import ModelRef
from ptq.sources.source import Source
from ptq.util.files import object_at, read_json
from ptq.util.messages import PtqError, progress

VALUES_AT_ONCE = 2**24
NO_CHECKSUMS = "There are no checksums, so a changed code would go unseen."


@dataclass
class Inspection:
    damage: list[str] = field(default_factory=list)
    unchecked: list[str] = field(default_factory=list)
    schemes: dict[str, dict[str, int]] = field(default_factory=dict)

    def count(self, scheme: Scheme | None, headers: Iterable[Tensor]) -> dict[str, int]:
        """Adds a layer to its scheme's totals, and returns those."""
        totals = self.schemes.setdefault(str(scheme or "another scheme"), {"layers": 0, "weights": 0, "bytes": 0})
        totals["layers"] += 1
        totals["bytes"] += sum(header.nbytes for header in headers)
        return totals


def inspect(ref: ModelRef) -> dict[str, Any]:
    if gguf_file := find_gguf(ref.model):
        return _inspect_gguf(gguf_file)
    source = open_source(ref)
    source.fetch()
    config = source.config.get("quantization_config") or {}
    is_exl3 = config.get("quant_method") == EXL3
    if config.get("quant_method") not in READABLE_METHODS and not is_exl3:
        layout = stored_format(source.config) or config.get("quant_method")
        state = f"in the {layout!r} format" if layout else "not quantized"
        raise PtqError(f"{source.name} is {state}. ptq inspects compressed-tensors, EXL3 and GGUF.")
    if not is_exl3:
        check_well_formed(config)
    record = read_record(source.folder)

    damage = list(_file_damage(source, record))
    unchecked = [] if record else [NO_CHECKSUMS]
    skeleton = None
    try:
        skeleton = build_skeleton(source)
        damage += _missing_tensors(skeleton)
        if not is_exl3:
            check_config(config)
    except PtqError as error:
        unchecked.append(str(error))
    layers = _inspect_trellises(source, skeleton) if is_exl3 else _inspect_layers(source, config, skeleton)
    if record and not isinstance(record.get("files"), dict):
        damage.append(f"{RECORD} has lost its checksums.")
    return {
        "model": source.name,
        "architecture": source.config.get("model_type"),
        "bytes": source.file_bytes,
        "schemes": layers.schemes,
        "kv_cache": bool(config.get("kv_cache_scheme")),
        "validation": recorded_validation(record),
        "damage": [*damage, *layers.damage, *_non_finite_tensors(source)],
        "unchecked": list(dict.fromkeys(unchecked + layers.unchecked)),
    }


def _inspect_gguf(path: Path) -> dict[str, Any]:
    from ptq.export.gguf.reader import inspect_gguf  # which needs an optional package

    found = inspect_gguf(path)
    record = read_record(path.parent)
    if path.name in object_at(record, "files"):
        found["damage"] += changed_files(path.parent, record)
    elif earlier := object_at(object_at(record, "earlier"), path.name):
        record = {"result": earlier}
        found["damage"] += changed_files(path.parent, {"files": {path.name: earlier.get("sha256")}})
    else:
        record = {}  # it is another file's
        found["unchecked"].append(NO_CHECKSUMS)
    return {"model": str(path), **found, "validation": recorded_validation(record)}


def _file_damage(source: FolderSource, record: dict[str, Any]) -> Iterator[str]:
    index = source.folder / "model.safetensors.index.json"
    if index.exists() and not (source.folder / "model.safetensors").exists():
        for key, shard in object_at(read_json(index), "weight_map").items():
            if source.files.get(key) != source.folder / str(shard):
                yield f"{key} is not in {shard}, where the index puts it."
    yield from changed_files(source.folder, record)


def _missing_tensors(skeleton: Skeleton) -> Iterator[str]:
    supplied = {*skeleton.keys, *skeleton.converted.values()}
    for pair in skeleton.tied.items():
        if supplied.intersection(pair):
            supplied.update(pair)
    for name, _ in skeleton.model.named_parameters():
        if name not in supplied:
            yield f"There is no tensor for {name}."


def _non_finite_tensors(source: Source) -> Iterator[str]:
    keys = [key for key, header in source.headers.items() if header.is_floating_point()]
    for key in progress(keys, "Checking values"):
        values = source.read([key])[key].flatten()
        if not all(part.float().isfinite().all() for part in values.split(VALUES_AT_ONCE)):
            yield f"{key} holds inf or NaN."


def _quantized_layers(source: Source) -> list[str]:
    names = set()
    for key, header in source.headers.items():
        name, _, suffix = key.rpartition(".")
        holds_codes = suffix == "weight" and header.element_size() == 1
        if holds_codes or suffix in QUANTIZED_SUFFIXES:
            names.add(name)
    return sorted(names)


def _stated_shape(source: Source, name: str, scheme: Scheme) -> tuple[int, ...]:
    """For a layer that the model does not know. Empty if the checkpoint does not tell."""
    if (key := f"{name}.weight_shape") in source.headers:
        return tuple(source.read([key])[key].flatten().tolist())
    packed = source.headers.get(f"{name}.weight_packed")
    if packed is not None and packed.dim() == 2:
        bits_per_row = 8 * packed.element_size() * packed.shape[1]
        return len(packed), bits_per_row // scheme.weights.element.bits
    codes = source.headers.get(f"{name}.weight")
    return () if codes is None else tuple(codes.shape)


def _decoding_damage(source: Source, name: str, scheme: Scheme, rows: int, columns: int) -> list[str]:
    keys = layer_keys(name, source.headers)
    stored = source.read(keys.values())
    try:
        decode_layer(name, {suffix: stored[key] for suffix, key in keys.items()}, scheme, rows, columns)
    except PtqError as error:
        return [str(error)]
    return []


def _model_names(skeleton: Skeleton | None) -> dict[str, str]:
    """Of the layers, by their weights' keys."""
    return {key: name.removesuffix(".weight") for name, key in skeleton.keys.items()} if skeleton else {}


def _inspect_trellises(source: Source, skeleton: Skeleton | None) -> Inspection:
    found = Inspection()
    model_names = _model_names(skeleton)
    names = {name for name, _, suffix in (key.rpartition(".") for key in source.headers) if suffix in EXL3_SUFFIXES}
    for name in progress(sorted(names), "Checking layers"):
        keys = exl3_keys(name, source.headers)
        stored = source.read(keys.values())
        rings = stored.get(f"{name}.{RINGS}")
        if skeleton and (model_name := model_names.get(f"{name}.weight")):
            rows, columns = weight_of(skeleton.model, model_name).shape
        else:
            columns, rows = (
                (TILE * size for size in rings.shape[:2]) if rings is not None and rings.dim() == 3 else (0, 0)
            )
        try:
            layer = decode_exl3(name, {suffix: stored[key] for suffix, key in keys.items()}, rows, columns)
        except PtqError as error:
            found.damage.append(str(error))
        else:
            found.count(layer.scheme, stored.values())["weights"] += rows * columns
    return found


def _inspect_layers(source: Source, config: dict[str, Any], skeleton: Skeleton | None) -> Inspection:
    found = Inspection()
    model_names = _model_names(skeleton)
    for name in progress(_quantized_layers(source), "Checking layers"):
        model_name = model_names.get(f"{name}.weight")
        keys = layer_keys(name, source.headers)
        scheme = None
        try:
            scheme = find_scheme(config, [model_name or name, name])
            if scheme is None:
                found.damage.append(f"{name} is stored quantized, but the config has no scheme for it.")
        except PtqError as error:
            found.unchecked.append(str(error))
        totals = found.count(scheme, (source.headers[key] for key in keys.values()))
        if scheme is None:
            continue
        if "weight_g_idx" in keys:
            found.unchecked.append("Layers with a g_idx were not unpacked.")
            continue
        if skeleton and model_name:
            shape = tuple(weight_of(skeleton.model, model_name).shape)
        else:
            shape = _stated_shape(source, name, scheme)
        if len(shape) == 2:
            totals["weights"] += shape[0] * shape[1]
            found.damage += _decoding_damage(source, name, scheme, *shape)
    return found

"""`ptq inspect`: what a compressed-tensors checkpoint holds, whoever wrote it, and whether it is damaged."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from ptq.errors import PtqError
from ptq.evaluate.record import VERSION
from ptq.formats.compressed import SUFFIXES, layer_keys, read_layer
from ptq.formats.config import OWN_METHOD, check_config, read_scheme
from ptq.formats.scheme import Scheme
from ptq.model.files import checksums
from ptq.model.skeleton import Skeleton, build_skeleton
from ptq.model.source import Source, leaves_folder, open_source, read_json
from ptq.model.writer import RECORD
from ptq.progress import progress


def _file_damage(source: Source, record: dict[str, Any]) -> Iterator[str]:
    if (index := source.folder / "model.safetensors.index.json").exists():
        for key, shard in read_json(index)["weight_map"].items():
            if source.files.get(key) != source.folder / shard:
                yield f"{key} is not in {shard}, where the index puts it."
    expected = record.get("files", {})
    present = [name for name in expected if not leaves_folder(name) and (source.folder / name).is_file()]
    found = checksums(source.folder, present)
    for name, checksum in expected.items():
        if found.get(name) != checksum:
            yield f"{name} {'has changed since it was written' if name in found else 'is missing'}."


def _missing_tensors(skeleton: Skeleton) -> Iterator[str]:
    supplied = {*skeleton.stored, *skeleton.converted.values()}
    supplied |= {name for pair in skeleton.tied.items() if supplied.intersection(pair) for name in pair}
    for name, _ in skeleton.model.named_parameters():
        if name not in supplied:
            yield f"There is no tensor for {name}."


def _shape(source: Source, name: str, scheme: Scheme, skeleton: Skeleton | None, own_name: str) -> tuple[int, ...]:
    """As the model expects it, or failing that as the checkpoint states it."""
    if skeleton and f"{own_name}.weight" in skeleton.stored:
        return tuple(skeleton.model.get_parameter(f"{own_name}.weight").shape)
    if (key := f"{name}.weight_shape") in source.headers:
        return tuple(source.read([key])[key].flatten().tolist())
    if (packed := source.headers.get(f"{name}.weight_packed")) is not None and packed.dim() == 2:
        return len(packed), packed.shape[1] * packed.element_size() * 8 // scheme.weights.element.bits
    return tuple(source.headers.get(f"{name}.weight", torch.empty(0)).shape)


def inspect(model: str | Path, trust_remote_code: bool = False) -> dict[str, Any]:
    source = open_source(model)
    config = source.config.get("quantization_config") or {}
    if config.get("quant_method") not in ("compressed-tensors", OWN_METHOD):
        found = f"in the {config.get('quant_method')!r} format" if config else "not quantized"
        raise PtqError(f"{source.name} is {found}. ptq inspects compressed-tensors checkpoints.")
    record = read_json(source.folder / RECORD) if (source.folder / RECORD).exists() else {}
    if record.get("version", VERSION) != VERSION:
        raise PtqError(f"A newer ptq wrote {source.name}. Upgrade ptq.")
    damage, unchecked, skeleton = list(_file_damage(source, record)), dict[str, None](), None
    if not record:
        unchecked["There are no checksums, so a changed code would go unseen."] = None
    try:
        skeleton = build_skeleton(source, None, trust_remote_code)
        damage += _missing_tensors(skeleton)
        check_config(config)
    except PtqError as error:
        unchecked[str(error)] = None
    own_names = {key: name.removesuffix(".weight") for name, key in skeleton.stored.items()} if skeleton else {}

    parts = [key.rpartition(".") for key in source.headers]
    quantized = {name for name, _, suffix in parts if suffix in SUFFIXES[1:] or _holds_codes(source, name, suffix)}
    schemes: dict[str, dict[str, Any]] = {}
    for name in progress(sorted(quantized), "Checking layers"):
        own_name = own_names.get(f"{name}.weight", name)
        keys = layer_keys(name, source.headers)
        try:
            scheme = read_scheme(config, [own_name, name])
        except PtqError as error:
            scheme, unchecked[str(error)] = None, None
        else:
            damage += [f"{name} is stored quantized, but the config has no scheme for it."] * (scheme is None)
        totals = schemes.setdefault(str(scheme or "another scheme"), {"layers": 0, "weights": 0, "bytes": 0})
        totals["layers"] += 1
        totals["bytes"] += sum(source.headers[key].nbytes for key in keys.values())
        if scheme and "weight_g_idx" in keys:
            unchecked["Layers with a g_idx were not unpacked."] = None
        elif scheme and len(shape := _shape(source, name, scheme, skeleton, own_name)) == 2:
            totals["weights"] += shape[0] * shape[1]
            try:
                stored = source.read(keys.values())
                read_layer(name, {suffix: stored[key] for suffix, key in keys.items()}, scheme, *shape)
            except PtqError as error:
                damage.append(str(error))
    for key in progress(
        [key for key, header in source.headers.items() if header.is_floating_point()], "Checking values"
    ):
        values = source.read([key])[key].flatten()
        if not all(part.float().isfinite().all() for part in values.split(2**24)):
            damage.append(f"{key} holds inf or NaN.")
    return {
        "model": source.name,
        "architecture": source.config.get("model_type"),
        "bytes": source.size,
        "schemes": schemes,
        "kv_cache": bool(config.get("kv_cache_scheme")),
        "validation": record.get("result", {}).get("validation"),
        "damage": damage,
        "unchecked": list(unchecked),
    }


def _holds_codes(source: Source, name: str, suffix: str) -> bool:
    return suffix == "weight" and source.headers[f"{name}.weight"].element_size() == 1

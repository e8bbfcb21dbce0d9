"""What will happen to each layer, and every refusal that can be known before any weight is read."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path

import torch
from torch import nn

from ptq.calibrate.file import Calibration, read_calibration
from ptq.calibrate.records import locate
from ptq.errors import PtqError
from ptq.formats.compressed import format_name, is_standard
from ptq.formats.scheme import Scheme
from ptq.model.attention import intercept_attention
from ptq.model.experts import Experts, is_fused_experts
from ptq.model.placement import choose_device, fastest_dtype, requested_dtype
from ptq.model.skeleton import Skeleton, build_skeleton, load_config, stored_dtype, window_length
from ptq.model.source import open_source
from ptq.presets import Method, choose_method, choose_scheme, examples
from ptq.recipe import Recipe

TOKENS_PER_COLUMN = 20
SEQ_LEN = 512
# vLLM runs each of these sets as one layer, so the members must be treated alike.
FUSED = (("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj"), ("w1", "w3"))


@dataclass(frozen=True)
class Plan:
    recipe: Recipe
    skeleton: Skeleton
    device: torch.device
    scheme: Scheme
    method: Method
    shapes: dict[str, tuple[int, int]]  # the layers to quantize, as (out, in)
    samples: int  # 0 if no text is needed to quantize
    seq_len: int
    calibration: Calibration | None
    trust_remote_code: bool
    notes: tuple[str, ...]

    def layers_of(self, block: int) -> list[str]:
        return layers_under(self.skeleton.prefix(block), self.shapes)


def layers_under(prefix: str, names: Iterable[str]) -> list[str]:
    return [name.removeprefix(prefix) for name in names if name.startswith(prefix)]


def open_original(model: str | Path, recipe: Recipe, trust_remote_code: bool) -> tuple[Skeleton, torch.device]:
    device, source = choose_device(recipe.device), open_source(model)
    config = load_config(source, trust_remote_code)
    if getattr(config, "quantization_config", None):
        raise PtqError(f"{source.name} is already quantized. Start from the original model.")
    dtype = requested_dtype(recipe.dtype) or fastest_dtype(stored_dtype(source, config), device)
    return build_skeleton(source, dtype, trust_remote_code), device


def _routers(skeleton: Skeleton) -> set[str]:
    """Linears beside a set of experts that give a score to each expert, or one to a shared expert."""
    found = set()
    for name, module in skeleton.model.named_modules():
        if isinstance(module, Experts) or is_fused_experts(module):
            count = len(module if isinstance(module, Experts) else next(module.parameters()))
            parent = name.rpartition(".")[0]
            for other, layer in skeleton.model.get_submodule(parent).named_modules(prefix=parent):
                is_near = other.count(".") <= name.count(".") or "router" in other
                if is_near and isinstance(layer, nn.Linear) and layer.out_features in (1, count):
                    found.add(other)
    return found


def block_linears(skeleton: Skeleton) -> dict[str, tuple[int, int]]:
    """The layers that can be quantized. The head, embeddings, routers and any vision tower are not among them."""
    kept = _routers(skeleton) | {name.removesuffix(".weight") for pair in skeleton.tied.items() for name in pair}
    return {
        name: (module.out_features, module.in_features)
        for name, module in skeleton.blocks.named_modules(prefix=skeleton.blocks_name)
        if isinstance(module, nn.Linear) and name not in kept and f"{name}.weight" in skeleton.stored
    }


def _is_named(pattern: str, name: str) -> bool:
    if pattern.startswith("re:"):
        return bool(re.match(pattern[3:], name))
    return fnmatchcase(f".{name}.", f"*.{pattern}.*")


def _without_ignored(skeleton: Skeleton, patterns: tuple[str, ...]) -> dict[str, tuple[int, int]]:
    shapes, ignored = block_linears(skeleton), set()
    modules = [(name, skeleton.stored_name(name)) for name, _ in skeleton.model.named_modules()] if patterns else []
    for pattern in patterns:
        if not (hits := {name for name, stored in modules if _is_named(pattern, name) or _is_named(pattern, stored)}):
            raise PtqError(f"--ignore {pattern} matches nothing. Layers are named like {examples(list(shapes))}.")
        ignored |= hits
    for name in sorted(ignored & shapes.keys()):
        parent, _, leaf = name.rpartition(".")
        for partner in (f"{parent}.{other}" for members in FUSED if leaf in members for other in members):
            if partner in shapes and partner not in ignored:
                raise PtqError(f"vLLM fuses {name} with {partner}, so they must be ignored together or not at all.")
    if not shapes.keys() - ignored:
        raise PtqError(f"No layer of {skeleton.source.name} is left to quantize.")
    return {name: shape for name, shape in shapes.items() if name not in ignored}


def _check_complete(skeleton: Skeleton) -> None:
    """A missing or misshapen tensor should not surface an hour into the run."""
    headers, tied = skeleton.source.headers, skeleton.tied
    supplied = {*tied, *tied.values()} | {name.rpartition(".")[0] for name in skeleton.converted.values()}
    for name, parameter in skeleton.model.named_parameters():
        header = headers.get(skeleton.stored.get(name, ""))
        if header is None and name not in supplied and not skeleton.converted:
            raise PtqError(f"{skeleton.source.name} has no tensor for {name}. The checkpoint is incomplete.")
        if header is not None and (header.T if name in skeleton.transposed else header).shape != parameter.shape:
            raise PtqError(
                f"{skeleton.stored[name]} is {list(header.shape)}, but the model's config asks for "
                f"{list(parameter.shape)}. The checkpoint does not match its config."
            )


def _expert_obstacle(skeleton: Skeleton, scheme: Scheme, shapes: dict[str, tuple[int, int]]) -> str | None:
    """Stock transformers has a loader of its own for experts, which knows fewer schemes."""
    owners = tuple(f"{name}." for name, module in skeleton.model.named_modules() if isinstance(module, Experts))
    if not (experts := [name for name in block_linears(skeleton) if name.startswith(owners)]):
        return None
    if any(name not in shapes for name in experts):
        return "fails on experts that are left out, or gives them random weights"
    grid = scheme.weights
    if not grid.symmetric or grid.granularity == "block" or format_name(scheme) == "int-quantized":
        return "fails on experts with zero points, block scales or INT8 activations"
    return "does not round the activations of experts" if scheme.activations else None


def _warnings(skeleton: Skeleton, scheme: Scheme, shapes: dict[str, tuple[int, int]]) -> list[str]:
    notes = []
    if not is_standard(scheme):
        notes.append("Only ptq can load the result: compressed-tensors has no E5M2.")
    elif any(f"{name}.weight" in skeleton.transposed for name in shapes):
        notes.append(
            "Only ptq can load the result: compressed-tensors skips Conv1D layers, so stock transformers "
            "would give them random weights without an error."
        )
    elif obstacle := _expert_obstacle(skeleton, scheme, shapes):
        notes.append(f"Only ptq can load the result as it was validated: stock transformers {obstacle}.")
    inside = dict(skeleton.blocks.named_parameters(prefix=skeleton.blocks_name))
    linears = block_linears(skeleton)
    large = max(rows * columns for rows, columns in shapes.values()) / 2
    if left := [n for n, p in inside.items() if p.numel() >= large and n.removesuffix(".weight") not in linears]:
        share = sum(inside[name].numel() for name in left) / sum(p.numel() for p in inside.values())
        notes.append(
            f"{share:.0%} of the blocks' weights are not in plain Linears and stay as they are: {examples(left)}."
        )
    return notes


def default_samples(shapes: dict[str, tuple[int, int]], seq_len: int) -> int:
    return -(-TOKENS_PER_COLUMN * max(columns for _, columns in shapes.values()) // seq_len)


def make_plan(model: str | Path, recipe: Recipe, trust_remote_code: bool) -> Plan:
    for source in (recipe.dataset, recipe.eval_dataset):
        if source and source != "self":
            locate(source)
    skeleton, device = open_original(model, recipe, trust_remote_code)
    _check_complete(skeleton)
    shapes = _without_ignored(skeleton, recipe.ignore)
    calibration = read_calibration(recipe.calibration, skeleton) if recipe.calibration else None
    notes: list[str] = []
    scheme = choose_scheme(recipe, shapes, notes)
    method = choose_method(recipe, scheme, (calibration.method, calibration.percentile) if calibration else None, notes)
    notes += _warnings(skeleton, scheme, shapes)
    if recipe.kv_cache:
        intercept_attention(skeleton.model)
    seq_len, samples = window_length(skeleton, recipe.seq_len, SEQ_LEN), 0
    if not calibration and (method.scaling or method.gptq or scheme.static or recipe.kv_cache):
        samples = recipe.samples or default_samples(shapes, seq_len)
    else:
        if recipe.samples:
            notes.append("This run quantizes without text, so --samples has no effect.")
        if recipe.dataset != "self":
            use = "only validates" if recipe.validate and not recipe.eval_dataset else "has no effect"
            notes.append(f"This run quantizes without text, so --dataset {use}.")
    return Plan(
        recipe, skeleton, device, scheme, method, shapes, samples, seq_len, calibration, trust_remote_code, tuple(notes)
    )

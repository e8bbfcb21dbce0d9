"""A model's Linear layers and norms, and the roles that their names, shapes and outputs show."""

import copy
import inspect
from collections.abc import Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import rms_norm

from ptq.formats.scheme import Shapes
from ptq.model.architecture import lists_of_blocks
from ptq.model.experts import Experts, is_fused_experts
from ptq.model.skeleton import Skeleton

PROBE_SIZE = 64
PROBE_SIZES = (1e-3, 1.0, 1e5)  # tiny inputs show where epsilon enters, and huge ones any clamp


def weight_of(module: nn.Module, layer: str) -> Tensor:
    return module.get_parameter(f"{layer}.weight")


def shape_of(module: nn.Module, layer: str) -> tuple[int, int]:
    rows, columns = weight_of(module, layer).shape
    return rows, columns


def names_under(prefix: str, names: Iterable[str]) -> list[str]:
    """Those that start with the prefix, without it."""
    return [name.removeprefix(prefix) for name in names if name.startswith(prefix)]


def is_plain_linear(module: nn.Module) -> bool:
    """A subclass with code of its own counts if it is seen to compute what a Linear does."""
    if not isinstance(module, nn.Linear):
        return False
    if type(module).forward is nn.Linear.forward:
        return True
    generator = torch.Generator().manual_seed(0)
    weight, x = (torch.randn(shape, generator=generator) for shape in ((PROBE_SIZE, PROBE_SIZE), (2, 3, PROBE_SIZE)))
    bias = None if module.bias is None else weight[0]
    probe = copy.copy(module)
    probe._parameters = {"weight": weight, "bias": bias}  # type: ignore[dict-item]
    probe.in_features = probe.out_features = PROBE_SIZE
    x *= 1000  # into any clamp
    try:
        return torch.allclose(probe(x), nn.functional.linear(x, weight, bias), atol=0.01)
    except (RuntimeError, TypeError, ValueError, AttributeError, LookupError):  # it takes or gives something else
        return False


def routers(skeleton: Skeleton) -> set[str]:
    """Linears beside a set of experts that give a score to each expert, or one to a shared expert."""
    found = set()
    for name, module in skeleton.model.named_modules():
        if isinstance(module, Experts):
            expert_count = len(module)
        elif is_fused_experts(module):
            expert_count = len(next(module.parameters()))
        else:
            continue
        parent = name.rpartition(".")[0]
        for other, layer in skeleton.model.get_submodule(parent).named_modules(prefix=parent):
            is_beside = other.count(".") <= name.count(".") or "router" in other
            if is_beside and isinstance(layer, nn.Linear) and layer.out_features in (1, expert_count):
                found.add(other)
    return found


def expert_owners(skeleton: Skeleton) -> dict[str, str]:
    """For each of the experts' Linears, the module that holds all of that block's experts."""
    owners: dict[str, str] = {}
    for owner, module in skeleton.model.named_modules():
        if isinstance(module, Experts):
            layers = [name for name, layer in module.named_modules(prefix=owner) if isinstance(layer, nn.Linear)]
            owners |= dict.fromkeys(layers, owner)
    return owners


def block_linears(skeleton: Skeleton) -> dict[str, tuple[int, int]]:
    """The layers that are quantized by default. The head, embeddings, routers and any vision tower are not."""
    tied = {name.removesuffix(".weight") for name in (*skeleton.tied, *skeleton.tied.values())}
    kept = routers(skeleton) | tied | skeleton.kept.keys()

    def is_stored_plainly(name: str) -> bool:
        """Under any other key, loaders would not find its quantized tensors."""
        return skeleton.keys.get(f"{name}.weight", "").endswith(".weight")

    return {
        name: (module.out_features, module.in_features)
        for name, module in skeleton.block_modules()
        if isinstance(module, nn.Linear) and name not in kept and is_stored_plainly(name)
    }


def tower_linears(skeleton: Skeleton) -> dict[str, tuple[int, int]]:
    """Those in the blocks of a decoder's vision or audio tower."""
    towers = [
        name for name in lists_of_blocks(skeleton.model) if skeleton.is_multimodal and name not in skeleton.stacks
    ]
    return {
        name: (module.out_features, module.in_features)
        for tower in towers
        for name, module in skeleton.model.get_submodule(tower).named_modules(prefix=tower)
        if type(module) is nn.Linear and f"{name}.weight" in skeleton.keys and not skeleton.is_in_block(name)
    }


def output_projections(shapes: Shapes, hidden_size: int) -> set[str]:
    """Layers such as o_proj and down_proj: in each module, the last whose output has the hidden size."""
    last_in_parent = {}
    for name, (out_features, _) in shapes.items():
        if out_features == hidden_size:
            last_in_parent[name.rpartition(".")[0]] = name
    return set(last_in_parent.values())


def _weight_dimensions(module: nn.Module) -> int | None:
    weight = getattr(module, "weight", None)
    return weight.dim() if isinstance(weight, nn.Parameter) else None


def is_norm(module: nn.Module) -> bool:
    return _weight_dimensions(module) == 1


def is_matrix(module: nn.Module) -> bool:
    return _weight_dimensions(module) == 2 and not isinstance(module, nn.Embedding)


def _fused_forward(norm: Any, epsilon: float, x: Tensor) -> Tensor:
    weight = norm.weight  # in tuning it is no parameter
    if x.dtype != weight.dtype or x.shape[-1:] != weight.shape:
        return type(norm).forward(norm, x)
    return rms_norm(x, weight.shape, weight, epsilon)


def _is_rms_norm(module: nn.Module, epsilon: float) -> bool:
    parameters = dict(module.named_parameters())
    if list(parameters) != ["weight"] or parameters["weight"].dim() != 1:
        return False
    if len(inspect.signature(module.forward).parameters) != 1:
        return False
    generator = torch.Generator().manual_seed(0)
    weight = nn.Parameter(torch.empty(len(parameters["weight"])).uniform_(0.5, 1.5, generator=generator))
    # Its own weight is not copied, as that would wait for a GPU's work.
    probe = copy.deepcopy(module, {id(parameters["weight"]): weight}).to("cpu", torch.float32)
    x = torch.randn(1, len(PROBE_SIZES), len(parameters["weight"]), generator=generator).add(0.5)
    x *= torch.tensor(PROBE_SIZES)[:, None]
    try:
        return torch.allclose(probe.forward(x), _fused_forward(probe, epsilon, x), rtol=1e-4, atol=0)
    except RuntimeError:  # it wants another shape
        return False


def rms_norm_epsilon(module: nn.Module) -> float | None:
    """None unless the module is seen to compute a plain RMS norm."""
    epsilon = getattr(module, "variance_epsilon", None) or getattr(module, "eps", None)
    return epsilon if isinstance(epsilon, float) and _is_rms_norm(module, epsilon) else None


def fuse_norms(block: nn.Module) -> nn.Module:
    """transformers writes an RMS norm as six passes over its input. PyTorch has it as one."""
    for module in block.modules():
        if epsilon := rms_norm_epsilon(module):
            vars(module)["forward"] = partial(_fused_forward, module, epsilon)
    return block

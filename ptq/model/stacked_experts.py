"""Find each expert's matrices within a checkpoint's 3-D tensors, and give them keys of their own."""

from collections.abc import Collection
from typing import NamedTuple

from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import Interleave, Transpose, WeightConverter

from ptq.model.experts import FusedForm, fused_form
from ptq.model.keys import is_converted
from ptq.model.skeleton import Skeleton, build_skeleton
from ptq.model.unusual_experts import expert_count, stacks_in
from ptq.sources.regrouped import SplitExpertsSource, TensorRef

MIXTRAL_PROJECTIONS = ("w1", "w3", "w2")


class _Stack(NamedTuple):
    """A parameter's one key, and what transformers does to that as it loads."""

    key: str
    is_flipped: bool = False
    is_deinterleaved: bool = False


def _stack_of(skeleton: Skeleton, parameter: str) -> _Stack | None:
    """None if it is converted in any other way."""
    if parameter in skeleton.keys:
        return _Stack(skeleton.keys[parameter])
    keys = [key for key, name in skeleton.converted.items() if name == parameter]
    operations = [
        operation
        for entry in get_model_conversion_mapping(skeleton.model)
        if isinstance(entry, WeightConverter) and parameter.endswith(tuple(entry.target_patterns))
        for operation in entry.operations
    ]
    # Dequantizing leaves a tensor without scales alone.
    others = [operation for operation in operations if "Dequantize" not in type(operation).__name__]
    if len(keys) != 1 or not operations or len(others) > 1:
        return None
    (key,) = keys
    has_other_shape = skeleton.source.headers[key].shape != skeleton.model.get_parameter(parameter).shape
    if not others:
        return None if has_other_shape else _Stack(key)
    (operation,) = others
    if isinstance(operation, Transpose) and {operation.dim0, operation.dim1} == {1, 2}:
        return _Stack(key, is_flipped=has_other_shape or not operation.check_dims)
    if isinstance(operation, Interleave) and operation.dim == 1 and not (operation.inverse or has_other_shape):
        return _Stack(key, is_deinterleaved=True)
    return None


def _stored_owner(owner: str, down_key: str) -> str:
    """In the checkpoint's own style, if that has such a module.

    Granite's `block_sparse_moe.output_linear.weight` gives `block_sparse_moe.experts`, as vLLM wants.
    """
    *_, parent, leaf = owner.split(".")
    before, found, _ = down_key.rpartition(f".{parent}.")
    stored = f"{before}{found}{leaf}" if found else down_key.rpartition(".")[0]
    return stored if stored.endswith(f".{leaf}") else owner


def _projections(skeleton: Skeleton, stored_owner: str, form: FusedForm) -> tuple[str, ...]:
    """The names that transformers would fuse again, if it knows any."""
    is_like_mixtral = is_converted(skeleton.model, f"{stored_owner}.0.{MIXTRAL_PROJECTIONS[0]}.weight")
    return MIXTRAL_PROJECTIONS if is_like_mixtral and len(form.projections) == 3 else form.projections


def _refs(skeleton: Skeleton, owner: str, form: FusedForm) -> dict[str, TensorRef]:
    """Empty if the checkpoint holds these experts in a form that ptq cannot take apart."""
    fused = skeleton.model.get_submodule(owner)
    found = {name: _stack_of(skeleton, f"{owner}.{name}") for name, _ in fused.named_parameters(recurse=False)}
    stacks = {name: stack for name, stack in found.items() if stack}
    if len(stacks) < len(found):
        return {}
    stored_owner = _stored_owner(owner, stacks["down_proj"].key)
    *ups, down = _projections(skeleton, stored_owner, form)
    places = {name: (form.up_name, part, len(ups)) for part, name in enumerate(ups)} | {down: ("down_proj", 0, 1)}
    refs = {}
    for expert in range(len(fused.get_parameter("down_proj"))):
        for projection, (name, part, parts) in places.items():
            layer = f"{stored_owner}.{expert}.{projection}"
            key, is_flipped, is_deinterleaved = stacks[name]
            is_transposed = form.is_transposed != is_flipped
            refs[f"{layer}.weight"] = TensorRef(key, expert, is_transposed, part, parts, is_deinterleaved)
            if form.has_bias:
                refs[f"{layer}.bias"] = TensorRef(stacks[f"{name}_bias"].key, expert, False, part, parts)
    return refs


def _unusual_refs(skeleton: Skeleton, owner: str) -> dict[str, TensorRef]:
    layer = skeleton.model.get_submodule(owner)
    count = expert_count(layer)
    refs = {}
    for stack in stacks_in(layer):
        key = skeleton.keys[f"{owner}.{stack.parameter}"]
        for expert in range(count):
            own_key = f"{key.removesuffix(stack.parameter)}{stack.layer.format(expert)}.weight"
            refs[own_key] = TensorRef(key, expert, stack.is_transposed, part=0, parts=1, experts=count)
    return refs


def stacked_experts(skeleton: Skeleton) -> list[str]:
    return [name for name, module in skeleton.block_modules() if fused_form(module) or stacks_in(module)]


def with_experts_split(skeleton: Skeleton, left_stacked: Collection[str] = ()) -> Skeleton:
    """The same skeleton if it has no stacked experts but those named."""
    refs: dict[str, TensorRef] = {}
    for owner in stacked_experts(skeleton):
        if owner not in left_stacked:
            form = fused_form(skeleton.model.get_submodule(owner))
            refs |= _refs(skeleton, owner, form) if form else _unusual_refs(skeleton, owner)
    if not refs:
        return skeleton
    return build_skeleton(SplitExpertsSource(skeleton.source, refs), skeleton.dtype)

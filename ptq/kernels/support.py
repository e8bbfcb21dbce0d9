"""Which schemes the GEMM kernels run."""

from ptq.formats.scheme import Scheme
from ptq.kernels.cast import CAST_GROUP_SIZES

ACTIVATIONS_FOR_WEIGHTS = {
    **{name: ["int8"] for name in ("int8", "int2", "ternary")},
    **{name: ["fp8"] for name in ("fp8", "fp8_e5m2")},
    "int4": ["int8", "fp8"],
}


def _eight_bit_obstacle(scheme: Scheme) -> str | None:
    """Why a scheme with quantized activations cannot run on 8-bit tensor cores, or None."""
    weights = scheme.weights
    inputs = scheme.activations
    assert inputs is not None
    if inputs.element.name not in ACTIVATIONS_FOR_WEIGHTS.get(weights.element.name, []):
        return "they need both sides in INT8 or both in FP8, or else narrower integer weights"
    if not weights.symmetric or (weights.group_size and not inputs.symmetric):
        return "they take zero points only on activations, and only beside weights per channel or tensor"
    if weights.group_size and weights.group_size % 32:
        return "they need a group size that is a multiple of 32"
    if inputs.group_size and (inputs.group_size != weights.group_size or inputs.group_size not in CAST_GROUP_SIZES):
        return f"they need activation groups that match the weights' and are one of {CAST_GROUP_SIZES}"
    if (inputs.granularity == "tensor") != scheme.static:
        return "they take a static scale per tensor, or a dynamic one per token or group"
    return None


def is_emulated(scheme: Scheme) -> bool:
    """Whether the activations are rounded but then multiplied in 16 bits, for want of a kernel."""
    if scheme.activations is None or scheme.is_w8a8:
        return False
    if scheme.is_w1a1:
        return scheme.weights.group_size is not None
    return _eight_bit_obstacle(scheme) is not None


def kernel_obstacle(scheme: Scheme) -> str | None:
    """Why no kernel runs the scheme, or None."""
    if scheme.is_w8a8:
        return _eight_bit_obstacle(scheme)
    if scheme.weights.group_size and scheme.weights.group_size % 8:
        return "they need a group size that is a multiple of 8"
    return None

"""Products with 8-bit weights and 8-bit activations: the cast, the tilings and the torch ops."""

import torch
from torch import Tensor

from ptq.formats.compressed import Layer
from ptq.formats.grid import per_row
from ptq.formats.scheme import Scheme
from ptq.kernels.launch import aligned, card, is_hopper, launch, tensor_map

CAST_GROUPS = (32, 64, 128, 256)
HOPPER_GROUP = 128
FEWEST_HOPPER_TOKENS = 65


def obstacle(scheme: Scheme) -> str | None:
    weights, inputs = scheme.weights, scheme.activations
    assert inputs is not None
    if weights.element.bits != 8 or inputs.element.name != ("fp8" if weights.element.is_float else "int8"):
        return "they need both sides in INT8, or both in FP8"
    if not weights.symmetric or (weights.group_size and not inputs.symmetric):
        return "they take zero points only on activations, and only beside weights per channel or tensor"
    if (weights.group_size or 32) % 32:
        return "they need a group size that is a multiple of 32"
    if inputs.group_size and (inputs.group_size != weights.group_size or inputs.group_size not in CAST_GROUPS):
        return f"they need activation groups that match the weights' and are one of {CAST_GROUPS}"
    if (inputs.granularity == "tensor") != scheme.static:
        return "they take a stored scale per tensor, or a measured one per token or group"
    return None


def repack(layer: Layer) -> dict[str, Tensor]:
    weight, inputs = layer.weight, layer.scheme.activations
    tensors = {
        "codes": aligned(weight.codes.view(torch.int8), 16),
        "scales": per_row(weight.scales.float(), weight.grid, len(weight.codes)).T.contiguous(),
    }
    if inputs and not inputs.symmetric:
        tensors["sums"] = weight.codes.sum(1, dtype=torch.int32)
    if layer.input_scale is not None:
        tensors["stored"] = torch.cat([x.float() for x in (layer.input_scale, layer.input_zero) if x is not None])
    return tensors


def lacks_fp8(device: torch.device) -> bool:
    return (card(device).major, card(device).minor) < (8, 9)


def _cast_outputs(x: Tensor, group_size: int, symmetric: bool) -> tuple[Tensor, Tensor, Tensor]:
    tokens, columns = x.shape
    return (
        x.new_empty(tokens, columns + -columns % 16, dtype=torch.int8),
        x.new_empty(-(-columns // group_size) if group_size else 1, tokens, dtype=torch.float32),
        x.new_empty(0 if symmetric else tokens, dtype=torch.float32),
    )


@torch.library.custom_op("ptq::cast", mutates_args=(), device_types="cuda")
def cast(
    x: Tensor, stored: Tensor | None, is_float: bool, group_size: int, symmetric: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """x [tokens, in] as bytes, with scales [groups, tokens] and zero points [tokens]. A group of 0 is a token."""
    if x.dtype not in (torch.float16, torch.bfloat16):
        raise ValueError(f"The kernels take float16 or bfloat16, not {x.dtype}")
    outputs = _cast_outputs(x, group_size, symmetric)
    if len(x):
        x = aligned(x, 16)
        chunks = x.shape[1] // 8
        threads = next((count for count in (128, 256, 512) if 4 * count >= chunks), 1024)
        constants = {
            "BF16": x.dtype == torch.bfloat16,
            "FLOAT": is_float,
            "GROUP": group_size,
            "STATIC": stored is not None,
            "ZEROS": not symmetric,
            "THREADS": threads,
            "CHUNKS": -(-chunks // threads),
            "EMULATE_FP8": lacks_fp8(x.device),
        }
        launch("cast", constants, x.device, (len(x), 1), threads, (x, stored, *outputs, *x.shape), early_start=True)
    return outputs


@cast.register_fake
def _(x: Tensor, stored: Tensor | None, is_float: bool, group_size: int, symmetric: bool) -> tuple[Tensor, ...]:
    return _cast_outputs(x, group_size, symmetric)


def choose_tiling(tokens: int) -> dict[str, int]:
    """Few tokens leave few blocks, so their warps share K out; many tokens want square tiles."""
    if tokens <= 16:
        values = (32, 8 if tokens <= 8 else 16, 1, 1, 8, 64, 3)
    elif tokens <= 128:
        values = (32, 32, 1, 1, 4, 64, 4)
    else:
        values = (128, 128, 2, 4, 1, 64, 4)
    return dict(zip(("ROWS", "TOKENS", "ROW_WARPS", "TOKEN_WARPS", "K_WARPS", "SLICE", "STAGES"), values, strict=True))


def _launch_anywhere(x: Tensor, codes: Tensor, constants: dict[str, int], rest: tuple[object, ...]) -> None:
    tiling = choose_tiling(len(x))
    rows, tokens, k_warps = tiling["ROWS"], tiling["TOKENS"], tiling["K_WARPS"]
    ring_bytes = tiling["STAGES"] * (rows + tokens) * (tiling["SLICE"] * k_warps + 16)
    shared_bytes = max(ring_bytes, 4 * k_warps * tokens * (rows + 4))
    blocks = (-(-len(x) // tokens), -(-len(codes) // rows))
    threads = 32 * tiling["ROW_WARPS"] * tiling["TOKEN_WARPS"] * k_warps
    constants = constants | tiling | {"EMULATE_FP8": lacks_fp8(x.device)}
    launch("eight_bit", constants, x.device, blocks, threads, (x, codes, *rest), shared_bytes, early_start=True)


def _launch_on_hopper(x: Tensor, codes: Tensor, constants: dict[str, int], rest: tuple[object, ...]) -> None:
    multiprocessors, token_tiles = card(x.device).multi_processor_count, -(-len(x) // 128)
    panels = 2 if token_tiles * -(-len(codes) // 256) > multiprocessors // 2 else 1
    blocks = min(multiprocessors, token_tiles * -(-len(codes) // (128 * panels)))
    constants = constants | {"PANELS": panels, "STAGES": 12 // (1 + panels)}
    arguments = (tensor_map(x, 128), tensor_map(codes, 128 * panels), *rest)
    shared_bytes = card(x.device).shared_memory_per_block_optin
    launch("eight_bit_hopper", constants, x.device, (blocks, 1), 384, arguments, shared_bytes, early_start=True)


@torch.library.custom_op("ptq::eight_bit_product", mutates_args=(), device_types="cuda")
def product(
    x: Tensor,
    x_scales: Tensor,
    x_zeros: Tensor,
    codes: Tensor,
    scales: Tensor,
    sums: Tensor | None,
    bias: Tensor | None,
    exponent_bits: int,
    group_size: int,
    in_blocks: bool,
    dtype: torch.dtype,
) -> Tensor:
    """What `cast` gave, times what `repack` gave. With `in_blocks`, `group_size` rows share their scales."""
    if x.shape[1] != codes.shape[1] or x.device != codes.device or (bias is not None and bias.dtype != dtype):
        raise ValueError(f"A {codes.shape} layer on {codes.device} cannot take {dtype} {x.shape} on {x.device}")
    out = x.new_empty(len(x), len(codes), dtype=dtype)
    constants = {
        "BF16": dtype == torch.bfloat16,
        "EXPONENT_BITS": exponent_bits,
        "GROUP": group_size,
        "X_GROUPS": len(x_scales) > 1,
        "ZEROS": sums is not None,
    }
    rest = (x_scales, x_zeros, scales, sums, bias, out, len(x), *codes.shape)
    suits_hopper = len(codes) % 8 == 0 and (not group_size or (in_blocks and group_size == HOPPER_GROUP))
    if is_hopper(x.device) and suits_hopper and len(x) >= FEWEST_HOPPER_TOKENS:
        _launch_on_hopper(x, codes, constants, rest)
    elif len(x):
        _launch_anywhere(x, codes, constants, rest)
    return out


@product.register_fake
def _(x: Tensor, x_scales: Tensor, x_zeros: Tensor, codes: Tensor, *rest: object) -> Tensor:
    return x.new_empty(x.shape[0], codes.shape[0], dtype=rest[-1])  # type: ignore[call-overload]


def linear(x: Tensor, tensors: dict[str, Tensor], scheme: Scheme, bias: Tensor | None) -> Tensor:
    weights, inputs = scheme.weights, scheme.activations
    assert inputs is not None
    rounded = cast(x, tensors.get("stored"), inputs.element.is_float, inputs.group_size or 0, inputs.symmetric)
    layout = (weights.element.exponent_bits, weights.group_size or 0, weights.granularity == "block", x.dtype)
    return product(*rounded, tensors["codes"], tensors["scales"], tensors.get("sums"), bias, *layout)

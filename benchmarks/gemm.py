"""Time ptq's GEMMs beside bf16 cuBLAS, Humming, Marlin, Machete, exllamav3 and PyTorch's own 8-bit GEMMs.

usage: python benchmarks/gemm.py [--tokens 1 16 128 4096] [--model llama-3-8b] [--kernels w4a16 humming-w4a16 ...]

Prints microseconds, summed over a block's four GEMMs. Each is the median over replays of a CUDA
graph that runs through enough copies of the weights to exceed the L2 cache. Casts are included, except
in torch-fp8 and torch-int8. The peers are not dependencies of ptq: pip install humming-kernels vllm exllamav3
"""

import argparse
import copy
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Any

import torch
from exl3_peer import Exl3Linear
from torch import Tensor

from ptq.formats.exl3_layer import encode_exl3
from ptq.formats.grid import QuantizedLayer, minmax_qparams, quantize_matrix
from ptq.formats.scales import ScaleCodec, scale_codec
from ptq.formats.scheme import ELEMENTS, Grid, Scheme, trellis_grid
from ptq.formats.trellis import TILE, TrellisTensor
from ptq.kernels.cast import cast
from ptq.kernels.linear import KernelLinear
from ptq.kernels.trellis_linear import KernelTrellis

# (out, in) of fused q/k/v, o, fused gate/up and down
MODELS = {
    "llama-3-8b": [(6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336)],
    "llama-3-70b": [(10240, 8192), (8192, 8192), (57344, 8192), (8192, 28672)],
    "qwen2.5-7b": [(4608, 3584), (3584, 3584), (37888, 3584), (3584, 18944)],
}
INT4, INT8, FP8 = ELEMENTS["int4"], ELEMENTS["int8"], ELEMENTS["fp8"]
SCHEMES = {
    **{f"w{bits}a16": Scheme(Grid(ELEMENTS[f"int{bits}"], "group", 128)) for bits in (2, 3, 4, 8)},
    "fp8": Scheme(Grid(FP8, "block", 128), Grid(FP8, "group", 128)),
    "int8": Scheme(Grid(INT8, "channel"), Grid(INT8, "channel")),
    "nvfp4": Scheme(Grid(ELEMENTS["nvfp4"], "group", 16)),
    "mxfp4": Scheme(Grid(ELEMENTS["mxfp4"], "group", 32)),
    "w4a8-int8": Scheme(Grid(INT4, "group", 128), Grid(INT8, "channel")),
    "w4a8-fp8": Scheme(Grid(INT4, "group", 128), Grid(FP8, "channel")),
    "ternary-int8": Scheme(Grid(ELEMENTS["ternary"], "channel"), Grid(INT8, "channel")),
    "binary-binary": Scheme(Grid(ELEMENTS["binary"], "channel"), Grid(ELEMENTS["binary"], "channel")),
}
PEERS = ["humming-w4a16", "marlin", "machete", "humming-fp8", "humming-int8", "torch-fp8", "torch-int8"]
TRELLISES = [f"{tool}-{bits}" for tool in ("trellis", "exllamav3") for bits in (2, 3, 4)]
KERNELS = ["bf16", *SCHEMES, *PEERS, *TRELLISES]
REST = 0.05  # seconds before each timing, so that none inherits the last one's heat


@cache
def side_stream() -> torch.cuda.Stream:
    return torch.cuda.Stream()


def microseconds(calls: Sequence[Callable[[], Any]]) -> float:
    for call in calls:
        call()
    graph, times = torch.cuda.CUDAGraph(), []
    torch.cuda.synchronize()
    with torch.cuda.stream(side_stream()):
        graph.capture_begin()
        for call in calls:
            call()
        graph.capture_end()
    time.sleep(REST)
    for _ in range(15):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        times.append(1000 * start.elapsed_time(end) / len(calls))
    return float(statistics.median(times))


def humming_layer(scheme: Scheme, weight: Tensor) -> torch.nn.Module:
    from humming.layer import HummingLayer

    def describe(grid: Grid) -> dict[str, Any]:
        return {"dtype": grid.element.name.replace("fp8", "float8e4m3"), "group_size": grid.group_size or 0}

    weights = describe(scheme.weights) | ({"group_size_n": 128} if scheme.weights.granularity == "block" else {})
    inputs = scheme.activations and describe(scheme.activations)
    layer: Any = HummingLayer(
        *weight.shape, weight_config=weights, input_config=inputs, torch_dtype=weight.dtype
    ).cuda()
    layer.load_from_unquantized(weight)
    layer.transform()
    return layer


def trellis_layer(tool: str, bits: int, rows: int, columns: int) -> torch.nn.Module:
    """Any bits are a valid ring."""
    shape = (columns // TILE, rows // TILE, TILE * bits)
    weight = TrellisTensor(
        trellis_grid(bits),
        torch.randint(-(2**15), 2**15, shape, dtype=torch.int16, device="cuda"),
        torch.randn(rows, device="cuda").half(),
        input_scales=torch.randn(columns, device="cuda").half() * 0.02,
        unpadded_shape=(rows, columns),
    )
    if tool == "exllamav3":
        return Exl3Linear(encode_exl3(weight))
    return KernelTrellis([[QuantizedLayer(Scheme(weight.grid), weight)]], None, torch.float16)


def build(name: str, weight: Tensor) -> torch.nn.Module:
    if name in TRELLISES:
        tool, bits = name.split("-")
        return trellis_layer(tool, int(bits), *weight.shape)
    if name.startswith("humming-"):
        return humming_layer(SCHEMES[name.removeprefix("humming-")], weight)
    if name in ("marlin", "machete"):
        from vllm_gemm import Machete, Marlin

        return Marlin(weight) if name == "marlin" else Machete(weight)
    if name == "bf16":
        dense = torch.nn.Linear(weight.shape[1], len(weight), bias=False, device="meta")
        dense.weight = torch.nn.Parameter(weight)
        return dense
    scheme = SCHEMES[name]
    grid = scheme.weights
    # Only the time matters here, so the scales need not be those of the format's own codec.
    qparams = minmax_qparams(weight.float(), grid, ScaleCodec(weight.dtype))
    global_scale = scale_codec(grid.element).fit_global_scale([weight])
    quantized = replace(quantize_matrix(weight.float(), grid, *qparams), global_scale=global_scale)
    return KernelLinear([[QuantizedLayer(scheme, quantized)]], None, weight.dtype)


def bare_gemms(name: str, x: Tensor, rows: int, copies: int) -> list[Callable[[], Tensor]]:
    (tokens, columns), dtype = x.shape, torch.int8 if name == "torch-int8" else torch.float8_e4m3fn
    inputs, *weights = (torch.randn(n, columns, device="cuda").mul(30).to(dtype) for n in (tokens, *[rows] * copies))
    if name == "torch-int8":
        return [partial(torch._int_mm, inputs, weight.T) for weight in weights]
    scales = (
        torch.rand(columns // 128, tokens, device="cuda").T,
        torch.rand(rows // 128, columns // 128, device="cuda").T,
    )
    return [partial(torch._scaled_mm, inputs, weight.T, *scales, out_dtype=x.dtype) for weight in weights]


def time_gemms(name: str, shapes: list[tuple[int, int]], token_counts: list[int]) -> list[float]:
    totals = [0.0] * len(token_counts)
    is_bare = name.startswith("torch")
    dtype = torch.float16 if name in TRELLISES else torch.bfloat16  # exllamav3 takes no other
    for rows, columns in shapes:
        weight = torch.randn(rows, columns, device="cuda", dtype=torch.bfloat16) * 0.02
        layer = build("int8" if is_bare else name, weight)
        size = sum(tensor.nbytes for tensor in layer.state_dict().values())
        count = max(4, -(-4 * torch.cuda.get_device_properties().L2_cache_size // size))
        copies = [copy.deepcopy(layer) for _ in range(count)]
        for index, tokens in enumerate(token_counts):
            x = torch.randn(tokens, columns, device="cuda", dtype=dtype)
            if not is_bare:
                totals[index] += microseconds([partial(each, x) for each in copies])
            else:  # PyTorch refuses few tokens
                totals[index] += microseconds(bare_gemms(name, x, rows, count)) if tokens > 16 else torch.nan
        torch.cuda.empty_cache()
    return totals


def cast_bandwidths() -> None:
    inputs = [torch.randn(16384, 4096, device="cuda", dtype=torch.bfloat16) for _ in range(4)]
    stored = torch.tensor([0.01], device="cuda")
    for label, settings in {
        "INT8 per token": (None, None, False, 0),
        "FP8 per tensor": (stored, None, True, 0),
        "FP8 per token": (None, None, True, 0),
        "FP8 per 128": (None, None, True, 128),
    }.items():
        taken = microseconds([partial(cast, x, *settings, True) for x in inputs])
        print(f"Cast of 16384 x 4096, {label}: {3 * inputs[0].numel() / taken / 1e6:.2f} TB/s")


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--tokens", type=int, nargs="+", default=[1, 16, 128, 4096])
    parser.add_argument("--model", choices=MODELS, default="llama-3-8b")
    parser.add_argument("--kernels", choices=KERNELS, nargs="+", default=KERNELS)
    parser.add_argument("--casts", action="store_true", help="also time the casts alone")
    arguments = parser.parse_args()
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, {arguments.model}")
    print(f"| Tokens | {' | '.join(map(str, arguments.tokens))} |")
    for name in arguments.kernels:
        times = time_gemms(name, MODELS[arguments.model], arguments.tokens)
        print(f"| {name} | {' | '.join(f'{each:.1f}' for each in times)} |", flush=True)
    if arguments.casts:
        cast_bandwidths()


if __name__ == "__main__":
    main()

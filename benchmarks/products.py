"""Time ptq's products beside bf16 cuBLAS.

usage: python benchmarks/products.py [--tokens 1 16 128 4096] [--model llama-3-8b] [--schemes w4a16 fp8 int8]

Prints microseconds, summed over a block's four products. Each is the median over replays of a CUDA
graph that runs through enough copies of the weights to exceed the L2 cache. Casts are included.
"""

import argparse
import copy
import statistics
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ptq.display import table
from ptq.formats.compressed import Layer
from ptq.formats.grid import cover, round_to_grid, tiles
from ptq.formats.scheme import ELEMENTS, Grid, Scheme
from ptq.kernels.eight_bit import cast
from ptq.kernels.linear import QuantizedLinear

# (out, in) of fused q/k/v, o, fused gate/up and down
MODELS = {
    "llama-3-8b": [(6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336)],
    "llama-3-70b": [(10240, 8192), (8192, 8192), (57344, 8192), (8192, 28672)],
    "qwen2.5-7b": [(4608, 3584), (3584, 3584), (37888, 3584), (3584, 18944)],
}
INT8, FP8 = ELEMENTS["int8"], ELEMENTS["fp8"]
SCHEMES = {
    **{f"w{bits}a16": Scheme(Grid(ELEMENTS[f"int{bits}"], "group", 128)) for bits in (2, 3, 4, 8)},
    "fp8": Scheme(Grid(FP8, "block", 128), Grid(FP8, "group", 128)),
    "int8": Scheme(Grid(INT8, "channel"), Grid(INT8, "channel")),
}


def microseconds(calls: Sequence[Callable[[], Any]]) -> float:
    for call in calls:
        call()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        for call in calls:
            call()
    times = []
    for _ in range(15):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        times.append(1000 * start.elapsed_time(end) / len(calls))
    return float(statistics.median(times))


def build(name: str, weight: Tensor) -> torch.nn.Module:
    if name == "bf16":
        dense = torch.nn.Linear(weight.shape[1], len(weight), bias=False, device="meta")
        dense.weight = torch.nn.Parameter(weight)
        return dense
    scheme = SCHEMES[name]
    ranges = cover(*tiles(weight.float(), scheme.weights).aminmax(dim=-1), scheme.weights, weight.dtype)
    layer = Layer(scheme, round_to_grid(weight.float(), scheme.weights, *ranges))
    return QuantizedLinear(layer, None, weight.dtype, "cuda")


def time_products(name: str, shapes: list[tuple[int, int]], token_counts: list[int]) -> list[float]:
    totals = [0.0] * len(token_counts)
    for rows, columns in shapes:
        layer = build(name, torch.randn(rows, columns, device="cuda", dtype=torch.bfloat16) * 0.02)
        size = sum(tensor.nbytes for tensor in layer.state_dict().values())
        count = max(4, -(-4 * torch.cuda.get_device_properties().L2_cache_size // size))
        copies = [copy.deepcopy(layer) for _ in range(count)]
        for index, tokens in enumerate(token_counts):
            x = torch.randn(tokens, columns, device="cuda", dtype=torch.bfloat16)
            totals[index] += microseconds([partial(each, x) for each in copies])
    return totals


def cast_bandwidths() -> None:
    inputs = [torch.randn(16384, 4096, device="cuda", dtype=torch.bfloat16) for _ in range(4)]
    stored = torch.tensor([0.01], device="cuda")
    for label, settings in {
        "INT8 per token": (None, False, 0),
        "FP8 per tensor": (stored, True, 0),
        "FP8 per token": (None, True, 0),
        "FP8 per 128": (None, True, 128),
    }.items():
        time = microseconds([partial(cast, x, *settings, True) for x in inputs])
        print(f"Cast of 16384 x 4096, {label}: {3 * inputs[0].numel() / time / 1e6:.2f} TB/s")


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--tokens", type=int, nargs="+", default=[1, 16, 128, 4096])
    parser.add_argument("--model", choices=MODELS, default="llama-3-8b")
    parser.add_argument("--schemes", choices=SCHEMES, nargs="+", default=["w4a16", "w8a16", "fp8", "int8"])
    arguments = parser.parse_args()
    shapes, tokens = MODELS[arguments.model], arguments.tokens
    times = {name: time_products(name, shapes, tokens) for name in ("bf16", *arguments.schemes)}
    operations = 2 * tokens[-1] * sum(rows * columns for rows, columns in shapes)
    lines = [["µs (speed-up)", *(f"M = {count}" for count in tokens), f"TFLOPS at {tokens[-1]}"]]
    for name, row in times.items():
        cells = (f"{time:.1f} ({dense / time:.2f}x)" for time, dense in zip(row, times["bf16"], strict=True))
        lines.append([name, *cells, f"{operations / row[-1] / 1e6:.0f}"])
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, {arguments.model}\n{table(lines)}")
    cast_bandwidths()


if __name__ == "__main__":
    main()

"""Each rank's share of a layer, loaded in turn, against the dense product."""

import random
from itertools import pairwise

import pytest
import torch

from ptq.formats.compressed_layer import encode_layer
from ptq.formats.exl3_layer import encode_exl3
from ptq.formats.scheme import ELEMENTS, Grid, Scheme
from ptq.runtime.fusion import on_kernels
from ptq.vllm_plugin.shares import Share, Storage
from tests.kernels.layers import random_layer, random_trellis
from tests.tiny import gap

ROWS, COLUMNS = 400, 768
PLACES = [("cpu", torch.float32, 1e-5), pytest.param("cuda", torch.bfloat16, 0.02, marks=pytest.mark.gpu)]


def stored_layer(generator, dtype):
    if generator.random() < 0.4:
        layer = random_trellis(generator.choice([1.5, 2, 3, 4]), ROWS, COLUMNS, generator.choice(["mul1", "3inst"]))
        return layer, Storage(), encode_exl3(layer.weight)
    element = ELEMENTS[f"int{generator.choice([2, 3, 4, 5, 6, 8])}"]
    size = generator.choice([None, 16, 96, 128])
    scheme = Scheme(Grid(element, "group" if size else "channel", size, symmetric=generator.random() < 0.5))
    layer = random_layer(scheme, ROWS, COLUMNS, dtype, "cpu")
    return layer, Storage(scheme), encode_layer(layer, dtype)


def parts_of(size, ranks):
    return [range(*ends) for ends in pairwise(size * rank // ranks for rank in range(ranks + 1))]


@pytest.mark.parametrize(("device", "dtype", "tolerance"), PLACES)
@pytest.mark.parametrize("seed", range(12))
def test_the_ranks_outputs_combine_to_the_dense_product(seed, device, dtype, tolerance):
    generator = random.Random(seed)
    layer, storage, tensors = stored_layer(generator, dtype)
    x = torch.randn(5, COLUMNS).to(dtype)
    found = torch.zeros(len(x), ROWS)
    for rows in parts_of(ROWS, generator.choice([1, 2, 5])):
        for columns in parts_of(COLUMNS, generator.choice([1, 4, 16])):
            share = Share("layer", storage, rows, columns)
            for suffix, tensor in tensors.items():
                share.take(suffix, tensor, torch.device(device))
            module = share.to_module(dtype)
            module = module if device == "cpu" else on_kernels([[module]])
            inputs = torch.nn.functional.pad(x[:, columns], (len(share.columns) - len(columns), 0))
            found[:, rows] += module(inputs.to(device))[:, -len(rows) :].cpu()
    assert gap(found, x.float() @ layer.weight.dequantize().T) < tolerance


def test_layers_of_several_kinds_compile_whole_for_any_number_of_tokens():
    """vLLM traces a model once, with no break in its graph."""
    generator = random.Random(0)
    modules = []
    for _ in range(5):
        _, storage, tensors = stored_layer(generator, torch.bfloat16)
        modules.append(Share("layer", storage, range(ROWS), range(COLUMNS), tensors).to_module(torch.bfloat16))
    x = torch.zeros(5, COLUMNS, dtype=torch.bfloat16)
    tokens = {0: torch.export.Dim("tokens")}
    program = torch.export.export(on_kernels([modules]), (x,), dynamic_shapes={"x": tokens}, strict=True)
    assert {"ptq.gemm.default", "ptq.trellis_gemm.default"} <= {str(node.target) for node in program.graph.nodes}

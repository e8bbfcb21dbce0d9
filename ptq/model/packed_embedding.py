"""Embeddings whose table stays quantized. Only the rows that are looked up are dequantized."""

import copy

import torch
from torch import Tensor, nn
from torch.func import functional_call

from ptq.formats.compressed_layer import decode_layer, encode_layer
from ptq.formats.grid import QuantizedLayer
from ptq.kernels.linear import QuantizedLinear
from ptq.util.messages import PtqError

PROBE_SHAPE = (16, 8)


def _look_up(embedding: nn.Module, rows: Tensor, shape: torch.Size) -> Tensor:
    """The module's own code still runs, as some scale what they look up."""
    positions = torch.arange(len(rows), device=rows.device).view(shape)
    return functional_call(embedding, {"weight": rows}, (positions,))


def _without_table(embedding: nn.Embedding) -> nn.Embedding:
    empty = copy.deepcopy(embedding)
    empty.weight = nn.Parameter(torch.empty(0), requires_grad=False)
    empty.padding_idx = None  # it affects only gradients, and would be out of range
    return empty


def can_pack(embedding: nn.Module) -> bool:
    """Whether its output depends on the tokens only through their rows."""
    if not isinstance(embedding, nn.Embedding) or len(list(embedding.parameters())) > 1:
        return False
    empty = _without_table(embedding).to("cpu")
    table = torch.randn(PROBE_SHAPE, generator=torch.Generator().manual_seed(0))
    tokens = torch.tensor([[5, 0, 5, 9]])
    expected = functional_call(empty, {"weight": table}, (tokens,))
    return torch.equal(_look_up(empty, table[tokens.flatten()], tokens.shape), expected)


class PackedEmbedding(QuantizedLinear):
    backend = "reference"

    def __init__(self, embedding: nn.Embedding, layer: QuantizedLayer) -> None:
        grid = layer.scheme.weights
        if grid.element.is_float or not grid.symmetric or not grid.has_row_scales or not can_pack(embedding):
            raise PtqError(f"ptq cannot run these embeddings with {layer.scheme}. Use the tool that wrote them.")
        tensors = encode_layer(layer, layer.weight.scales.dtype)
        tensors.pop("weight_shape", None)
        super().__init__([layer], tensors, None, embedding.weight.dtype)
        self.embedding = _without_table(embedding).to(layer.weight.codes.device)

    def forward(self, input_ids: Tensor) -> Tensor:  # type: ignore[override]
        tensors = {name: tensor[input_ids.flatten()] for name, tensor in self._tensors().items()}
        rows = decode_layer("", tensors, self.scheme, input_ids.numel(), self.in_features).weight.dequantize(self.dtype)
        return _look_up(self.embedding, rows, input_ids.shape)

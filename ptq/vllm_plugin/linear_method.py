"""vLLM's linear layers and heads, on ptq's kernels."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad
from vllm.model_executor.layers.linear import LinearMethodBase, QKVParallelLinear
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead

from ptq.runtime.fusion import SideBySide, on_kernels
from ptq.util.devices import CPU
from ptq.util.messages import PtqError
from ptq.vllm_plugin.between_gemms import replace_norms_and_gates
from ptq.vllm_plugin.shares import Share, Storage, checked_device


def _wanted_rows(layer: Any, own_loader: Callable[..., None], shard_id: Any) -> Iterator[tuple[int, range]]:
    """For each partition of the layer's outputs that a stored tensor fills, its index and the tensor's rows.

    Each kind of layer shards in its own way. Its loader shows how, when it is given the rows' numbers as a weight.
    """
    if isinstance(layer, ParallelLMHead):
        yield 0, range(layer.shard_indices.org_vocab_start_index, layer.shard_indices.org_vocab_end_index)
        return
    places = nn.Parameter(torch.full((sum(layer.output_partition_sizes),), -1, device=CPU), requires_grad=False)
    vars(places)["output_dim"] = 0
    own_loader(places, torch.arange(layer.output_size, device=CPU), *([] if shard_id is None else [shard_id]))
    for index, partition in enumerate(places.split(layer.output_partition_sizes)):
        rows = partition.tolist()
        if rows and rows[0] >= 0:
            wanted = range(rows[0], rows[-1] + 1)
            if rows != list(wanted):
                raise PtqError(f"vLLM reorders the rows of {layer.prefix}, which ptq's kernels cannot follow.")
            yield index, wanted


def _output_places(shares: list[Share], sizes: list[int], device: torch.device) -> Tensor | None:
    """Where the layer's outputs are among those that the shares compute. None if they are just those."""
    places: list[int] = []
    computed = 0
    for share, size in zip(shares, sizes, strict=True):
        computed += len(share.rows)
        places += range(computed - len(share.wanted_rows), computed)
        places += [0] * (size - len(share.wanted_rows))  # a head's padding, which vLLM drops
    return None if places == list(range(computed)) else torch.tensor(places, device=device)


class LinearMethod(LinearMethodBase):
    """Each layer has one of its own."""

    def __init__(self, storage: Storage) -> None:
        self.storage = storage
        self.shares: dict[int, Share] = {}  # by partition

    def create_weights(
        self,
        layer: Any,
        input_size_per_partition: int,
        output_partition_sizes: list[int],
        input_size: int,
        output_size: int,
        params_dtype: torch.dtype,
        **extra_weight_attrs: Any,
    ) -> None:
        self.device = checked_device(params_dtype)
        replace_norms_and_gates()  # no call comes sooner in the process that builds the model
        start = 0 if input_size_per_partition == input_size else layer.tp_rank * input_size_per_partition
        columns = range(start, start + input_size_per_partition)

        def load(inlet: Any, tensor: Tensor, shard_id: Any = None) -> None:
            if isinstance(layer, QKVParallelLinear) and shard_id is None and not self.storage.scheme:
                # Some models interleave the heads, and vLLM sorts only a plain weight.
                raise PtqError(f"vLLM takes a trellis for {layer.prefix} only as separate layers. Use ptq.load.")
            for index, rows in _wanted_rows(layer, extra_weight_attrs["weight_loader"], shard_id):
                share = self.shares.setdefault(index, Share(layer.prefix, self.storage, rows, columns))
                share.take(inlet.suffix, tensor, self.device)

        self.storage.add_inlets(layer, "", params_dtype, load)

    def tie_weights(self, layer: nn.Module, embed_tokens: nn.Module) -> nn.Module:
        """A head that is stored quantized is a matrix of its own, whatever the config says."""
        return layer

    def process_weights_after_loading(self, layer: Any) -> None:
        sizes = layer.output_partition_sizes
        if len(self.shares) < len(sizes):
            raise PtqError(f"The checkpoint lacks some of {layer.prefix}'s tensors.")
        shares = [self.shares[index] for index in range(len(sizes))]
        modules = [share.to_module(layer.params_dtype) for share in shares]
        layer.packed = SideBySide(modules) if self.device == CPU else on_kernels([modules])
        layer.register_buffer("output_places", _output_places(shares, sizes, self.device), persistent=False)
        self.leading_columns = len(shares[0].columns) - len(shares[0].wanted_columns)

    def apply(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        if self.leading_columns:  # they belong to the rank before, so here their inputs are zero
            x = pad(x, (self.leading_columns, 0))
        out = layer.packed(x)
        if layer.output_places is not None:
            out = out.index_select(-1, layer.output_places)
        return out if bias is None else out + bias

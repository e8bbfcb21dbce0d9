"""A quantized block with a learned factor on each scale and each norm's weight."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call

from ptq.formats.grid import QuantizedTensor
from ptq.formats.scales import ScaleCodec, scale_codec
from ptq.kernels.linear import ReferenceLinear
from ptq.model.activation_store import ActivationStore
from ptq.model.folds import is_norm
from ptq.model.loader import load_block
from ptq.model.skeleton import Skeleton


def _take_tunable_weights(block: nn.Module) -> dict[str, QuantizedTensor]:
    """Their layers are replaced by empty Linears, to be given a dequantized weight at each call."""
    weights = {}
    for name, module in list(block.named_modules()):
        if isinstance(module, ReferenceLinear) and scale_codec(module.scheme.weights.element).is_tunable:
            weights[name] = module.layer().weight
            linear = nn.Linear(module.in_features, module.out_features, bias=False, device="meta")
            linear.register_parameter("bias", module.bias)
            block.set_submodule(name, linear)
    return weights


class TunableBlock(nn.Module):
    """Its tensors wait in the store between calls."""

    def __init__(self, skeleton: Skeleton, index: int, device: torch.device, store: ActivationStore) -> None:
        super().__init__()
        self.block = load_block(skeleton, index, device)
        self.compute_dtype = skeleton.dtype
        weights = _take_tunable_weights(self.block)
        self.grids = {name: weight.grid for name, weight in weights.items()}
        layers = {name: (weight.codes, weight.scales, weight.zeros) for name, weight in weights.items()}
        others = {name: value.detach() for name, value in self.block.named_parameters() if not value.is_meta}
        others |= dict(self.block.named_buffers())
        self.fetch = store.keep((others, layers), device)
        self.block.to("meta")

        prefix = skeleton.prefix(index)
        headers = skeleton.source.headers
        norms = [f"{name}.weight" for name, module in self.block.named_modules() if is_norm(module)]
        self.norms = [name for name in norms if skeleton.keys.get(prefix + name) in headers]
        self.keys = {name: f"{skeleton.stored_name(prefix + name)}.weight_scale" for name in weights}
        self.keys |= {name: skeleton.keys[prefix + name] for name in self.norms}
        self.stored_dtypes = {name: headers[key].dtype for name, key in self.keys.items()}
        self.log_factors = {
            name: torch.zeros_like(start, dtype=torch.float32) for name, start in self._starting_values().items()
        }

    def _starting_values(self) -> dict[str, Tensor]:
        others, layers = self.fetch()
        scales = {name: scales for name, (_, scales, _) in layers.items()}
        return scales | {name: others[name] for name in self.norms}

    def _current_value(self, name: str, start: Tensor) -> Tensor:
        """As it will be stored, with the gradient passed straight through the rounding."""
        exact = start * self.log_factors[name].exp()
        dtype = self.stored_dtypes[name]
        stored = ScaleCodec(dtype).snap(exact.detach()) if name in self.grids else exact.detach().to(dtype)
        return stored + (exact - exact.detach())

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        others, layers = self.fetch()
        tuned = {name: self._current_value(name, others[name]).to(others[name].dtype) for name in self.norms}
        for name, (codes, scales, zeros) in layers.items():
            weight = QuantizedTensor(self.grids[name], codes, self._current_value(name, scales), zeros)
            tuned[f"{name}.weight"] = weight.dequantize().to(self.compute_dtype)
        return functional_call(self.block, others | tuned, args, kwargs)

    def tuned_tensors(self) -> dict[str, Tensor]:
        """By the checkpoint's keys."""
        return {
            self.keys[name]: self._current_value(name, start).to("cpu", self.stored_dtypes[name])
            for name, start in self._starting_values().items()
        }

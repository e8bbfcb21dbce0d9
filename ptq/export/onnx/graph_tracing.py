"""A model's own code as an ONNX graph. No weight is read: each Linear is a placeholder node."""

import logging
import warnings
from typing import Any

import onnx_ir as ir
import torch
from torch import Tensor, nn
from transformers import DynamicCache

from ptq.model.linears import is_plain_linear
from ptq.model.loader import assign
from ptq.model.modality import probe_example
from ptq.model.skeleton import Skeleton, build_skeleton
from ptq.model.stream import without_cache
from ptq.sources.source import Source
from ptq.util.devices import CPU
from ptq.util.messages import PtqError, first_line

OPSET = 21  # the first with INT4 and blocks of scales
PLACEHOLDER_DOMAIN = "ptq"
PREFIX = "inner."  # of the parameters' names in the graph
EXAMPLE_BATCH = 2  # sizes of 0 and 1 would be taken for constants
EXAMPLE_TOKENS = 3
EXAMPLE_PAST = 5
OTHER_SIZE = 0.5  # of a second input, which shows the axes that can vary


class _Placeholder(nn.Module):
    def __init__(self, name: str, linear: Any) -> None:
        super().__init__()
        self.layer = name
        self.bias = linear.bias
        self.out_features = linear.out_features
        self.in_features = linear.in_features
        self.weight = torch.empty(0, dtype=linear.weight.dtype)  # some models ask it for its dtype

    def forward(self, x: Tensor) -> Tensor:
        shape = (*x.shape[:-1], self.out_features)
        if not torch.compiler.is_exporting():
            return x.new_zeros(shape)
        operator = f"{PLACEHOLDER_DOMAIN}::Linear"
        out = torch.onnx.ops.symbolic(operator, [x], {"layer": self.layer}, dtype=x.dtype, shape=shape, version=1)
        return out if self.bias is None else out + self.bias


class _Step(nn.Module):
    """The cache goes in and out as plain tensors: each block's keys, then its values."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.inner = model

    def forward(self, input_ids: Tensor, attention_mask: Tensor, position_ids: Tensor, past: list[Tensor]) -> Any:
        cache = DynamicCache()  # without a config it keeps all tokens, and the mask applies any sliding window
        for index in range(len(past) // 2):
            cache.update(past[2 * index], past[2 * index + 1], index)
        inputs = {"input_ids": input_ids, "attention_mask": attention_mask, "position_ids": position_ids}
        logits = self.inner(**inputs, past_key_values=cache, use_cache=True).logits
        layers: list[Any] = cache.layers
        return logits, *(tensor for layer in layers for tensor in (layer.keys, layer.values))


class _Encoding(nn.Module):
    def __init__(self, skeleton: Skeleton, names: list[str]) -> None:
        super().__init__()
        self.inner = skeleton.model
        self.names = names
        self.options = without_cache(skeleton)

    def outputs(self, inputs: list[Tensor]) -> dict[str, Tensor]:
        output = self.inner(**dict(zip(self.names, inputs, strict=True)), **self.options)
        return {name: value for name, value in output.items() if isinstance(value, Tensor)}

    def forward(self, inputs: list[Tensor]) -> Any:
        return tuple(self.outputs(inputs).values())


def _hollow_skeleton(source: Source, dtype: torch.dtype, depth: int | None) -> Skeleton:
    skeleton = build_skeleton(source, dtype)
    model = skeleton.model
    if depth:
        del model.get_submodule(skeleton.blocks_name)[depth:]
    skeleton.text_config._attn_implementation_internal = "eager"
    for name, parameter in list(model.named_parameters(remove_duplicate=False)):
        assign(model, name, torch.zeros(1, dtype=parameter.dtype).expand(parameter.shape))
    for name, module in list(model.named_modules()):
        if is_plain_linear(module):
            model.set_submodule(name, _Placeholder(name, module))
    return skeleton


def _example(past_tokens: int, past: list[Tensor]) -> tuple[Any, ...]:
    tokens = torch.ones(EXAMPLE_BATCH, EXAMPLE_TOKENS, dtype=torch.long)
    mask = torch.ones(EXAMPLE_BATCH, past_tokens + EXAMPLE_TOKENS, dtype=torch.long)
    positions = torch.arange(EXAMPLE_TOKENS).repeat(EXAMPLE_BATCH, 1) + past_tokens
    return tokens, mask, positions, past


def _export(module: nn.Module, example: tuple[Any, ...], **signature: Any) -> ir.Model:
    # Optimizing would fold the stand-in weights into constants.
    program = torch.onnx.export(module.eval(), example, opset_version=OPSET, optimize=False, verbose=False, **signature)
    assert program is not None
    return program.model


def _export_encoder(skeleton: Skeleton) -> ir.Model:
    """Inputs are named as by the model's preprocessor, and outputs as by transformers."""
    arguments = probe_example(skeleton).arguments(CPU, skeleton.dtype)
    others = probe_example(skeleton, OTHER_SIZE).tensors
    axes = []
    for name, tensor in arguments.items():
        varying = [axis for axis, size in enumerate(others[name].shape) if size != tensor.shape[axis]]
        names = {2: "height", 3: "width"} if tensor.dim() == 4 else dict.fromkeys(varying, "sequence_length")
        axes.append({0: "batch_size"} | (names if varying else {}))
    encoding = _Encoding(skeleton, list(arguments))
    inputs = [torch.cat([tensor] * EXAMPLE_BATCH) for tensor in arguments.values()]
    output_names = list(encoding.outputs(inputs))
    return _export(encoding, (inputs,), input_names=list(arguments), output_names=output_names, dynamic_shapes=(axes,))


def _export_decoder(skeleton: Skeleton) -> ir.Model:
    step = _Step(skeleton.model)
    _, *cached = step(*_example(0, []))
    past = [tensor.new_zeros(*tensor.shape[:2], EXAMPLE_PAST, tensor.shape[3]) for tensor in cached]
    names = [f"{index}.{kind}" for index in range(len(past) // 2) for kind in ("key", "value")]
    new_tokens = {0: "batch_size", 1: "sequence_length"}
    all_tokens = {0: "batch_size", 1: "total_sequence_length"}
    past_tokens = {0: "batch_size", 2: "past_sequence_length"}
    return _export(
        step,
        _example(EXAMPLE_PAST, past),
        input_names=["input_ids", "attention_mask", "position_ids", *(f"past_key_values.{name}" for name in names)],
        output_names=["logits", *(f"present.{name}" for name in names)],
        dynamic_shapes=(new_tokens, all_tokens, new_tokens, [past_tokens] * len(past)),
    )


@torch.no_grad()
def trace(source: Source, dtype: torch.dtype, depth: int | None = None) -> tuple[ir.Model, set[str]]:
    """Also returns the names of the parameters, whose initializers hold zeros. `depth` shortens a decoder."""
    skeleton = _hollow_skeleton(source, dtype, depth)
    model = skeleton.model
    export = _export_decoder if skeleton.is_decoder else _export_encoder
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            return export(skeleton), set(model.state_dict())
    except Exception as error:  # a model's code fails to trace in many ways
        cause = first_line(error.__cause__ or error)
        raise PtqError(
            f"PyTorch cannot export {type(model).__name__} to ONNX ({cause}). Choose another --format."
        ) from error

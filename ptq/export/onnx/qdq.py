"""A graph of standard operators, quantized by QuantizeLinear and DequantizeLinear in the forms that TensorRT takes."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import onnx_ir as ir
import torch
from onnx_ir.passes.common import ClearMetadataAndDocStringPass
from onnx_ir.tensor_adapters import TorchTensor, from_torch_dtype
from onnxscript import optimizer
from torch import Tensor

from ptq.data.examples import tensors_digest
from ptq.export.exporter import MisfitError, Runtime, config_to_write, copy_assets
from ptq.export.onnx.graph_file import CheckedWeights, check_encoder_output, check_logits, save_graph
from ptq.export.onnx.graph_tracing import PLACEHOLDER_DOMAIN, PREFIX, trace
from ptq.export.repacking import Repacker, with_scales_in
from ptq.export.shards import SolvedModel
from ptq.formats.grid import QuantizedLayer, QuantSpec, code_dtype
from ptq.formats.scales import Float16Scales, ScaleCodec
from ptq.formats.scheme import ELEMENTS, Scheme
from ptq.layers.layer_plan import LayerPlan
from ptq.model.architecture import head_size
from ptq.model.linears import expert_owners
from ptq.model.skeleton import Skeleton
from ptq.recipe import Recipe
from ptq.sources.source import Source
from ptq.util.devices import requested_dtype
from ptq.util.files import write_json
from ptq.util.messages import PtqError, note

INT4_BLOCKS = (64, 128)
INT8 = ELEMENTS["int8"]
# On x86 without VNNI, ONNX Runtime adds two products of a code and an unsigned byte in 16 bits, which more overflows.
LARGEST_INT8_CODE = 64
TRIAL_BLOCKS = 2
PLAIN_ATTENTION = {"full_attention", "sliding_attention"}
LENGTH_DEPENDENT_ROPE = ("dynamic", "longrope")
GRAPH_BYTES_PER_BLOCK = 60_000  # at most


def _lazy(make: Callable[[], ir.TensorProtocol], dtype: ir.DataType, shape: tuple[int, ...]) -> ir.LazyTensor:
    """Read when the graph is saved, so that one tensor is in memory at a time."""
    return ir.LazyTensor(make, dtype, ir.Shape(shape))


def _int4(codes: Tensor) -> ir.TensorProtocol:
    low, high = (codes.reshape(-1, 2).view(torch.uint8) & 15).unbind(1)
    return ir.PackedTensor((low | high << 4).numpy(), ir.DataType.INT4, shape=ir.Shape(codes.shape))


class _Filler:
    """Gives a traced graph its weights."""

    def __init__(self, graph: ir.Graph, solved: SolvedModel, dtype: torch.dtype) -> None:
        self.graph = graph
        self.solved = solved
        self.dtype = dtype
        self.nodes: list[ir.Node] = []
        self.smoothed: dict[tuple[ir.Value | None, str], ir.Value] = {}  # so that q, k and v share theirs

    def parameter(self, name: str, shape: tuple[int, ...], dtype: torch.dtype) -> ir.LazyTensor:
        skeleton = self.solved.skeleton
        twins = [twin for pair in skeleton.tied.items() if name in pair for twin in pair]
        key = next(key for each in (name, *twins) if (key := skeleton.keys.get(each)) in self.solved.tensors.headers)

        def read() -> ir.TensorProtocol:
            stored = self.solved.tensors.read([str(key)])[str(key)]
            return TorchTensor(skeleton.oriented(name, stored).to(dtype).contiguous())

        return _lazy(read, from_torch_dtype(dtype), shape)

    def _constant(self, name: str, tensor: ir.TensorProtocol) -> ir.Value:
        if name not in self.graph.initializers:
            value = ir.Value(name=name, shape=ir.Shape(tensor.shape.numpy()), type=ir.TensorType(tensor.dtype))
            value.const_value = tensor
            self.graph.register_initializer(value)
        return self.graph.initializers[name]

    def _apply(self, operator: str, inputs: list[Any], **attributes: Any) -> ir.Value:
        self.nodes.append(ir.node(operator, inputs, attributes))
        return self.nodes[-1].outputs[0]

    def _float_weight(self, name: str) -> ir.Value:
        skeleton = self.solved.skeleton
        stored = skeleton.head_matrix if name == skeleton.head_name else name
        shape = self.solved.shape_of(name)
        weight = self._constant(f"{PREFIX}{stored}.weight", self.parameter(f"{name}.weight", shape, self.dtype))
        return self._apply("Transpose", [weight], perm=[1, 0])

    def _rounded_input(self, name: str, layer: QuantizedLayer, x: ir.Value | None) -> ir.Value | None:
        if layer.scheme.activations is None or layer.input_scale is None:
            return x
        scale = self._constant(f"{name}.input_scale", TorchTensor(layer.input_scale.reshape(())))
        zero = torch.zeros((), dtype=code_dtype(layer.scheme.activations.element))
        zero_point = self._constant(f"{name}.input_zero_point", TorchTensor(zero))
        if layer.input_gains is not None:
            x = self._smoothed(name, layer.input_gains.to(self.dtype), x)
        # Each layer rounds for itself: ONNX Runtime runs layers that share a QuantizeLinear in float.
        codes = self._apply("QuantizeLinear", [x, scale, zero_point])
        return self._apply("DequantizeLinear", [codes, scale, zero_point])

    def _smoothed(self, name: str, gains: torch.Tensor, x: ir.Value | None) -> ir.Value:
        key = (x, tensors_digest([gains]))
        if key not in self.smoothed:
            self.smoothed[key] = self._apply("Mul", [x, self._constant(f"{name}.input_gains", TorchTensor(gains))])
        return self.smoothed[key]

    def _dequantized_weight(self, name: str, layer: QuantizedLayer) -> ir.Value:
        """[in, out]"""
        grid = layer.scheme.weights
        scales = layer.weight.scales.T.contiguous()
        if (scales <= 0).any():
            raise MisfitError(
                f"TensorRT takes only positive scales, and {name} has others", _fitting_flags(layer.scheme)
            )
        if grid.element == INT8 and layer.weight.codes.int().abs().max() > LARGEST_INT8_CODE:
            reason = f"The codes of {name} would overflow ONNX Runtime's sums on many CPUs"
            raise MisfitError(reason, _fitting_flags(layer.scheme))
        is_int4 = grid.element.bits == 4

        def read_codes() -> ir.TensorProtocol:
            codes = self.solved.read_layer(name).weight.codes.T.contiguous()
            return _int4(codes) if is_int4 else TorchTensor(codes)

        dtype = ir.DataType.INT4 if is_int4 else from_torch_dtype(layer.weight.codes.dtype)
        codes = self._constant(f"{name}.codes", _lazy(read_codes, dtype, layer.weight.codes.T.shape))
        attributes = {"axis": 0, "block_size": grid.group_size}
        if not is_int4:
            scales = scales.flatten() if grid.granularity == "channel" else scales.reshape(())
            attributes = {"axis": 1}
        return self._apply(
            "DequantizeLinear", [codes, self._constant(f"{name}.scales", TorchTensor(scales))], **attributes
        )

    def replace_placeholder(self, node: ir.Node) -> None:
        name = node.attributes["layer"].as_string()
        (x,) = node.inputs
        self.nodes = []
        if name in self.solved.schemes:
            layer = with_scales_in(self.dtype, name, self.solved.read_layer(name))
            inputs = [self._rounded_input(name, layer, x), self._dequantized_weight(name, layer)]
        else:
            inputs = [x, self._float_weight(name)]
        out = self._apply("MatMul", inputs)
        ir.convenience.replace_nodes_and_values(self.graph, node, [node], self.nodes, node.outputs, [out])


def _keep_norms_apart(graph: ir.Graph) -> None:
    """ONNX Runtime fuses an Add with the norm after it, which on a CPU is several times slower. It leaves a Sum."""
    for norm in graph:
        producer = norm.inputs[0].producer() if norm.op_type == "LayerNormalization" and norm.inputs[0] else None
        if producer is not None and producer.op_type == "Add":
            producer.op_type = "Sum"


def _fitting_flags(scheme: Scheme) -> str:
    element = scheme.weights.element
    if element.bits < 8:
        size = scheme.weights.group_size
        return f"--bits 4 --group-size {size if size in INT4_BLOCKS else INT4_BLOCKS[0]}"
    return f"--method {'fp8' if element.is_float else 'int8'} --static"


def _is_for_tensorrt(scheme: Scheme) -> bool:
    weights = scheme.weights
    inputs = scheme.activations
    if inputs is None:
        return weights.element.name == "int4" and weights.group_size in INT4_BLOCKS and weights.symmetric
    is_8bit = weights.element == inputs.element and weights.element.name in ("int8", "fp8")
    return is_8bit and scheme.static and inputs.symmetric and weights.symmetric and not weights.group_size


class OnnxQdq(Repacker):
    title = "TensorRT's form of ONNX"
    bit_widths = (4,)
    checks_its_files = True
    takes_dtype = True
    has_dynamic_activations = False
    takes_shard_size = False
    takes_encoders = True
    holds_input_gains = True

    def __init__(self, skeleton: Skeleton, recipe: Recipe) -> None:
        super().__init__(skeleton, recipe)
        # ONNX Runtime's CPU has no bfloat16, and float16 cannot hold all its values.
        wanted_dtype = requested_dtype(recipe.dtype) or skeleton.stored_dtype
        self.dtype = torch.float16 if wanted_dtype == torch.float16 else torch.float32
        self.traced: tuple[ir.Model, set[str]] | None = None
        config = skeleton.text_config
        obstacles = {
            "experts": expert_owners(skeleton),
            "a vision or audio tower": skeleton.is_multimodal,
            "layers without plain attention": set(getattr(config, "layer_types", None) or ()) - PLAIN_ATTENTION,
            "weights that transformers converts": skeleton.converted,
            "rotary embeddings that depend on the text's length": any(
                f"'{kind}'" in str(getattr(config, "rope_parameters", "")) for kind in LENGTH_DEPENDENT_ROPE
            ),
        }
        for what, applies in obstacles.items():
            if applies:
                raise PtqError(f"--format onnx-qdq takes no model with {what}. Choose another --format.")

    def check_scheme(self, scheme: Scheme) -> None:
        if not _is_for_tensorrt(scheme):
            takes = "symmetric int4 weights in groups of 64 or 128, or static symmetric INT8 or FP8"
            raise MisfitError(f"TensorRT takes {takes}, not {scheme}", _fitting_flags(scheme))

    def check(self, layers: LayerPlan) -> None:
        super().check(layers)
        if self.skeleton.is_decoder:
            trace(self.skeleton.source, self.dtype, TRIAL_BLOCKS)
        else:  # whose blocks may differ in shape, so that none can be left out
            self.traced = trace(self.skeleton.source, self.dtype)

    def quant_spec(self, scheme: Scheme) -> QuantSpec:
        dtype = self.skeleton.stored_dtype
        grid = scheme.weights
        if grid.element == INT8:
            grid = replace(grid, element=replace(INT8, lowest=-LARGEST_INT8_CODE, highest=LARGEST_INT8_CODE))
        return QuantSpec(grid, Float16Scales(dtype) if self.dtype == torch.float16 else ScaleCodec(dtype))

    def target_options(self, default: Scheme, columns: int) -> list[Scheme]:
        raise PtqError("TensorRT takes integer weights of one bit width, and a target mixes them. Give --bits 4.")

    def layer_bits(self, scheme: Scheme, shape: tuple[int, int]) -> int:
        scales = math.prod(scheme.weights.scale_shape(*shape))
        return math.prod(shape) * scheme.weights.element.bits + scales * 8 * self.dtype.itemsize

    def layer_bytes(self, scheme: Scheme, shape: tuple[int, int]) -> int:
        gains = shape[1] * self.dtype.itemsize if scheme.activations else 0
        return super().layer_bytes(scheme, shape) + gains

    def unquantized_bytes(self) -> dict[str, int]:
        headers = self.skeleton.source.headers
        return {key: self.dtype.itemsize * headers[key].numel() for key in super().unquantized_bytes()}

    def header_bytes(self, layers: LayerPlan) -> int:
        return GRAPH_BYTES_PER_BLOCK * (self.skeleton.depth + 1)

    def runtimes(self, layers: LayerPlan) -> list[Runtime]:
        conditions = []
        if self.dtype == torch.float32:
            conditions.append("The graph computes in float32. --dtype float16 gives one that suits a GPU better.")
        support = "runs it, with the KV cache as inputs and outputs" if self.skeleton.is_decoder else "runs it"
        return [
            Runtime("onnxruntime", "ONNX Runtime", support),
            Runtime("tensorrt", "TensorRT", "documents this form of graph, but has not run ptq's", None, conditions),
        ]

    def write(self, solved: SolvedModel) -> None:
        skeleton = solved.skeleton
        note("Tracing the model for ONNX.")
        model, parameters = self.traced or trace(skeleton.source, self.dtype)
        self.traced = None
        filler = _Filler(model.graph, solved, self.dtype)
        for name, value in model.graph.initializers.items():
            if name.removeprefix(PREFIX) in parameters:
                stand_in: Any = value.const_value
                value.const_value = filler.parameter(name.removeprefix(PREFIX), stand_in.raw.shape, stand_in.raw.dtype)
        optimizer.optimize(model, output_size_limit=skeleton.hidden_size())
        for node in [node for node in model.graph if node.domain == PLACEHOLDER_DOMAIN]:
            filler.replace_placeholder(node)
        del model.opset_imports[PLACEHOLDER_DOMAIN]
        _keep_norms_apart(model.graph)
        ClearMetadataAndDocStringPass()(model)  # stack traces, with this machine's paths
        save_graph(model, solved.folder)
        if skeleton.is_decoder:
            check_logits(solved, head_size(skeleton.text_config))
        else:
            check_encoder_output(solved, self.dtype)
        copy_assets(skeleton.source, solved.folder)
        write_json(solved.folder / "config.json", config_to_write(skeleton))

    def read_back(self, solved: SolvedModel, device: torch.device) -> Source:
        return CheckedWeights(solved)

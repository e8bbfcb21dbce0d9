"""A whole decoder for onnxruntime-genai. Its builder makes the graph, from a copy of the model in the GPTQ layout."""

import math
import shutil
import subprocess
import sys
import zlib
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

import onnx_ir as ir
import torch
from torch import Tensor

from ptq.export.exporter import MisfitError, Runtime, copy_assets
from ptq.export.gptq_awq import gptq_config, gptq_tensors
from ptq.export.onnx.graph_file import GRAPH, WEIGHTS, CheckedWeights, check_logits, save_graph
from ptq.export.redaction import redact_files
from ptq.export.repacking import Repacker, read_unsigned, write_checkpoint
from ptq.export.shards import SolvedModel
from ptq.formats.packing import pack_bytes
from ptq.formats.scales import Float16Scales, ScaleCodec
from ptq.formats.scheme import Element, Scheme
from ptq.layers.layer_plan import ALWAYS_FUSED, LayerPlan, Readers, fused_sets
from ptq.model.architecture import head_size, rope_settings, sliding_window
from ptq.model.linears import block_linears
from ptq.model.skeleton import Skeleton
from ptq.recipe import Recipe
from ptq.sources.source import Source
from ptq.util.files import read_json, visible_files, write_json
from ptq.util.messages import PtqError, note
from ptq.util.numbers import ceil_div, examples

# The builder has code of its own for each architecture. With these, it gives ptq's logits in the tests.
ARCHITECTURES = ("gemma", "gemma2", "granite", "llama", "mistral", "phi3", "qwen2", "qwen3")
GROUP_SIZES = (16, 32, 64, 128, 256)
HEAD_NODE = "/lm_head/MatMul"
EMBEDDING_NODE = "/model/embed_tokens/Gather"
BUILDER = "onnxruntime_genai.models.builder"  # run with -P, so that it imports nothing from the working folder
SMALLEST_YARN_START = 1e-6  # the builder takes no ramp that starts at 0
CONTRIB = "com.microsoft"
EXACT_LEVEL = 1
ACCURACY_LEVEL = 4  # rounds the activations to 8 bits, which is much faster and loses little on real text
ACTIVATIONS = "ONNX Runtime also rounds the activations to 8 bits, which loses a little more than ptq measures."


def _with_own_head(solved: SolvedModel) -> dict[str, str]:
    """The layers for the builder's MatMulNBits nodes, and whose weights each takes."""
    skeleton = solved.skeleton
    layers = {name: name for name in solved.schemes if skeleton.is_in_block(name)}
    if skeleton.head_matrix in solved.schemes:
        layers[str(skeleton.head_name)] = str(skeleton.head_matrix)
    return layers


def _yarn_for_builder(rope: dict[str, Any], config: Any) -> dict[str, Any]:
    """transformers rounds the ends of YaRN's ramp to whole channels. The builder does not, so it gets betas that do."""
    rope = {name: value for name, value in rope.items() if value is not None}
    most_turns = rope.get("original_max_position_embeddings", config.max_position_embeddings) / (2 * math.pi)
    slowing = rope["rope_theta"] ** (2 / head_size(config))  # from one pair of channels to the next
    start = math.log(most_turns / rope.get("beta_fast", 32), slowing)
    end = math.log(most_turns / rope.get("beta_slow", 1), slowing)
    if rope.get("truncate", True):
        start, end = math.floor(start), math.ceil(end)
    start = max(start, SMALLEST_YARN_START)
    return rope | {"beta_fast": most_turns / slowing**start, "beta_slow": most_turns / slowing**end}


def _write_for_builder(solved: SolvedModel, folder: Path) -> None:
    """It reads no quantized embeddings, so it gets them dequantized, and a tied head as a layer of its own."""
    skeleton = solved.skeleton
    layers = _with_own_head(solved)
    schemes = {name: solved.schemes[stored] for name, stored in layers.items()}

    def encode(name: str) -> dict[str, Tensor]:
        if name in layers:
            return gptq_tensors(solved, layers[name])
        return {"weight": solved.read_layer(name).weight.dequantize(skeleton.stored_dtype)}

    config: dict[str, Any] = {"quantization_config": gptq_config(replace(solved, schemes=schemes))}
    rope = rope_settings(skeleton.text_config)
    if rope.get("rope_type") == "yarn":
        config |= dict.fromkeys(("rope_parameters", "rope_scaling"), _yarn_for_builder(rope, skeleton.text_config))
    if skeleton.embedding_matrix in solved.schemes:
        config["tie_word_embeddings"] = False
    write_checkpoint(solved, folder, encode, config, more_layers=layers.keys() - solved.schemes.keys())
    redact_files(folder)  # the builder saves the tokenizer anew, in a form that could hide what must go


def _run_builder(source: Path, output: Path, trust_remote_code: bool) -> None:
    options = {
        "nodes_to_exclude": f"{HEAD_NODE},{EMBEDDING_NODE}",  # or it would round them to 4 bits
        "accuracy_level": EXACT_LEVEL,
        "windowed_kv_cache": "false",  # which would limit a prompt's length
        "hf_token": "false",
        "hf_remote": str(trust_remote_code).lower(),
    }
    command = [sys.executable, "-P", "-m", BUILDER, "-p", "int4", "-e", "cpu"]
    command += ["-i", str(source), "-o", str(output), "-c", str(output / "cache")]
    command += ["--extra_options", *(f"{name}={value}" for name, value in options.items())]
    note("Running onnxruntime-genai's builder.")
    result = subprocess.run(command, capture_output=True, text=True, errors="replace")
    if result.returncode:
        cause = (result.stderr.strip().splitlines() or [f"exit code {result.returncode}"])[-1]
        raise PtqError(f"onnxruntime-genai's builder failed: {cause[:300]}")


def _values(value: ir.Value | None) -> Tensor:
    assert value is not None
    assert value.const_value is not None
    return torch.from_numpy(value.const_value.numpy().copy())


def _row_checksums(codes: Tensor, scales: Tensor, zeros: Tensor) -> list[int]:
    """Of packed codes and zero points. The builder joins and splits layers, but keeps each row whole."""
    parts = (codes.view(torch.uint8), scales.float().view(torch.uint8), zeros.view(torch.uint8))
    return [zlib.crc32(row) for row in torch.cat(parts, 1).numpy()]


def _check_codes(solved: SolvedModel, nodes: Iterable[ir.Node]) -> None:
    """The builder dequantizes each layer and rounds it again."""
    expected = []
    for name in _with_own_head(solved).values():
        codes, zeros, scales, bits = read_unsigned(solved, name, torch.float16)
        expected += _row_checksums(pack_bytes(codes, bits), scales, pack_bytes(zeros, bits))
    found = []
    for node in nodes:
        rows = node.attributes["N"].as_int()
        found += _row_checksums(*(_values(value).view(rows, -1) for value in node.inputs[1:4]))
    if sorted(found) != sorted(expected):
        raise PtqError("onnxruntime-genai's builder changed some weights. Choose another --format.")


def _drop_default_zero_points(node: ir.Node) -> None:
    bits = node.attributes["bits"].as_int()
    groups = ceil_div(node.attributes["K"].as_int(), node.attributes["block_size"].as_int())
    default = pack_bytes(torch.full((1, groups), 2 ** (bits - 1), dtype=torch.uint8), bits)
    if (_values(node.inputs[3]).view(-1, default.shape[1]) == default).all():
        node.resize_inputs(3)


def _pack_embeddings(graph: ir.Graph, solved: SolvedModel) -> None:
    """A tied head reads the same bytes."""
    skeleton = solved.skeleton
    name = str(skeleton.embedding_matrix)
    codes, _, scales, bits = read_unsigned(solved, name, torch.float16)
    rows, groups = scales.shape

    def constant(label: str, values: Tensor) -> ir.Value:
        value = ir.Value(name=f"{name}.{label}", const_value=ir.tensor(values.numpy()))
        graph.register_initializer(value)
        return value

    blocks = constant("qweight", pack_bytes(codes, bits).view(rows, groups, -1))
    stored_scales = constant("scales", scales.float())
    if skeleton.head_matrix == name:
        head = graph.node(f"{HEAD_NODE}NBits")
        head.replace_input_with(1, blocks)
        head.replace_input_with(2, stored_scales)
    table = ir.node("Reshape", [blocks, constant("shape", torch.tensor([rows, -1]))])
    gather = graph.node(EMBEDDING_NODE)
    attributes = {"bits": bits, "block_size": codes.shape[1] // groups, "gather_axis": 0, "quantize_axis": 1}
    inputs = [table.outputs[0], gather.inputs[1], stored_scales]
    lookup = ir.node("GatherBlockQuantized", inputs, attributes, domain=CONTRIB)
    ir.convenience.replace_nodes_and_values(graph, gather, [gather], [table, lookup], gather.outputs, lookup.outputs)


def _round_activations(path: Path) -> None:
    """Only after the graph's check, whose random tokens make a real model far too sensitive to that."""
    model = ir.load(path)
    for node in model.graph:
        if node.op_type == "MatMulNBits":
            node.attributes["accuracy_level"] = ir.AttrInt64("accuracy_level", ACCURACY_LEVEL)
    ir.save(model, path)


def _ignored_window(skeleton: Skeleton) -> int | None:
    """The builder knows only those that `layer_types` places."""
    config = skeleton.text_config
    return None if getattr(config, "layer_types", None) else sliding_window(config)


def _limit_context(path: Path, tokens: int) -> None:
    config = read_json(path)
    config["model"]["context_length"] = config["search"]["max_length"] = tokens
    write_json(path, config)


class OnnxGenai(Repacker):
    title = "ONNX Runtime's MatMulNBits"
    bit_widths = (2, 4, 8)
    scratch_copies = 2
    takes_shard_size = False
    is_rehearsed = True
    checks_its_files = True
    holds_embeddings = True

    def __init__(self, skeleton: Skeleton, recipe: Recipe) -> None:
        super().__init__(skeleton, recipe)
        model_type = skeleton.model.config.model_type
        if model_type not in ARCHITECTURES:
            raise PtqError(
                f"--format onnx is for {', '.join(ARCHITECTURES)}, and this is {model_type}. Try --format onnx-qdq."
            )
        skeleton.source.load_tokenizer()  # which the builder needs

    def check_scheme(self, scheme: Scheme) -> None:
        super().check_scheme(scheme)
        if scheme.weights.group_size not in GROUP_SIZES:
            flags = f"--bits {scheme.weights.element.bits} --group-size 32"
            raise MisfitError(f"{self.title} takes groups of 16 to 256 that are a power of two, not {scheme}", flags)

    def check(self, layers: LayerPlan) -> None:
        super().check(layers)
        if left := sorted(block_linears(self.skeleton).keys() - layers.schemes.keys()):
            raise MisfitError(f"The builder needs every layer of the blocks quantized, and --ignore leaves {left[0]}")
        if head := layers.schemes.get(str(self.skeleton.head_matrix)):
            rows_per_word = 32 // head.weights.element.bits
            if self.skeleton.text_config.vocab_size % rows_per_word:
                raise MisfitError(f"The builder takes a quantized head only if {rows_per_word} divides the vocabulary")
        for names in self.scheme_sets(layers.schemes):
            if len({layers.schemes[name] for name in names}) > 1:
                raise MisfitError(f"The builder fuses {examples(names)}, so they must share a scheme", "--bits 4")

    def scheme_sets(self, names: Iterable[str], readers: Readers = ()) -> list[list[str]]:
        return fused_sets(self.skeleton, names, ALWAYS_FUSED)

    def scale_codec(self, element: Element) -> ScaleCodec:
        return Float16Scales(self.skeleton.stored_dtype, keeps_a_level_below_zero=True)

    def layer_bits(self, scheme: Scheme, shape: tuple[int, int]) -> int:
        grid = scheme.weights
        rows, groups = grid.scale_shape(*shape)
        zero_bytes = 0 if grid.symmetric else ceil_div(groups * grid.element.bits, 8)
        return math.prod(shape) * grid.element.bits + rows * (32 * groups + 8 * zero_bytes)

    def unquantized_bytes(self) -> dict[str, int]:
        return {key: 4 * self.skeleton.source.headers[key].numel() for key in super().unquantized_bytes()}

    def header_bytes(self, layers: LayerPlan) -> int:
        """With the tables of sines and cosines, of which a model may have two kinds."""
        config = self.skeleton.text_config
        kinds = len(set(getattr(config, "layer_types", None) or [None]))
        rotary_bytes = kinds * 4 * config.max_position_embeddings * head_size(config)
        return 4 * super().header_bytes(layers) + rotary_bytes

    def runtimes(self, layers: LayerPlan) -> list[Runtime]:
        conditions = [ACTIVATIONS]
        if window := _ignored_window(self.skeleton):
            conditions.append(f"The context is held to {window:,} tokens, as the graph ignores this sliding window.")
        return [Runtime("onnxruntime-genai", "onnxruntime-genai", "runs it on a CPU", conditions=conditions)]

    def write(self, solved: SolvedModel) -> None:
        source = solved.skeleton.source
        scratch = solved.folder / ".builder"
        shutil.rmtree(scratch, ignore_errors=True)
        given = scratch / "given"
        built = scratch / "built"
        given.mkdir(parents=True)
        try:
            _write_for_builder(solved, given)
            _run_builder(given, built, source.trust_remote_code)
            model = ir.load(built / GRAPH)
            nodes = [node for node in model.graph if node.op_type == "MatMulNBits"]
            _check_codes(solved, nodes)
            for node in nodes:
                _drop_default_zero_points(node)
            if solved.skeleton.embedding_matrix in solved.schemes:
                _pack_embeddings(model.graph, solved)
            for name in [name for name, value in model.graph.initializers.items() if not value.uses()]:
                del model.graph.initializers[name]
            save_graph(model, solved.folder)
            check_logits(solved, head_size(solved.skeleton.text_config), _ignored_window(solved.skeleton))
            _round_activations(solved.folder / GRAPH)
            for name in set(visible_files(built)) - {GRAPH, WEIGHTS}:
                (solved.folder / name).parent.mkdir(exist_ok=True)
                (built / name).replace(solved.folder / name)
        finally:
            shutil.rmtree(scratch)
        if window := _ignored_window(solved.skeleton):
            _limit_context(solved.folder / "genai_config.json", window)
        copy_assets(source, solved.folder, only_terms=True)

    def read_back(self, solved: SolvedModel, device: torch.device) -> Source:
        return CheckedWeights(solved)

"""One GGUF file, with a Modelfile for Ollama."""

import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from functools import partial

import gguf
import torch
from torch import Tensor

from ptq.export.exporter import FOLDER, SERVE_IT, TRY_IT, Exporter, MisfitError, Runtime, copy_assets
from ptq.export.gguf.conversion import general_metadata, listed_layout
from ptq.export.gguf.gguf_source import GgufSource
from ptq.export.gguf.mixes import choose_mix, plan_mix
from ptq.export.gguf.ollama import MODELFILE, ollama_settings
from ptq.export.gguf.placement import EMBEDDING, Layout, stored_shapes, to_metadata
from ptq.export.gguf.reader import GgufFile
from ptq.export.gguf.template import template_layout
from ptq.export.gguf.tokenizer import chat_metadata, describe_tokenizer
from ptq.export.gguf.writing import bytes_besides_parameters, write_gguf
from ptq.export.repacking import cast_scales
from ptq.export.shards import BLOCKS_SUFFIX, SolvedModel, index_shards
from ptq.formats.gguf_blocks import pack_blocks
from ptq.formats.gguf_types import GGUF_MIXES, GGUF_TYPES, SUPER_BLOCK, gguf_type_of
from ptq.formats.grid import QuantizedLayer, QuantizedTensor, expand_to_groups
from ptq.formats.scales import ScaleCodec, scale_codec
from ptq.formats.scheme import Element, Scheme, Schemes
from ptq.layers.layer_plan import LayerPlan, Readers, join_overlapping
from ptq.model.skeleton import Skeleton
from ptq.recipe import Recipe
from ptq.sources.source import Source
from ptq.sources.weight_files import read_tensors
from ptq.util.files import write_text
from ptq.util.messages import Notes, PtqError
from ptq.util.numbers import examples

BLOCK_SIZE = 32
# By the element, and whether it is symmetric.
SAME_CODES = {
    ("int4", True): "q4_0",
    ("int4", False): "q4_1",
    ("int5", True): "q5_0",
    ("int5", False): "q5_1",
    ("int8", True): "q8_0",
}
NEAREST_MIX = {1: "q2_k", 2: "q2_k", 3: "q3_k_m", 4: "q4_k_m", 5: "q5_k_m", 6: "q6_k", 8: "q8_0"}
# What a target chooses among: at each size, the most accurate type.
TARGET_TYPES = ("q2_k", "q3_k", "iq4_xs", "q4_k", "q5_k", "q6_k", "q8_0")
TARGET_TYPES_WITHOUT_SUPER_BLOCKS = ("iq4_nl", "q4_1", "q5_0", "q5_1", "q8_0")
ACTIVATIONS = "llama.cpp also rounds the activations to 8 bits, which loses a little more than ptq measures."


def _same_codes(scheme: Scheme) -> str | None:
    return SAME_CODES.get((scheme.weights.element.name, scheme.weights.symmetric))


def gguf_scheme(scheme: Scheme, columns: int) -> Scheme:
    grid = scheme.weights
    if grid.element.is_gguf:
        return scheme
    name = _same_codes(scheme)
    if name is None or scheme.activations or grid.columns_per_scale(columns) % BLOCK_SIZE:
        reason = f"No GGUF type has the codes of {scheme}"
        raise MisfitError(reason, f"--weights {NEAREST_MIX[grid.element.bits]}")
    return GGUF_TYPES[name].scheme


def as_blocks(name: str, layer: QuantizedLayer) -> Tensor:
    """A larger group goes as several blocks with one scale."""
    weight = layer.weight
    rows, columns = weight.codes.shape

    def by_block(table: Tensor) -> Tensor:
        return expand_to_groups(table.float(), weight.grid, rows, columns, BLOCK_SIZE)

    scales = by_block(cast_scales(name, weight.scales, torch.float16))
    zeros = None if weight.zeros is None else by_block(weight.zeros)
    return pack_blocks(QuantizedTensor(gguf_scheme(layer.scheme, columns).weights, weight.codes, scales, zeros))


def _layout_with_tokenizer(skeleton: Skeleton) -> Layout:
    layout = listed_layout(skeleton)
    embedding = next(placement for placement in layout.placements if placement.name == EMBEDDING)
    general = general_metadata(skeleton.source, layout)
    metadata, conditions = describe_tokenizer(skeleton.source, embedding.shape[0], general["general.name"].value)
    metadata |= to_metadata({f"{layout.architecture}.vocab_size": embedding.shape[0]})
    return replace(layout, metadata=general | layout.metadata | metadata, conditions=layout.conditions + conditions)


def _templates_layout(skeleton: Skeleton, template: str) -> Layout:
    """How to chat and when to stop are the model's own, as a fine-tune may change those alone."""
    layout = template_layout(skeleton, template)
    if "tokenizer.ggml.tokens" not in layout.metadata:
        return layout
    tokens = layout.metadata["tokenizer.ggml.tokens"].value
    return replace(layout, metadata=layout.metadata | chat_metadata(skeleton.source, len(tokens)))


class Gguf(Exporter):
    def __init__(self, skeleton: Skeleton, recipe: Recipe) -> None:
        super().__init__(skeleton, recipe)
        if not skeleton.is_language_model:
            raise PtqError(f"ptq writes GGUF files of language models, and this is a {type(skeleton.model).__name__}.")
        self.mix = choose_mix(recipe)
        template = recipe.gguf_template
        self.layout = _templates_layout(skeleton, template) if template else _layout_with_tokenizer(skeleton)
        self.ollama = ollama_settings(skeleton.source)
        placed = self.layout.parameters
        in_blocks = [name for name, _ in skeleton.blocks.named_parameters(prefix=skeleton.blocks_name)]
        if unplaced := [name for name in in_blocks if name not in placed]:
            self.scaling_obstacle = f"the template's form of {examples(unplaced)} could not follow it"

    @classmethod
    def for_checkpoint(cls, skeleton: Skeleton, recipe: Recipe, schemes: Schemes) -> "Gguf":
        exporter = cls(skeleton, recipe)
        types = set(map(_same_codes, schemes.values()))
        exporter.mix = types.pop() if len(types) == 1 else None
        return exporter

    @property
    def model_file(self) -> str:  # type: ignore[override]
        return f"model-{self.mix.upper() if self.mix else 'mixed'}.gguf"

    def plan_layers(self, notes: Notes) -> LayerPlan:
        return plan_mix(self.skeleton, self.recipe, self.mix, self.layout, notes)

    def check(self, layers: LayerPlan) -> None:
        types = {name: gguf_scheme(scheme, layers.shapes[name][1]) for name, scheme in layers.schemes.items()}
        if layers.has_kv_scales:
            raise MisfitError("GGUF has no place for the scales of --kv-cache")
        for placement in self.layout.placements:
            if len({types.get(layer) for layer in placement.layers}) > 1:
                raise MisfitError(f"GGUF stacks {examples(placement.layers)}, so they must be treated alike")

    def describe(self, layers: LayerPlan) -> str:
        return f"GGUF {self.mix.upper()} weights" if self.mix else "mixed GGUF weights"

    def more_bits(self, element: Element) -> str | None:
        return next((f"--weights {mix}" for bits, mix in NEAREST_MIX.items() if bits > element.bits), None)

    def scale_codec(self, element: Element) -> ScaleCodec:
        return scale_codec(element)

    def scheme_sets(self, names: Iterable[str], readers: Readers = ()) -> list[list[str]]:
        return join_overlapping([[name] for name in names], [placement.layers for placement in self.layout.placements])

    def target_options(self, default: Scheme, columns: int) -> list[Scheme]:
        names = TARGET_TYPES_WITHOUT_SUPER_BLOCKS if columns % SUPER_BLOCK else TARGET_TYPES
        return [GGUF_TYPES[name].scheme for name in names]

    def layer_bits(self, scheme: Scheme, shape: tuple[int, int]) -> int:
        rows, columns = shape
        return 8 * rows * gguf_type_of(scheme).row_bytes(columns)

    def unquantized_bytes(self) -> dict[str, int]:
        shapes = stored_shapes(self.skeleton)
        return {
            self.skeleton.keys[name]: math.prod(shapes[name]) * placement.dtype.itemsize
            for placement in self.layout.placements
            for name in placement.parameters
        }

    def header_bytes(self, layers: LayerPlan) -> int:
        return bytes_besides_parameters(self.layout)

    def runtimes(self, layers: LayerPlan) -> list[Runtime]:
        model = f"{FOLDER}/{self.model_file}"
        commands = [(TRY_IT, ["llama-cli", "-m", model]), (SERVE_IT, ["llama-server", "-m", model])]
        create = [("In Ollama", ["ollama", "create", "my-model", "-f", f"{FOLDER}/{MODELFILE}"])]
        _, obstacle, conditions = self.ollama
        return [
            Runtime("llama.cpp", "llama.cpp", conditions=[*self.layout.conditions, ACTIVATIONS], commands=commands),
            Runtime("ollama", "Ollama", "imports it through the Modelfile", obstacle, conditions, create),
        ]

    def _file_type(self, schemes: Schemes) -> int:
        """Under a target, that of the first mix of the commonest type."""
        ((commonest, _),) = Counter(scheme.weights.element.name for scheme in schemes.values()).most_common(1)
        mix = self.mix or next(mix for mix in GGUF_MIXES if mix.startswith(commonest))
        return int(gguf.LlamaFileType[f"MOSTLY_{mix.upper()}"])

    def write(self, solved: SolvedModel) -> None:
        skeleton = solved.skeleton
        schemes = {name: gguf_scheme(scheme, solved.shape_of(name)[1]) for name, scheme in solved.schemes.items()}
        if solved.checkpoint:
            read_stored = solved.checkpoint.read
        else:  # GGUF's types have no config under which the shards could be a checkpoint
            read_stored = partial(read_tensors, index_shards(solved.folder, skeleton)[0])

        def read(parameter: str) -> Tensor:
            layer = parameter.removesuffix(".weight")
            if layer in schemes and solved.checkpoint:
                return as_blocks(layer, solved.read_layer(layer))
            if layer in schemes:
                (blocks,) = read_stored([f"{skeleton.stored_name(layer)}.{BLOCKS_SUFFIX}"]).values()
                return blocks
            (values,) = read_stored([skeleton.keys[parameter]]).values()
            return skeleton.oriented(parameter, values)

        extra = {
            "general.file_type": self._file_type(schemes),
            "general.quantization_version": gguf.GGML_QUANT_VERSION,
        }
        write_gguf(solved.folder / self.model_file, self.layout, to_metadata(extra), schemes, read)
        if not self.ollama.obstacle:
            write_text(solved.folder / MODELFILE, f"FROM ./{self.model_file}\n{self.ollama.instructions}")
        copy_assets(skeleton.source, solved.folder, only_terms=True)

    def read_back(self, solved: SolvedModel, device: torch.device) -> Source:
        return GgufSource(GgufFile(solved.folder / self.model_file), solved.skeleton, self.layout, device)

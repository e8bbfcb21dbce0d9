"""One GGUF file, with a Modelfile for Ollama."""

import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from functools import partial

import gguf
import torch
from torch import Tensor

from ptq.export.exporter import Exporter, copy_assets
from ptq.export.fused_layers import Readers, join_overlapping
from ptq.export.gguf.conversion import listed_layout
from ptq.export.gguf.file import GgufFile
from ptq.export.gguf.general import general_metadata
from ptq.export.gguf.layout import EMBEDDING, Layout, stored_shapes, to_metadata
from ptq.export.gguf.ollama import MODELFILE, ollama_settings
from ptq.export.gguf.repacking import as_blocks, gguf_scheme
from ptq.export.gguf.source import GgufSource
from ptq.export.gguf.template import template_layout
from ptq.export.gguf.tokenizer import chat_metadata, describe_tokenizer
from ptq.export.gguf.writing import bytes_besides_parameters, write_gguf
from ptq.export.repacking import MisfitError
from ptq.export.shards import BLOCKS_SUFFIX, Schemes, SolvedModel, index_shards
from ptq.formats.gguf_types import GGUF_MIXES, GGUF_TYPES, SUPER_BLOCK, gguf_file_name, gguf_type_of
from ptq.formats.grid import QuantSpec
from ptq.formats.scales import scale_codec
from ptq.formats.scheme import Scheme
from ptq.formats.shapes import Shapes
from ptq.model.skeleton import Skeleton
from ptq.sources.source import Source
from ptq.sources.weight_files import read_tensors
from ptq.util.files import write_text
from ptq.util.text import examples

# What a target chooses among: at each size, the most accurate type.
TARGET_TYPES = ("q2_k", "q3_k", "iq4_xs", "q4_k", "q5_k", "q6_k", "q8_0")
TARGET_TYPES_WITHOUT_SUPER_BLOCKS = ("iq4_nl", "q4_1", "q5_0", "q5_1", "q8_0")
ACTIVATIONS = "llama.cpp also rounds the activations to 8 bits, which loses a little more than ptq measures."


def _layout_with_tokenizer(skeleton: Skeleton) -> Layout:
    layout = listed_layout(skeleton)
    embedding = next(placement for placement in layout.placements if placement.name == EMBEDDING)
    general = general_metadata(skeleton.source, layout)
    metadata, conditions = describe_tokenizer(skeleton.source, embedding.shape[0], general["general.name"].value)
    return replace(layout, metadata=general | layout.metadata | metadata, conditions=layout.conditions + conditions)


def _templates_layout(skeleton: Skeleton, template: str) -> Layout:
    """How to chat and when to stop are the model's own, as a fine-tune may change those alone."""
    layout = template_layout(skeleton, template)
    if "tokenizer.ggml.tokens" not in layout.metadata:
        return layout
    tokens = layout.metadata["tokenizer.ggml.tokens"].value
    return replace(layout, metadata=layout.metadata | chat_metadata(skeleton.source, len(tokens)))


class Gguf(Exporter):
    name = "gguf"
    publishes_shards = False

    def __init__(self, skeleton: Skeleton, mix: str | None, template: str | None) -> None:
        """`mix` is None under a target, and for a finished checkpoint of several types."""
        self.layout = _templates_layout(skeleton, template) if template else _layout_with_tokenizer(skeleton)
        self.ollama = ollama_settings(skeleton.source)
        self.mix = mix
        self.model_file: str = gguf_file_name(mix)
        placed = self.layout.parameters
        in_blocks = [name for name, _ in skeleton.blocks.named_parameters(prefix=skeleton.blocks_name)]
        if unplaced := [name for name in in_blocks if name not in placed]:
            self.scaling_obstacle = f"the template's form of {examples(unplaced)} could not follow it"

    def check_scheme(self, scheme: Scheme) -> None:
        """A plan offers only GGUF's own. Those of a checkpoint are checked with their layers."""

    def check_model(self, schemes: Schemes, shapes: Shapes, has_kv_scales: bool) -> None:
        types = {name: gguf_scheme(scheme, shapes[name][1]) for name, scheme in schemes.items()}
        if has_kv_scales:
            raise MisfitError("GGUF has no place for the scales of --kv-cache", "")
        for placement in self.layout.placements:
            if len({types.get(layer) for layer in placement.layers}) > 1:
                raise MisfitError(f"GGUF stacks {examples(placement.layers)}, so they must be treated alike", "")

    def quant_spec(self, scheme: Scheme, dtype: torch.dtype) -> QuantSpec:
        grid = scheme.weights
        has_longer_side = grid.symmetric and grid.element.lowest != -grid.element.highest
        return QuantSpec(grid, scale_codec(grid.element), signed_scales=has_longer_side)

    def scheme_sets(self, skeleton: Skeleton, names: Iterable[str], readers: Readers = ()) -> list[list[str]]:
        return join_overlapping([[name] for name in names], [placement.layers for placement in self.layout.placements])

    def target_options(self, default: Scheme, columns: int) -> list[Scheme]:
        names = TARGET_TYPES_WITHOUT_SUPER_BLOCKS if columns % SUPER_BLOCK else TARGET_TYPES
        return [GGUF_TYPES[name].scheme for name in names]

    def layer_bits(self, scheme: Scheme, shape: tuple[int, int], dtype: torch.dtype) -> int:
        return 8 * self.layer_bytes(scheme, shape, dtype)

    def layer_bytes(self, scheme: Scheme, shape: tuple[int, int], dtype: torch.dtype) -> int:
        rows, columns = shape
        return rows * gguf_type_of(scheme).row_bytes(columns)

    def unquantized_bytes(self, skeleton: Skeleton) -> dict[str, int]:
        shapes = stored_shapes(skeleton)
        return {
            skeleton.keys[name]: math.prod(shapes[name]) * placement.dtype.itemsize
            for placement in self.layout.placements
            for name in placement.parameters
        }

    def header_bytes(self, skeleton: Skeleton, shapes: Shapes) -> int:
        return bytes_besides_parameters(self.layout)

    def obstacles(
        self, skeleton: Skeleton, schemes: Schemes, shapes: Shapes, has_kv_scales: bool
    ) -> dict[str, str | None]:
        return {"llama.cpp": None, "ollama": self.ollama.obstacle}

    def conditions(self, skeleton: Skeleton, schemes: Schemes) -> dict[str, list[str]]:
        return {"llama.cpp": [*self.layout.conditions, ACTIVATIONS], "ollama": self.ollama.conditions}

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

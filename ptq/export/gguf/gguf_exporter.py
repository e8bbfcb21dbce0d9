"""A GGUF file, with any tower beside it, and a Modelfile for Ollama."""

import shutil
from collections import Counter
from collections.abc import Iterable
from pathlib import Path

import gguf
import torch

from ptq.export.exporter import FOLDER, SERVE_IT, TRY_IT, Exporter, MisfitError, Runtime, copy_assets
from ptq.export.gguf.contents import BLOCK_SIZE, NEAREST_MIX, gguf_scheme, same_codes, tensor_content
from ptq.export.gguf.converter import Converter, ConverterError, converter_for, find_checkout
from ptq.export.gguf.gguf_layers import choose_mix, finer_late_types, plan_mix, type_options
from ptq.export.gguf.gguf_source import GgufSource
from ptq.export.gguf.layouts import checked_in_llama_cpp, find_layout
from ptq.export.gguf.ollama import MODELFILE, ollama_settings
from ptq.export.gguf.placement import Placement, to_metadata
from ptq.export.gguf.reader import GgufFile
from ptq.export.gguf.writing import FIXED_BYTES, Types, bytes_besides_parameters, parts_of, tensor_bytes, write_gguf
from ptq.export.serving import Overhead, llama_cpp_overhead
from ptq.export.shards import SolvedModel
from ptq.formats.file_names import TOWER_FILE, split_names, unsplit_name
from ptq.formats.gguf_types import GGUF_MIXES, gguf_type_of
from ptq.formats.scales import ScaleCodec, scale_codec
from ptq.formats.scheme import Element, Scheme, Schemes
from ptq.layers.layer_plan import LayerPlan, Readers, join_overlapping
from ptq.model.skeleton import Skeleton
from ptq.recipe import Recipe
from ptq.sources.source import Source
from ptq.util.devices import choose_device
from ptq.util.files import write_text
from ptq.util.messages import Notes, PtqError
from ptq.util.numbers import ceil_div, examples

ACTIVATIONS = "llama.cpp also rounds the activations to 8 bits, which loses a little more than ptq measures."
DRAFTING = "llama.cpp drafts with its multi-token-prediction layer under --spec-type draft-mtp."


def _moves_whole_blocks(placement: Placement) -> bool:
    if placement.columns is None:
        return not placement.is_transposed
    blocks = placement.columns.view(-1, BLOCK_SIZE)
    return torch.equal(blocks, blocks[:, :1] // BLOCK_SIZE * BLOCK_SIZE + torch.arange(BLOCK_SIZE))


class Gguf(Exporter):
    reads_kept_matrices_itself = True

    def __init__(self, skeleton: Skeleton, recipe: Recipe) -> None:
        super().__init__(skeleton, recipe)
        if not skeleton.is_language_model:
            raise PtqError(f"ptq writes GGUF files of language models, and this is a {type(skeleton.model).__name__}.")
        self.mix = choose_mix(recipe)
        self.layout = checked_in_llama_cpp(find_layout(skeleton, recipe.gguf_template, recipe.llama_cpp))
        if recipe.rotate and (self.layout.converter or self._drafts):
            raise PtqError("--rotate would mix the channels of tensors that ptq only copies here. Leave it out.")
        self.late_types: Types = {}
        self.mix_bytes: int | None = None  # of the tensors in llama-quantize's file
        self.part_count = 1  # which is known for certain only once the types are
        self.tower: Converter | None = None
        self.ollama = ollama_settings(skeleton.source)
        placed = self.layout.parameters
        in_blocks = [name for name, _ in skeleton.block_parameters()]
        if unplaced := [name for name in in_blocks if name not in placed]:
            self.scaling_obstacle = f"the template's form of {examples(unplaced)} could not follow it"

    @classmethod
    def for_checkpoint(cls, skeleton: Skeleton, recipe: Recipe, schemes: Schemes) -> "Gguf":
        exporter = cls(skeleton, recipe)
        types = set(map(same_codes, schemes.values()))
        exporter.mix = types.pop() if len(types) == 1 else None
        return exporter

    @property
    def _drafts(self) -> bool:
        layers = self.layout.metadata.get(f"{self.layout.architecture}.nextn_predict_layers")
        return bool(layers and layers.value)

    @property
    def _whole_file(self) -> str:
        return f"{self.recipe.name or 'model'}-{self.mix.upper() if self.mix else 'mixed'}.gguf"

    @property
    def model_file(self) -> str:  # type: ignore[override]
        return split_names(self._whole_file, self.part_count)[0]

    def _types(self, schemes: Schemes, late_types: Types) -> Types:
        solved = {each.name: schemes[each.layers[0]] for each in self.layout.placements if each.layers[0] in schemes}
        return {**late_types, **{name: scheme.weights.element.name for name, scheme in solved.items()}}

    def _tensor_bytes(self, types: Types) -> int:
        return sum(tensor_bytes(self.layout, name, types) for name in self.layout.tensors)

    def _convert_tower(self, notes: Notes) -> None:
        alone = "The result holds the language model alone"
        checkout = find_checkout(self.recipe.llama_cpp)
        if checkout is None or self.recipe.rotate:
            remedy = (
                "as it is rotated"
                if self.recipe.rotate
                else "unless --llama-cpp names a checkout that converts its tower"
            )
            notes.add(f"{alone}, {remedy}.", for_readers=True)
            return
        converter = converter_for(checkout, self.skeleton)
        try:
            converter.tower(TOWER_FILE)
            self.tower = converter
        except ConverterError as error:
            notes.add(f"{alone}, since {error}", for_readers=True)

    def plan_layers(self, notes: Notes) -> LayerPlan:
        layers, self.late_types = plan_mix(self.skeleton, self.recipe, self.mix, self.layout, notes)
        types = self._types(layers.schemes, self.late_types)
        self.part_count = len(parts_of(self.layout, types, self.shard_limit))
        if self.mix:
            self.mix_bytes = self._tensor_bytes(types)
        else:
            self.late_types = finer_late_types(self.layout, self.late_types)
        if self.skeleton.is_multimodal:
            self._convert_tower(notes)
        return layers

    def reserved_bytes(self) -> int:
        finer = finer_late_types(self.layout, self.late_types)
        return self._tensor_bytes(finer) - self._tensor_bytes(self.late_types)

    def check(self, layers: LayerPlan) -> None:
        types = {name: gguf_scheme(scheme, layers.shapes[name][1]) for name, scheme in layers.schemes.items()}
        if layers.has_kv_scales:
            raise MisfitError("GGUF has no place for the scales of --kv-cache")
        for placement in self.layout.placements:
            if len({types.get(layer) for layer in placement.layers}) > 1:
                raise MisfitError(f"GGUF stacks {examples(placement.layers)}, so they must be treated alike")
            scheme = layers.schemes.get(placement.layers[0])
            if scheme and not scheme.weights.element.is_gguf and not _moves_whole_blocks(placement):
                raise MisfitError(f"GGUF stores {placement.layers[0]} with its blocks along other weights")

    def describe(self, layers: LayerPlan) -> str:
        return f"GGUF {self.mix.upper()} weights" if self.mix else "mixed GGUF weights"

    def more_bits(self, element: Element) -> str | None:
        return next((f"--weights {mix}" for bits, mix in NEAREST_MIX.items() if bits > element.bits), None)

    def scale_codec(self, element: Element) -> ScaleCodec:
        return scale_codec(element)

    def scheme_sets(self, names: Iterable[str], readers: Readers = ()) -> list[list[str]]:
        return join_overlapping([[name] for name in names], [placement.layers for placement in self.layout.placements])

    def target_options(self, default: Scheme, columns: int) -> list[Scheme]:
        return [kind.scheme for kind in type_options(self.mix, columns, self.recipe.calibrator)]

    def layer_bits(self, scheme: Scheme, shape: tuple[int, int]) -> int:
        rows, columns = shape
        return 8 * rows * gguf_type_of(scheme).row_bytes(columns)

    def unquantized_bytes(self) -> dict[str, int]:
        sizes: Counter[str] = Counter()
        for placement in self.layout.placements:
            share = ceil_div(tensor_bytes(self.layout, placement.name, self.late_types), len(placement.parameters))
            sizes.update({self.skeleton.keys.get(name, name): share for name in placement.parameters})
        return sizes

    def header_bytes(self, layers: LayerPlan) -> int:
        return bytes_besides_parameters(self.layout, self.late_types) + FIXED_BYTES * (self.part_count - 1)

    def serving_overhead(self, context: int) -> Overhead:
        has_windows = f"{self.layout.architecture}.attention.sliding_window" in self.layout.metadata
        has_windows = has_windows and self.layout.architecture != "phi3"  # whose window llama.cpp ignores
        cache, working = llama_cpp_overhead(self.skeleton, context, has_windows)
        tower = (self.tower.folder / TOWER_FILE).stat().st_size if self.tower else 0
        return Overhead(cache, working + tower)

    def _ollama_obstacle(self) -> str | None:
        return "it imports no file in parts" if self.part_count > 1 else self.ollama.obstacle

    def runtimes(self, layers: LayerPlan) -> list[Runtime]:
        files = ["-m", f"{FOLDER}/{self.model_file}", *(["--mmproj", f"{FOLDER}/{TOWER_FILE}"] if self.tower else [])]
        # Each of a server's slots has a window and a recurrent state of its own.
        flags = [*files, "-c", str(self.context), "-np", "1"] if self.recipe.context else files
        commands = [(TRY_IT, ["llama-cli", *flags]), (SERVE_IT, ["llama-server", *flags])]
        create = [("In Ollama", ["ollama", "create", "my-model", "-f", f"{FOLDER}/{MODELFILE}"])]
        obstacle = self._ollama_obstacle()
        conditions = [*self.ollama.conditions, *(["Ollama gets the language model alone."] if self.tower else [])]
        remarks = [*self.layout.conditions, *([DRAFTING] if self._drafts else [])]
        rounding = [] if all(scheme.weights.element.is_half for scheme in layers.schemes.values()) else [ACTIVATIONS]
        return [
            Runtime("llama.cpp", "llama.cpp", conditions=[*remarks, *rounding], commands=commands),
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
        late_types = finer_late_types(self.layout, self.late_types)
        if self.mix_bytes and self._tensor_bytes(self._types(schemes, late_types)) > self.mix_bytes:
            late_types = dict(self.late_types)  # as no measurement has made room for them
        content = tensor_content(solved, self.layout, late_types, choose_device(self.recipe.device))
        extra = {
            "general.file_type": self._file_type(schemes),
            "general.quantization_version": gguf.GGML_QUANT_VERSION,
        }
        for stale in solved.folder.glob("*.gguf"):  # of an interrupted run, which may have had other parts
            stale.unlink()
        types = self._types(schemes, late_types)
        path = solved.folder / self._whole_file
        self.part_count = len(write_gguf(path, self.layout, to_metadata(extra), types, content, self.shard_limit))
        if self.tower:
            shutil.copyfile(self.tower.folder / TOWER_FILE, solved.folder / TOWER_FILE)
        self.point_to(solved.folder, self.model_file)
        copy_assets(skeleton.source, solved.folder, only_terms=True)

    def point_to(self, folder: Path, model_file: str) -> None:
        if not self.ollama.obstacle and unsplit_name(model_file) == model_file:
            write_text(folder / MODELFILE, f"FROM ./{model_file}\n{self.ollama.instructions}")

    def read_back(self, solved: SolvedModel, device: torch.device) -> Source:
        return GgufSource(GgufFile(solved.folder / self.model_file), solved.skeleton, self.layout, device)

"""The interface of an output format. `formats/registry.py` leads from a format's name to its exporter."""

import shutil
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch

from ptq.export.redaction import redact_files
from ptq.export.regrouping import HEADER_ENTRY_BYTES, regroup_shards
from ptq.export.serving import Overhead, server_overhead
from ptq.export.shards import SolvedModel
from ptq.formats.compressed_config import is_refusal
from ptq.formats.file_names import MODEL_CARD, is_terms
from ptq.formats.grid import QuantSpec
from ptq.formats.scales import ScaleCodec, scale_codec
from ptq.formats.scheme import ELEMENTS, INTEGER_BIT_WIDTHS, Element, Scheme, Schemes
from ptq.layers.layer_plan import LayerPlan, Readers, fused_sets, names_head, plan_layers, with_embeddings
from ptq.layers.scheme_choice import GROUP_SIZES
from ptq.model.architecture import position_limit
from ptq.model.linears import tower_linears
from ptq.model.skeleton import Skeleton, stored_twice
from ptq.recipe import Recipe, format_of
from ptq.sources.folder import FolderSource
from ptq.sources.source import Source
from ptq.util.devices import dtype_name
from ptq.util.messages import Notes, PtqError
from ptq.util.numbers import parse_size

FOLDER = "FOLDER"  # in a command, it stands for the result's folder
TRY_IT = "Try it"
SERVE_IT = "Serve it"
SAMPLE_PROMPT = "Once upon a time"
USUAL_CONTEXT = 8192
EXTRA_TENSORS = 3  # at most, that quantizing adds to a layer, and to a block
OUTDATED_CONFIG_KEYS = ("torch_dtype", "transformers_weights", "quantization_config")


class Runtime(NamedTuple):
    """A program that reads the format, and what it makes of one result."""

    key: str  # in JSON
    name: str
    support: str = "runs it"
    obstacle: str | None = None  # why it cannot serve this result
    conditions: Sequence[str] = ()  # on the hardware that it needs, and on where it computes otherwise than ptq
    commands: Sequence[tuple[str, Sequence[str]]] = ()  # what each is for, and its words

    @property
    def sentence(self) -> str:
        return f"{self.name} cannot serve it: {self.obstacle}." if self.obstacle else f"{self.name} {self.support}."


class MisfitError(PtqError):
    """A format cannot hold a scheme. `flags` are those of a `ptq quantize` run whose result it can."""

    def __init__(self, reason: str, flags: str = "") -> None:
        super().__init__(f"{reason}. " + (f"Use {flags}." if flags else "Leave that setting out."))
        self.reason = reason
        self.flags = flags


class Exporter(ABC):
    """The defaults suit a folder of safetensors files."""

    model_file: str | None = None  # if the result is one file, and not the folder
    publishes_shards = False  # whether the work shards are part of the result
    scratch_copies = 0  # of the result, that `write` keeps on disk for a while
    bit_widths: Sequence[int] = INTEGER_BIT_WIDTHS  # of its integer weights
    fused_layers: Sequence[Sequence[str]] = ()  # that its runtimes always run as one
    is_rehearsed = False  # whether the plan first exports a small stand-in, as another program has the last word
    checks_its_files = False  # whether `write` runs them in their runtime
    takes_dtype = False  # whether --dtype is that of its files too
    takes_shard_size = True
    has_dynamic_activations = True
    holds_input_gains = False  # so that an input can be smoothed with no layer ahead of it to take the scales
    holds_tower = False  # a quantized one
    reads_kept_matrices_itself = False  # from the source, so that the work shards need no copy of them
    scaling_obstacle: str | None = None  # why no scales may be folded into norms and neighbouring layers

    def __init__(self, skeleton: Skeleton, recipe: Recipe) -> None:
        self.skeleton = skeleton
        self.recipe = recipe
        limit = position_limit(skeleton.model)
        if recipe.context and limit and recipe.context > limit:
            raise PtqError(f"This model reads at most {limit:,} tokens. Lower --context.")
        self.context = recipe.context or min(USUAL_CONTEXT, limit or USUAL_CONTEXT)
        self.name = format_of(recipe)
        self.shard_limit = parse_size("max_shard_size", recipe.max_shard_size) if recipe.max_shard_size else None
        if self.shard_limit and not self.takes_shard_size:
            raise PtqError(f"--max-shard-size does not apply to --format {self.name}. Leave it out.")
        if self.shard_limit:
            self.publishes_shards = False

    @classmethod
    def for_checkpoint(cls, skeleton: Skeleton, recipe: Recipe, schemes: Schemes) -> "Exporter":
        """For `ptq export`, whose layers are quantized already."""
        return cls(skeleton, recipe)

    @staticmethod
    def open(stored: Source) -> Source:
        """Any tool's checkpoint in this format, as one that ptq can run."""
        return stored

    # Asked by the plan, before any weight is read.

    @staticmethod
    def unties_head(skeleton: Skeleton, recipe: Recipe) -> bool:
        """Whether a head that is tied to the embeddings is stored apart from them."""
        return bool(recipe.embeddings) and names_head(skeleton, recipe)

    def plan_layers(self, notes: Notes) -> LayerPlan:
        layers = plan_layers(self.skeleton, self.recipe, self.fused_layers, notes)
        if element := self.recipe.embeddings:
            return with_embeddings(self.skeleton, layers, element, self.embedding_group_sizes(element))
        return layers

    def embedding_group_sizes(self, element: str) -> Sequence[int]:
        """Small ones at 4 bits, since no later column can make up for an error in a row that is looked up."""
        return GROUP_SIZES[-1:] if element == "int4" else GROUP_SIZES

    @abstractmethod
    def check(self, layers: LayerPlan) -> None:
        """Raise PtqError if the format cannot hold these layers."""

    def describe(self, layers: LayerPlan) -> str:
        if self.recipe.has_target:
            scheme = layers.default_scheme
            return str(scheme).replace(scheme.weights.element.name, "mixed integer", 1)
        return "; ".join(map(str, dict.fromkeys(layers.schemes.values())))

    def tag(self, layers: LayerPlan) -> str:
        """What the result's folder is named for, such as W4A16."""
        element = layers.default_scheme.weights.element
        if self.recipe.has_target:
            return "mixed"
        if element.name.startswith("int"):
            return f"W{element.bits}A{8 if layers.default_scheme.activations else 16}"
        return (layers.mix or element.name).upper()

    def more_bits(self, element: Element) -> str | None:
        """The flags for the next larger weights."""
        larger = [bits for bits in self.bit_widths if bits > element.bits]
        return f"--bits {larger[0]}" if larger and not element.is_float else None

    def scale_codec(self, element: Element) -> ScaleCodec:
        """How the format stores scales, so that the solver rounds against them."""
        return scale_codec(element, self.skeleton.stored_dtype)

    def quant_spec(self, scheme: Scheme) -> QuantSpec:
        grid = scheme.weights
        has_longer_side = grid.symmetric and grid.element.lowest != -grid.element.highest
        # Weight-only kernels multiply by whatever they are given; 8-bit ones may compare scales.
        signed_scales = has_longer_side and scheme.activations is None
        return QuantSpec(grid, self.scale_codec(grid.element), signed_scales)

    def scheme_sets(self, names: Iterable[str], readers: Readers = ()) -> list[list[str]]:
        """The layers, in sets that must share a scheme. `readers` are those of each input, where they are known."""
        return fused_sets(self.skeleton, names, self.fused_layers)

    def target_options(self, default: Scheme, columns: int) -> list[Scheme]:
        """What a target or an open mix chooses among for a layer of this input size, smallest first."""
        grids = [replace(default.weights, element=ELEMENTS[f"int{bits}"]) for bits in self.bit_widths]
        return [replace(default, weights=grid) for grid in grids]

    def reserved_bytes(self) -> int:
        """Of an open mix's size, what the format would spend on tensors that the solver does not round."""
        return 0

    @abstractmethod
    def layer_bits(self, scheme: Scheme, shape: tuple[int, int]) -> int:
        """The size of a layer's codes, scales and zero points."""

    def layer_bytes(self, scheme: Scheme, shape: tuple[int, int]) -> int:
        """The size of all of a layer's tensors, with any padding."""
        return self.layer_bits(scheme, shape) // 8

    def unquantized_bytes(self) -> dict[str, int]:
        """By key, what each tensor that the format keeps would take if it were not quantized."""
        left_out = {copy for copy, _ in stored_twice(self.skeleton)}
        return {key: header.nbytes for key, header in self.skeleton.source.headers.items() if key not in left_out}

    def header_bytes(self, layers: LayerPlan) -> int:
        """At most, what the weight files hold besides their tensors."""
        keys = self.skeleton.source.headers.keys()
        entries = len(keys) + EXTRA_TENSORS * (len(layers.shapes) + self.skeleton.depth)
        return entries * (HEADER_ENTRY_BYTES + max(map(len, keys)))

    @abstractmethod
    def runtimes(self, layers: LayerPlan) -> list[Runtime]: ...

    def serving_overhead(self, context: int) -> Overhead:
        return server_overhead(self.skeleton, context, has_fp8_cache=bool(self.recipe.kv_cache))

    def split_obstacles(self, layers: LayerPlan) -> dict[int, str | None]:
        """For some numbers of GPUs, why they cannot share the result. Empty if no runtime of the format splits one."""
        return {}

    # Called once every layer is solved.

    def export(self, solved: SolvedModel) -> None:
        """Make the format's files in `solved.folder`, fit to publish. An interrupted run calls this again."""
        self.write(solved)
        if self.shard_limit and not self.model_file:
            regroup_shards(solved.folder, self.shard_limit)
        redact_files(solved.folder)

    def point_to(self, folder: Path, model_file: str) -> None:  # noqa: B027
        """Of several model files side by side, make this the one that the folder's other files name."""

    @abstractmethod
    def write(self, solved: SolvedModel) -> None:
        """The part of `export` that is the format's own."""

    def read_back(self, solved: SolvedModel, device: torch.device) -> Source:
        """What `write` wrote, for validation on `device`."""
        return self.open(FolderSource(str(solved.folder), solved.folder, self.skeleton.source.trust_remote_code))

    def check_rehearsal(self, solved: SolvedModel) -> None:  # noqa: B027
        """Raise PtqError if the runtime computes something else from the stand-in's files."""

    def variants(self, solved: SolvedModel, written: Source) -> dict[str, Source]:
        """The written model as a runtime changes it on some hardware, by a phrase that says where and how."""
        return {}


def check_layers(exporter: Exporter, layers: LayerPlan) -> None:
    if not exporter.holds_tower and not layers.shapes.keys().isdisjoint(tower_linears(exporter.skeleton)):
        raise MisfitError(f"--format {exporter.name} has no place for a quantized tower")
    exporter.check(layers)


def config_to_write(skeleton: Skeleton) -> dict[str, Any]:
    stored = skeleton.source.config
    config = {key: value for key, value in stored.items() if key not in OUTDATED_CONFIG_KEYS and not is_refusal(value)}
    return config | {"dtype": dtype_name(skeleton.stored_dtype)}


def asset_name(source: Source, name: str) -> str:
    """The name of a source's file in the output. Its card makes room for ptq's, also where case is ignored."""
    if name.lower() == MODEL_CARD.lower():
        while name in source.assets().copied:
            name = f"original-{name}"
    return name


def copy_assets(source: Source, folder: Path, only_terms: bool = False) -> None:
    for name, path in source.assets().copied.items():
        if is_terms(name) or not only_terms:
            destination = folder / asset_name(source, name)
            destination.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(path, destination)

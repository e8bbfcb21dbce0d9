"""A checkpoint in exllamav3's EXL3 format. The work shards hold its layers as they are."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor

from ptq.export.exporter import (
    FOLDER,
    SAMPLE_PROMPT,
    TRY_IT,
    Exporter,
    MisfitError,
    Runtime,
    config_to_write,
    copy_assets,
)
from ptq.export.plugin_rules import trellis_runtime, trellis_split_obstacles
from ptq.export.repacking import write_shards
from ptq.export.shards import SolvedModel, shard_paths
from ptq.formats.exl3_layer import METHOD, RINGS, exl3_bits
from ptq.formats.grid import QuantSpec
from ptq.formats.scales import ScaleCodec
from ptq.formats.scheme import TRELLIS_BIT_WIDTHS, TRELLISES, Element, Scheme, trellis_grid, weight_count
from ptq.formats.trellis import CODEBOOK, HADAMARD, MULTIPLIERS, padded, padded_size, rate_of
from ptq.layers.layer_plan import LayerPlan, Readers, claim, ignored_modules, join_overlapping, without_ignored
from ptq.model.linears import block_linears, expert_owners, shape_of
from ptq.model.skeleton import Skeleton
from ptq.recipe import Recipe, check_no_grid_settings
from ptq.util.files import write_json
from ptq.util.messages import Notes, PtqError
from ptq.util.numbers import counted, examples

VERSION = "1.6.5"  # of exllamav3, whose files these are like
DEFAULT_BITS = 4
HEAD_BITS = 6
# exllamav3 reads these only as floats: latent attention's, its indexer's, and the gates of recurrent layers.
FLOAT_LAYERS = ("kv_b_proj", "wk", "weights_proj", "in_proj_ba", "f_a_proj", "f_b_proj", "g_a_proj", "g_b_proj")
SPLIT_LAYERS = ("qkv_proj", "gate_up_proj")  # which it reads only as separate layers


def _scheme(weights: str) -> Scheme:
    """A recipe that was written for integers gives only their bits."""
    name = weights.replace("int", "trellis")
    if name not in TRELLISES:
        raise PtqError(f"EXL3 has no {weights} weights. Give --bits, from 1 to 8.")
    return Scheme(TRELLISES[name])


def _pattern_scheme(pattern: str, settings: Mapping[str, Any]) -> Scheme:
    if settings.keys() not in ({"bits"}, {"weights"}):
        raise PtqError(f"In EXL3, {pattern} can only be given `bits`.")
    return _scheme(settings.get("weights") or f"trellis{settings['bits']}")


def _tensor_storage(headers: Mapping[str, Tensor]) -> dict[str, Any]:
    """By module. Some loaders build their layers from this."""
    modules: dict[str, dict[str, Any]] = defaultdict(lambda: {"stored_tensors": {}})
    for key, header in headers.items():
        name, _, suffix = key.rpartition(".")
        stored = {"shape": list(header.shape), "n_bytes": header.nbytes, "dtype": str(header.dtype)}
        modules[name]["stored_tensors"][key] = stored
        if suffix == RINGS:
            layout = {"quant_format": METHOD, "bits_per_weight": int(rate_of(header))}
            modules[name] |= layout | {f"{CODEBOOK}_multiplier": MULTIPLIERS[CODEBOOK]}
    return modules


def _with_padded_biases(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    biases = [key.removesuffix(RINGS) + "bias" for key in tensors if key.endswith(f".{RINGS}")]
    return tensors | {key: padded(tensors[key]).half() for key in biases if key in tensors}


class Exl3(Exporter):
    bit_widths = TRELLIS_BIT_WIDTHS
    scaling_obstacle = "a trellis has a scale of its own for each channel"

    def __init__(self, skeleton: Skeleton, recipe: Recipe) -> None:
        super().__init__(skeleton, recipe)
        if not skeleton.is_language_model:
            raise PtqError(f"EXL3 is for language models, and this is a {type(skeleton.model).__name__}.")
        check_no_grid_settings(recipe, "a trellis")
        if recipe.calibrator not in (None, "mse"):
            raise PtqError("--calibrator does not apply to a trellis, which has no ranges. Leave it out.")

    @staticmethod
    def unties_head(skeleton: Skeleton, recipe: Recipe) -> bool:
        return not ignored_modules(skeleton, recipe, [str(skeleton.head_name)])

    def _quantizable(self, notes: Notes) -> dict[str, tuple[int, int]]:
        skeleton = self.skeleton
        shapes = block_linears(skeleton)
        if skeleton.head_name and f"{skeleton.head_name}.weight" not in skeleton.shared:
            shapes[skeleton.head_name] = shape_of(skeleton.model, skeleton.head_name)
        experts = expert_owners(skeleton)
        # Padding would make a layer with few outputs larger than it was.
        small = [name for name, (rows, _) in shapes.items() if 2 * rows <= HADAMARD and name not in experts]
        left = [name for name in shapes if name in small or name.rpartition(".")[2] in FLOAT_LAYERS]
        if left:
            notes.add(
                f"{counted(len(left), 'layer')} are small, or read only as floats, and stay so: {examples(left)}."
            )
        return without_ignored(
            skeleton, self.recipe, {name: shapes[name] for name in shapes if name not in left}, notes
        )

    def plan_layers(self, notes: Notes) -> LayerPlan:
        shapes = self._quantizable(notes)
        default = _scheme(self.recipe.weights or f"trellis{DEFAULT_BITS}")
        schemes = dict.fromkeys(shapes, default)
        if (head := self.skeleton.head_name) in shapes:
            schemes[head] = Scheme(trellis_grid(max(HEAD_BITS, default.weights.element.bits)))
        unclaimed = dict(shapes)
        pattern_schemes = {}
        for pattern, settings in self.recipe.layers.items():
            pattern_schemes[pattern] = _pattern_scheme(pattern, settings)
            schemes |= dict.fromkeys(claim(self.skeleton, pattern, unclaimed), pattern_schemes[pattern])
        return LayerPlan(shapes, schemes, default, pattern_schemes=pattern_schemes, unclaimed=list(unclaimed))

    def check(self, layers: LayerPlan) -> None:
        for scheme in layers.schemes.values():
            if not scheme.weights.element.is_trellis:
                raise MisfitError(f"EXL3 holds trellises, not {scheme}", f"--bits {scheme.weights.element.bits}")
        for first, *others in self.scheme_sets(expert_owners(self.skeleton)):
            if any(layers.schemes.get(name) != layers.schemes.get(first) for name in others):
                raise MisfitError(f"In EXL3 {first} must have the same bits in all of its block's experts")
        gpus = self.recipe.tensor_parallel
        if gpus and (obstacle := self.split_obstacles(layers)[gpus]):
            raise MisfitError(f"The result could not be served on {gpus} GPUs: {obstacle}", "another --tensor-parallel")

    def describe(self, layers: LayerPlan) -> str:
        return "trellis weights of mixed bits" if self.recipe.has_target else str(layers.default_scheme)

    def tag(self, layers: LayerPlan) -> str:
        return "mixed" if self.recipe.has_target else f"{layers.default_scheme.weights.element.bits}bpw"

    def quant_spec(self, scheme: Scheme) -> QuantSpec:
        return QuantSpec(scheme.weights, self.scale_codec(scheme.weights.element))

    def scale_codec(self, element: Element) -> ScaleCodec:
        return ScaleCodec(torch.float16)

    def scheme_sets(self, names: Iterable[str], readers: Readers = ()) -> list[list[str]]:
        """One projection of a block's experts shares its bits. ptq's kernels run their gates and values as one."""
        owners = expert_owners(self.skeleton)
        sets = defaultdict(list)
        for name in names:
            sets[(owners[name], name.rpartition(".")[2]) if name in owners else name].append(name)
        return join_overlapping(list(sets.values()), [names for names in readers if names[0] in owners])

    def target_options(self, default: Scheme, columns: int) -> list[Scheme]:
        return [Scheme(grid) for grid in TRELLISES.values()]

    def layer_bits(self, scheme: Scheme, shape: tuple[int, int]) -> int:
        return exl3_bits(scheme.weights.element.bits, *shape)

    def header_bytes(self, layers: LayerPlan) -> int:
        padding = sum(padded_size(rows) - rows for rows, _ in layers.shapes.values())  # of any biases
        return super().header_bytes(layers) + torch.float16.itemsize * padding

    def runtimes(self, layers: LayerPlan) -> list[Runtime]:
        try_it = [(TRY_IT, ["ptq", "generate", FOLDER, "--prompt", SAMPLE_PROMPT])]
        fused = next((name for name in layers.schemes if name.endswith(SPLIT_LAYERS)), None)
        obstacle = f"it takes {fused.rpartition('.')[2]} only as separate layers" if fused else None
        support = "runs it, if it knows the architecture"
        return [
            Runtime("ptq", "ptq.load", "runs it packed", commands=try_it),
            Runtime("exllamav3", "exllamav3", support, obstacle),
            trellis_runtime(self.skeleton, layers, self.recipe.context),
        ]

    def split_obstacles(self, layers: LayerPlan) -> dict[int, str | None]:
        return trellis_split_obstacles(self.skeleton, layers, self.recipe.tensor_parallel)

    def _settings(self, solved: SolvedModel) -> dict[str, Any]:
        bits = {name: scheme.weights.element.bits for name, scheme in solved.schemes.items()}
        head_bits = bits.pop(str(solved.skeleton.head_name), 16)
        shapes = {name: solved.shape_of(name) for name in bits}
        mean_bits = sum(bits[name] * weight_count(shapes, [name]) for name in bits) / weight_count(shapes)
        return {
            "quant_method": METHOD,
            "version": VERSION,
            "bits": round(mean_bits, 2),
            "head_bits": head_bits,
            "codebook": CODEBOOK,
        }

    def write(self, solved: SolvedModel) -> None:
        paths = shard_paths(solved.folder, solved.skeleton)
        headers = write_shards(solved.folder, paths, lambda path: _with_padded_biases(load_file(path)))
        settings = self._settings(solved)
        copy_assets(solved.skeleton.source, solved.folder)
        write_json(solved.folder / "config.json", config_to_write(solved.skeleton) | {"quantization_config": settings})
        write_json(solved.folder / "quantization_config.json", settings | {"tensor_storage": _tensor_storage(headers)})

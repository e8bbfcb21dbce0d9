"""A checkpoint for Apple's mlx-lm. Writing one needs no MLX."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ptq.export.exporter import FOLDER, SAMPLE_PROMPT, SERVE_IT, TRY_IT, MisfitError, Runtime, config_to_write
from ptq.export.repacking import (
    RepackedSource,
    Repacker,
    Unsigned,
    alternatives,
    read_unsigned,
    write_checkpoint,
)
from ptq.export.shards import SolvedModel
from ptq.formats.packing import pack, unpack
from ptq.formats.scheme import Scheme
from ptq.layers.layer_plan import LayerPlan
from ptq.model.architecture import position_limit, rope_settings, sliding_window
from ptq.model.linears import expert_owners
from ptq.model.skeleton import Skeleton
from ptq.recipe import Recipe
from ptq.runtime.runnable import make_runnable
from ptq.scoring.figures import streamed_logits
from ptq.sources.source import Source, WrappedSource
from ptq.util.devices import CPU, dtype_name
from ptq.util.messages import PtqError, first_line

TOKENS = 48
MAX_GAP = 0.02  # of the logits; mlx-lm approximates some activation functions
EXPERT_KEY = re.compile(r"(.*)\.experts\.(\d+)\.((?:gate|up|down)_proj\.\w+)")
MLX_STACK = ".switch_mlp."
GROUP_SIZES = (32, 64, 128)  # MLX computes wrongly with 16
MAX_OFFSET_ERROR = 1 / 8  # in steps of the grid
# mlx-lm has code of its own for each architecture. With these, it gives ptq's logits in the tests.
TESTED = (
    *("cohere", "gemma", "gemma2", "gemma3_text", "granite", "llama", "mistral", "mixtral", "olmo2", "phi3", "qwen2"),
    *("qwen2_moe", "qwen3", "qwen3_moe", "stablelm", "starcoder2"),
)
# The kinds of scaling that mlx-lm applies to each of those. It ignores any other.
SCALED_ROPE = dict.fromkeys(
    ("gemma3_text", "granite", "llama", "mistral", "olmo2", "qwen2", "qwen3"), ("linear", "llama3", "yarn")
) | {"phi3": ("longrope",)}
IGNORED_ROPE_SETTINGS = {"attention_factor": None, "truncate": True}


def has_mlx_lm() -> bool:
    try:
        import_module("mlx_lm")
    except ImportError:
        return False
    return True


def check_in_mlx_lm(folder: Path, written: Source) -> None:
    import mlx.core as mx
    from mlx_lm.utils import load_model

    ours = make_runnable(written, CPU, torch.float32)
    length = min(TOKENS, position_limit(ours.skeleton.model) or TOKENS)
    tokens = torch.randint(ours.skeleton.text_config.vocab_size, (length,), generator=torch.Generator().manual_seed(0))
    expected = streamed_logits(ours, tokens)
    try:
        found = torch.from_numpy(np.array(load_model(folder)[0](mx.array([tokens.tolist()]))[0].astype(mx.float32)))
    except Exception as error:  # each architecture raises its own
        raise PtqError(f"mlx-lm cannot run it: {first_line(error)}.") from error
    gap = ((found - expected).norm(dim=-1) / expected.norm(dim=-1)).quantile(0.9)  # a router's near tie may tip
    if not gap <= MAX_GAP:
        raise PtqError(f"mlx-lm's logits differ from ptq's by {gap:.0%}.")


def _group_size(scheme: Scheme, columns: int) -> int:
    """A larger group goes as several with one scale."""
    return math.gcd(scheme.weights.columns_per_scale(columns), GROUP_SIZES[-1])


def _aliases(skeleton: Skeleton) -> dict[str, Any]:
    """transformers saves some settings under other names than mlx-lm reads."""
    stored = skeleton.source.config
    return {alias: stored[name] for alias, name in skeleton.model.config.attribute_map.items() if name in stored}


def _rope_settings(config: dict[str, Any]) -> dict[str, Any]:
    """mlx-lm looks for them under their older names, and would silently take its defaults."""
    rope = dict(config.get("rope_parameters") or {})
    settings = {}
    if "sliding_attention" in rope:
        settings["rope_local_base_freq"] = rope["sliding_attention"]["rope_theta"]
    rope = dict(rope.get("full_attention", rope))
    settings |= {key: rope.pop(key) for key in ("rope_theta", "partial_rotary_factor") if key in rope}
    if rope.get("rope_type", "default") != "default":
        settings["rope_scaling"] = rope | {"type": rope["rope_type"]}
    return settings


def _claimed_context(skeleton: Skeleton) -> int | None:
    """The sliding window, where mlx-lm ignores it. Within that, it makes no difference."""
    model_type = skeleton.model.config.model_type
    return sliding_window(skeleton.text_config) if model_type in TESTED and model_type != "gemma3_text" else None


def _with_long_factors(config: dict[str, Any]) -> dict[str, Any]:
    """mlx-lm takes those for any text, so the file says so, and validation scores what it will compute."""
    ropes = {
        key: config[key] for key in ("rope_parameters", "rope_scaling") if "long_factor" in (config.get(key) or {})
    }
    return config | {key: rope | {"short_factor": rope["long_factor"]} for key, rope in ropes.items()}


def _settings(skeleton: Skeleton) -> dict[str, Any]:
    """Of config.json, besides the quantization."""
    stored = _with_long_factors(config_to_write(skeleton))
    settings = stored | _aliases(skeleton) | _rope_settings(stored)
    if context := _claimed_context(skeleton):
        settings["max_position_embeddings"] = context
    layer_types = getattr(skeleton.model.config, "layer_types", None) or []
    if skeleton.model.config.model_type == "gemma3_text" and "full_attention" in layer_types:
        settings["sliding_window_pattern"] = layer_types.index("full_attention") + 1
    return settings


def _check_rope(skeleton: Skeleton) -> None:
    model_type = skeleton.model.config.model_type
    rope = rope_settings(skeleton.text_config)
    kind = rope.get("rope_type", "default")
    is_ignored = kind != "default" and kind not in SCALED_ROPE.get(model_type, ())
    own_settings = [name for name, usual in IGNORED_ROPE_SETTINGS.items() if rope.get(name) not in (None, usual)]
    if model_type in TESTED and (is_ignored or own_settings):
        what = f"{kind} rope scaling" if is_ignored else f"rope's {own_settings[0]}"
        raise PtqError(f"mlx-lm would ignore this {model_type} model's {what}. Choose another --format.")


def encode_mlx(weight: Unsigned) -> dict[str, Tensor]:
    return {
        "weight": pack(weight.codes, weight.bits).view(torch.uint32),
        "scales": weight.scales,
        "biases": (-weight.scales.float() * weight.zeros).to(weight.scales.dtype),
    }


def stack_experts(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """As mlx-lm has them. It stacks experts of other names itself."""
    others = {}
    stacks: dict[str, dict[int, Tensor]] = defaultdict(dict)
    for key, tensor in tensors.items():
        if match := EXPERT_KEY.fullmatch(key):
            stacks[match[1] + MLX_STACK + match[3]][int(match[2])] = tensor
        else:
            others[key] = tensor
    return others | {key: torch.stack([stack[index] for index in sorted(stack)]) for key, stack in stacks.items()}


class _Unstacked(WrappedSource):
    """MLX's stacks of experts, under a key for each."""

    def __init__(self, inner: Source) -> None:
        super().__init__(inner)
        self.places = {
            key.replace(MLX_STACK, f".experts.{index}."): (key, index)
            for key, header in inner.headers.items()
            if MLX_STACK in key
            for index in range(len(header))
        }
        self.headers = {key: header for key, header in inner.headers.items() if MLX_STACK not in key}
        self.headers |= {key: inner.headers[stack][index] for key, (stack, index) in self.places.items()}

    def read(self, keys: Iterable[str]) -> dict[str, Tensor]:
        places = {key: self.places.get(key, (key, ...)) for key in keys}
        stored = self.inner.read({key for key, _ in places.values()})
        return {key: stored[stack][index] for key, (stack, index) in places.items()}


class _MlxSource(RepackedSource):
    suffixes = ("weight", "scales", "biases")

    def _bits(self, layer: str) -> int:
        own = self.settings.get(re.sub(r"\.experts\.\d+\.", MLX_STACK, layer))
        bits = (own if isinstance(own, dict) else self.settings).get("bits")
        if type(bits) is not int or not 1 <= bits <= 8:
            raise self.unreadable(f"its config gives {layer} no bits from 1 to 8")
        return bits

    def shape(self, layer: str, headers: Mapping[str, Tensor]) -> tuple[int, int]:
        return len(headers["weight"]), 32 * headers["weight"].shape[1] // self._bits(layer)

    def dequantize(self, layer: str, tensors: Mapping[str, Tensor]) -> Tensor:
        _, columns = self.shape(layer, tensors)
        codes = unpack(tensors["weight"].view(torch.int32), self._bits(layer), columns)
        groups = codes.unflatten(1, (tensors["scales"].shape[1], -1))
        return (groups * tensors["scales"].float()[..., None] + tensors["biases"].float()[..., None]).flatten(1)


class Mlx(Repacker):
    title = "MLX"
    holds_embeddings = True

    def __init__(self, skeleton: Skeleton, recipe: Recipe) -> None:
        super().__init__(skeleton, recipe)
        model_type = skeleton.model.config.model_type
        if skeleton.transposed or skeleton.foreign_experts:
            raise PtqError(f"mlx-lm cannot load {skeleton.text_config.model_type}'s layers as ptq quantizes them.")
        _check_rope(skeleton)
        self.is_rehearsed = has_mlx_lm()
        if model_type not in TESTED and not self.is_rehearsed:
            raise PtqError(f"ptq must try a {model_type} model in mlx-lm first. Run `pip install 'mlx[cpu]' mlx-lm`.")

    @staticmethod
    def open(stored: Source) -> Source:
        return _MlxSource(_Unstacked(stored), stored.config["quantization"], "mode", ("affine",))

    def embedding_group_sizes(self, element: str) -> Sequence[int]:
        return 64, 32  # each of its groups has an offset too

    def _holds_offsets(self, scheme: Scheme) -> bool:
        """An offset is a zero point times a scale, rounded to the model's dtype."""
        error = 2**scheme.weights.element.bits * torch.finfo(self.skeleton.stored_dtype).eps / 2
        return scheme.weights.symmetric or error <= MAX_OFFSET_ERROR

    def check(self, layers: LayerPlan) -> None:
        super().check(layers)
        for name, (_, columns) in layers.shapes.items():
            scheme = layers.schemes[name]
            if not self._holds_offsets(scheme):
                bits = scheme.weights.element.bits
                offsets = f"MLX's {dtype_name(self.skeleton.stored_dtype)} offsets"
                raise MisfitError(f"{offsets} are too coarse for {bits}-bit zero points", f"--bits {bits} --sym")
            if _group_size(scheme, columns) not in GROUP_SIZES:
                reason = f"MLX takes groups of {alternatives(GROUP_SIZES)}, which {name} does not have"
                raise MisfitError(reason, f"--ignore {name}" if columns % GROUP_SIZES[0] else "--group-size 32")
        if len({layers.schemes.get(name) for name in expert_owners(self.skeleton)}) > 1:
            raise MisfitError("In MLX all experts must have one scheme", "--bits 4")

    def target_options(self, default: Scheme, columns: int) -> list[Scheme]:
        if expert_owners(self.skeleton):
            raise PtqError("In MLX all experts must have one scheme, and a target mixes them. Give --bits instead.")
        return list(filter(self._holds_offsets, super().target_options(default, columns)))

    def layer_bits(self, scheme: Scheme, shape: tuple[int, int]) -> int:
        groups = math.prod(shape) // _group_size(scheme, shape[1])
        return math.prod(shape) * scheme.weights.element.bits + groups * 2 * 8 * self.skeleton.stored_dtype.itemsize

    def runtimes(self, layers: LayerPlan) -> list[Runtime]:
        conditions = []
        if context := _claimed_context(self.skeleton):
            conditions.append(f"The file claims a context of {context:,} tokens, as mlx-lm ignores its sliding window.")
        if "long_factor" in rope_settings(self.skeleton.text_config):
            conditions.append("mlx-lm takes the long rope factors for any text, as validation does.")
        commands = [
            (TRY_IT, ["mlx_lm.generate", "--model", FOLDER, "--prompt", SAMPLE_PROMPT]),
            (SERVE_IT, ["mlx_lm.server", "--model", FOLDER]),
        ]
        return [Runtime("mlx-lm", "mlx-lm", conditions=conditions, commands=commands)]

    def check_rehearsal(self, solved: SolvedModel) -> None:
        check_in_mlx_lm(solved.folder, self.read_back(solved, CPU))

    def write(self, solved: SolvedModel) -> None:
        skeleton = solved.skeleton
        if solved.checkpoint and "long_factor" in rope_settings(skeleton.text_config):
            raise MisfitError("mlx-lm takes the long rope factors for any text, which was not validated")
        layouts = {
            name: (_group_size(scheme, solved.shape_of(name)[1]), scheme.weights.element.bits)
            for name, scheme in solved.schemes.items()
        }

        def encode(name: str) -> dict[str, Tensor]:
            return encode_mlx(read_unsigned(solved, name, skeleton.stored_dtype, layouts[name][0]))

        def settings(layout: tuple[int, int]) -> dict[str, Any]:
            return {"group_size": layout[0], "bits": layout[1], "mode": "affine"}

        experts = expert_owners(skeleton).keys() & layouts.keys()
        ((usual, _),) = Counter(layouts[name] for name in experts or layouts).most_common(1)
        own = {skeleton.stored_name(name): settings(layout) for name, layout in layouts.items() if layout != usual}
        quantization = settings(usual) | own
        config = _settings(skeleton) | {"quantization": quantization}
        write_checkpoint(solved, solved.folder, encode, config, rearrange=stack_experts)

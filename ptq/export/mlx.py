"""A checkpoint for Apple's mlx-lm. Writing one needs no MLX."""

import math
from collections import Counter
from typing import Any

import torch
from torch import Tensor

from ptq.export.compressed_tensors import config_to_write
from ptq.export.mlx_check import check_in_mlx_lm, has_mlx_lm
from ptq.export.repacking import MisfitError, Repacker, alternatives, with_scales_in, write_checkpoint
from ptq.export.shards import Schemes, SolvedModel
from ptq.formats.foreign_layers import encode_mlx, stack_experts, to_unsigned
from ptq.formats.scheme import Scheme
from ptq.formats.shapes import Shapes
from ptq.model.architecture import rope_settings, sliding_window
from ptq.model.linears import expert_owners
from ptq.model.skeleton import Skeleton
from ptq.util.devices import CPU
from ptq.util.dtypes import dtype_name
from ptq.util.errors import PtqError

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


class Mlx(Repacker):
    name = "mlx"
    title = "MLX"
    bit_widths = (2, 3, 4, 5, 6, 8)
    fused_layers = ()

    def __init__(self, skeleton: Skeleton) -> None:
        super().__init__(skeleton)
        model_type = skeleton.model.config.model_type
        if skeleton.transposed or skeleton.foreign_experts:
            raise PtqError(f"mlx-lm cannot load {skeleton.text_config.model_type}'s layers as ptq quantizes them.")
        _check_rope(skeleton)
        self.is_rehearsed = has_mlx_lm()
        if model_type not in TESTED and not self.is_rehearsed:
            raise PtqError(f"ptq must try a {model_type} model in mlx-lm first. Run `pip install 'mlx[cpu]' mlx-lm`.")

    def _holds_offsets(self, scheme: Scheme) -> bool:
        """An offset is a zero point times a scale, rounded to the model's dtype."""
        error = 2**scheme.weights.element.bits * torch.finfo(self.skeleton.stored_dtype).eps / 2
        return scheme.weights.symmetric or error <= MAX_OFFSET_ERROR

    def check_scheme(self, scheme: Scheme) -> None:
        super().check_scheme(scheme)
        bits = scheme.weights.element.bits
        if not self._holds_offsets(scheme):
            dtype = dtype_name(self.skeleton.stored_dtype)
            raise MisfitError(
                f"MLX's {dtype} offsets are too coarse for {bits}-bit zero points", f"--bits {bits} --sym"
            )

    def check_model(self, schemes: Schemes, shapes: Shapes, has_kv_scales: bool) -> None:
        super().check_model(schemes, shapes, has_kv_scales)
        for name, (_, columns) in shapes.items():
            if _group_size(schemes[name], columns) not in GROUP_SIZES:
                reason = f"MLX takes groups of {alternatives(GROUP_SIZES)}, which {name} does not have"
                raise MisfitError(reason, f"--ignore {name}" if columns % GROUP_SIZES[0] else "--group-size 32")
        if len({schemes.get(name) for name in expert_owners(self.skeleton)}) > 1:
            raise MisfitError("In MLX all experts must have one scheme", "--bits 4")

    def target_options(self, default: Scheme, columns: int) -> list[Scheme]:
        if expert_owners(self.skeleton):
            raise PtqError("In MLX all experts must have one scheme, and a target mixes them. Give --bits instead.")
        return list(filter(self._holds_offsets, super().target_options(default, columns)))

    def layer_bits(self, scheme: Scheme, shape: tuple[int, int], dtype: torch.dtype) -> int:
        groups = math.prod(shape) // _group_size(scheme, shape[1])
        return math.prod(shape) * scheme.weights.element.bits + groups * 2 * 8 * dtype.itemsize

    def obstacles(
        self, skeleton: Skeleton, schemes: Schemes, shapes: Shapes, has_kv_scales: bool
    ) -> dict[str, str | None]:
        return {"mlx-lm": None}

    def conditions(self, skeleton: Skeleton, schemes: Schemes) -> dict[str, list[str]]:
        conditions = []
        if context := _claimed_context(skeleton):
            conditions.append(
                f"The file claims a context of {context:,} tokens, as mlx-lm ignores this sliding window."
            )
        if "long_factor" in rope_settings(skeleton.text_config):
            conditions.append("mlx-lm takes the long rope factors for any text, as validation does.")
        return {"mlx-lm": conditions}

    def check_rehearsal(self, solved: SolvedModel) -> None:
        check_in_mlx_lm(solved.folder, self.read_back(solved, CPU))

    def write(self, solved: SolvedModel) -> None:
        skeleton = solved.skeleton
        if solved.checkpoint and "long_factor" in rope_settings(skeleton.text_config):
            raise MisfitError("mlx-lm takes the long rope factors for any text, which was not validated", "")
        layouts = {
            name: (_group_size(scheme, solved.shape_of(name)[1]), scheme.weights.element.bits)
            for name, scheme in solved.schemes.items()
        }

        def encode(name: str) -> dict[str, Tensor]:
            layer = with_scales_in(skeleton.stored_dtype, name, solved.read_layer(name))
            return encode_mlx(to_unsigned(layer.weight, layouts[name][0]))

        def settings(layout: tuple[int, int]) -> dict[str, Any]:
            return {"group_size": layout[0], "bits": layout[1], "mode": "affine"}

        experts = expert_owners(skeleton).keys() & layouts.keys()
        ((usual, _),) = Counter(layouts[name] for name in experts or layouts).most_common(1)
        own = {skeleton.stored_name(name): settings(layout) for name, layout in layouts.items() if layout != usual}
        quantization = settings(usual) | own
        config = _settings(skeleton) | {"quantization": quantization}
        write_checkpoint(solved, solved.folder, encode, config, rearrange=stack_experts)

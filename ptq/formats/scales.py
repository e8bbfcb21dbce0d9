"""How scales are stored. A solver must choose its codes against the scales that will be read back."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ptq.formats.gguf_types import GGUF_TYPES, Multiples
from ptq.formats.scheme import FP8, NVFP4, Element

SMALLEST_SCALE = 2.0**-60  # its square is still a normal float32
LARGEST_NVFP4 = NVFP4.highest * FP8.highest  # the largest code times the largest group scale
SMALLEST_W4A8_UNIT = 2.0**-17  # vLLM takes no unit below 1 / (448 * 512)
SMALLEST_W4A8_MULTIPLE = 8 * FP8.smallest_normal  # it divides by 8, so that any code times a scale fits E4M3
FLOAT32_BIAS = 127
FLOAT32_MANTISSA_BITS = 23


@dataclass(frozen=True)
class ScaleCodec:
    """Each scale is a float of `dtype`. Subclasses store scales in other ways."""

    dtype: torch.dtype

    has_global_scale = False  # one float32 for a whole matrix, which the stored scales are divided by
    is_power_of_two = False
    is_tunable = True  # whether the steps between scales are fine enough for gradient descent
    couples_a_row = False  # whether a row's scales limit one another, so that none can be chosen alone
    has_offsets = False  # whether an asymmetric grid stores how far its lowest level is below zero, and no zero point
    keeps_a_level_below_zero = False  # whether a zero point must lie above the lowest code

    @property
    def multiples(self) -> Multiples | None:
        """How scales and offsets are stored, if as whole multiples of a unit."""
        return None

    @property
    def required_dtype(self) -> torch.dtype | None:
        """What a checkpoint's tensor of scales must be, or None if any float will do."""
        return None

    def fit_global_scale(self, weights: Sequence[Tensor]) -> Tensor | None:
        """What to multiply these weights by before they are solved. Fused layers must share it."""
        return None

    def for_trials(self) -> "ScaleCodec":
        """A stand-in for trial roundings, whose weights have no global scale or units fitted to them."""
        return self

    def snap(self, scales: Tensor) -> Tensor:
        """The nearest scales that can be stored, in the dtype that they came in. They are never zero."""
        info = torch.finfo(self.dtype)
        smallest = max(info.tiny * info.eps, SMALLEST_SCALE)
        magnitudes = scales.abs().clamp_(smallest, info.max)
        return magnitudes.to(self.dtype).to(scales.dtype).copysign_(scales)

    def snap_rows(self, scales: Tensor) -> Tensor:
        """The last step, once all of each row's scales [..., groups] are known."""
        return scales

    def encode(self, scales: Tensor, global_scale: Tensor | None) -> Tensor:
        return scales.to(self.dtype)

    def decode(self, stored: Tensor, global_scale: Tensor | None) -> Tensor:
        return stored

    def bits(self, count: int) -> int:
        """The size of one matrix's `count` scales."""
        return 8 * self.dtype.itemsize * count


@dataclass(frozen=True)
class Float16Scales(ScaleCodec):
    """Floats of the model's dtype that float16 holds too."""

    keeps_a_level_below_zero: bool = False

    def snap(self, scales: Tensor) -> Tensor:
        return ScaleCodec(torch.float16).snap(super().snap(scales))


@dataclass(frozen=True)
class PowerOfTwoScales(ScaleCodec):
    """Floats that are powers of two. DeepGEMM requantizes FP8 blocks to such scales, which loses nothing from these."""

    is_power_of_two = True
    is_tunable = False

    def snap(self, scales: Tensor) -> Tensor:
        return super().snap(scales).log2_().ceil_().exp2_()


@dataclass(frozen=True)
class RowE4m3Scales(ScaleCodec):
    """Floats that vLLM's W4A8 kernel keeps as they are.

    It stores a row's group scales in E4M3, in a unit under which the largest is 448.
    """

    is_tunable = False
    couples_a_row = True

    def snap_rows(self, scales: Tensor) -> Tensor:
        # With four significant bits in the unit and four in E4M3, the product is exact in bfloat16.
        significand, exponent = torch.frexp(scales.amax(-1, keepdim=True) / FP8.highest)
        unit = torch.ldexp(significand.mul(16).round() / 16, exponent).clamp(min=SMALLEST_W4A8_UNIT)
        relative = (scales / unit).clamp(SMALLEST_W4A8_MULTIPLE, FP8.highest)
        relative.scatter_(-1, scales.argmax(-1, keepdim=True), FP8.highest)
        return self.snap(relative.to(torch.float8_e4m3fn).to(scales.dtype) * unit)


@dataclass(frozen=True)
class Nvfp4Scales(ScaleCodec):
    """E4M3 scales. Their range is narrow, so a global scale moves the weights into it."""

    dtype: torch.dtype = torch.float8_e4m3fn

    has_global_scale = True
    is_tunable = False

    @property
    def required_dtype(self) -> torch.dtype:
        return self.dtype

    def fit_global_scale(self, weights: Sequence[Tensor]) -> Tensor:
        peaks = torch.stack([torch.linalg.vector_norm(weight, torch.inf) for weight in weights])
        peak = peaks.max().float().clamp(min=2.0**-40)
        # Half the range is left for the range search. A power of two keeps every weight exact in bfloat16.
        return (LARGEST_NVFP4 / 2 / peak).log2().floor().exp2()

    def for_trials(self) -> ScaleCodec:
        return ScaleCodec(torch.bfloat16)

    def encode(self, scales: Tensor, global_scale: Tensor | None) -> Tensor:
        assert global_scale is not None
        return (scales * global_scale).to(self.dtype)

    def decode(self, stored: Tensor, global_scale: Tensor | None) -> Tensor:
        assert global_scale is not None
        return stored.float() / global_scale

    def bits(self, count: int) -> int:
        return 8 * count + 32


@dataclass(frozen=True)
class Mxfp4Scales(ScaleCodec):
    """Powers of two, each stored as its biased exponent."""

    dtype: torch.dtype = torch.float8_e8m0fnu

    is_power_of_two = True
    is_tunable = False

    @property
    def required_dtype(self) -> torch.dtype:
        return torch.uint8

    def snap(self, scales: Tensor) -> Tensor:
        # The power of two under which the value meant for the largest code, 6, lands between 3.5 and 7.
        return (scales * (6 / 7)).clamp_(min=SMALLEST_SCALE).log2_().ceil_().exp2_()

    def encode(self, scales: Tensor, global_scale: Tensor | None) -> Tensor:
        return (scales.float().view(torch.int32) >> FLOAT32_MANTISSA_BITS).to(torch.uint8)

    def decode(self, stored: Tensor, global_scale: Tensor | None) -> Tensor:
        return stored.float().sub_(FLOAT32_BIAS).exp2_()


@dataclass(frozen=True)
class GgufScales(ScaleCodec):
    """Scales and offsets are float16, or else small multiples of float16 units, which a super-block shares."""

    dtype: torch.dtype = torch.float16
    stored_multiples: Multiples | None = None

    has_offsets = True
    is_tunable = False

    @property
    def multiples(self) -> Multiples | None:
        return self.stored_multiples

    def for_trials(self) -> ScaleCodec:
        return GgufScales()


FIXED_CODECS: dict[str, Callable[[], ScaleCodec]] = {"nvfp4": Nvfp4Scales, "mxfp4": Mxfp4Scales}


def scale_codec(element: Element, plain_dtype: torch.dtype = torch.float32) -> ScaleCodec:
    """`plain_dtype` is for the elements that leave the scales' dtype open."""
    if element.scale_format == "plain":
        return ScaleCodec(plain_dtype)
    if element.is_gguf:
        return GgufScales(stored_multiples=GGUF_TYPES[element.name].multiples)
    return FIXED_CODECS[element.scale_format]()

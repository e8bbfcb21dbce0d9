"""Every kernel compiles for every supported generation of card. This needs NVRTC, but no card."""

import multiprocessing

import pytest

from ptq.errors import PtqError
from ptq.kernels import compiler, eight_bit

pytest.importorskip("cuda.bindings", reason="needs NVRTC: pip install cuda-bindings nvidia-cuda-nvrtc")

CAST = {"BF16": 1, "FLOAT": 0, "GROUP": 0, "STATIC": 0, "ZEROS": 0, "THREADS": 128, "CHUNKS": 2}
WEIGHT = {"BF16": 1, "BITS": 4, "EXPONENT_BITS": 0, "GROUP": 128, "ZEROS": 0}
FUSED = {"WIDEN": 0, "ROW_TILES": 2, "TOKEN_TILES": 1, "WARPS": 8, "STAGES": 2}
INT8 = {"BF16": 1, "EXPONENT_BITS": 0, "GROUP": 0, "X_GROUPS": 0, "ZEROS": 1}
FP8 = {"BF16": 0, "EXPONENT_BITS": 4, "GROUP": 128, "X_GROUPS": 1, "ZEROS": 0}
VARIANTS = {
    "cast": [CAST | {"ZEROS": 1}, CAST | {"FLOAT": 1, "GROUP": 128, "BF16": 0}, CAST | {"FLOAT": 1, "STATIC": 1}],
    "weight_only": [
        WEIGHT | FUSED,
        WEIGHT | FUSED | {"BF16": 0, "BITS": 3, "GROUP": 32, "ZEROS": 1},
        WEIGHT | {"WIDEN": 1, "WARPS": 8, "BITS": 8, "GROUP": 0},
        WEIGHT | FUSED | {"BITS": 1},
        WEIGHT | FUSED | {"EXPONENT_BITS": 2, "GROUP": 16},
        WEIGHT | FUSED | {"BITS": 6, "EXPONENT_BITS": 2},
        WEIGHT | {"WIDEN": 1, "WARPS": 8, "BITS": 8, "EXPONENT_BITS": 4},
    ],
    "eight_bit": [INT8 | eight_bit.choose_tiling(999), FP8 | eight_bit.choose_tiling(1)],
    "eight_bit_hopper": [kind | {"PANELS": 2, "STAGES": 4} for kind in (INT8, FP8)],
    "range_errors": [{"EXPONENT_BITS": 4, "MANTISSA_BITS": 3}, {"EXPONENT_BITS": 0, "MANTISSA_BITS": 0}],
    "sweep": [{"EXPONENT_BITS": 0, "MANTISSA_BITS": 3, "TRIAL": trial} for trial in (0, 1)],
}


@pytest.mark.parametrize("arch", ["sm_80", "sm_89", "sm_90a", "sm_120"])
def test_every_source_compiles(arch):
    for name in (path.stem for path in compiler.SOURCES.glob("*.cu")):
        for constants in VARIANTS[name] if arch == "sm_90a" or "hopper" not in name else ():
            image = compiler.compile_kernel(name, constants | {"EMULATE_FP8": arch == "sm_80"}, arch)
            assert image.startswith(b"\x7fELF")
            assert f".text.{name}".encode() in image


def test_a_failure_quotes_the_compiler():
    with pytest.raises(PtqError, match="nearest_code"):
        compiler.compile_kernel("range_errors", {}, "sm_80")


@pytest.mark.filterwarnings("ignore:.*fork")
def test_processes_share_the_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("PTQ_CACHE", str(tmp_path))
    job = ("range_errors", VARIANTS["range_errors"][0], "sm_80")
    with multiprocessing.get_context("fork").Pool(2) as pool:
        images = pool.starmap(compiler.cached_kernel, [job, job], chunksize=1)
    monkeypatch.delattr(compiler, "compile_kernel")
    assert images == [compiler.cached_kernel(*job)] * 2
    assert len(list(tmp_path.iterdir())) == 1

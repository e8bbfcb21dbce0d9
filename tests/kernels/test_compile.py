"""Every kernel compiles for every supported generation of GPU. This needs NVRTC, but no GPU."""

import multiprocessing

import pytest
import torch

from ptq.formats.grid import QParams, QuantSpec
from ptq.formats.scales import ScaleCodec
from ptq.formats.scheme import ELEMENTS, Grid
from ptq.kernels import compiler, solver
from ptq.kernels.viterbi import viterbi_constants
from ptq.util.messages import PtqError

pytest.importorskip("cuda.bindings", reason="needs NVRTC: pip install cuda-bindings nvidia-cuda-nvrtc")

CAST = {"BF16": 1, "FLOAT": 0, "GROUP": 0, "STATIC": 0, "ZEROS": 0, "THREADS": 128, "CHUNKS": 2}
W4A16 = {"BF16": 1, "BITS": 4, "EXPONENT_BITS": 0, "RUN": 128, "ZEROS": 0, "X_BITS": 16, "X_FLOAT": 0, "X_GROUP": 0}
INT8 = W4A16 | {"BITS": 8, "RUN": 0, "ZEROS": 1, "X_BITS": 8}
FP8 = W4A16 | {"BF16": 0, "BITS": 8, "EXPONENT_BITS": 4, "X_BITS": 8, "X_FLOAT": 1, "X_GROUP": 128}
FEW = {"TOKENS": 8, "PRODUCERS": 128, "RESIDENT": 1, "GATED": 0, "ROUTED": 0, "SPLIT": 0, "OWN_INBOX": 1, "FINISH": 0}
FEW |= {"STREAMED": 1}
MANY = FEW | {"TOKENS": 128, "STREAMED": 0}
ATTENTION = {"HEAD": 128, "GROUP": 4, "THREADS": 128, "AT_ONCE": 4, "SPLIT": 0}
GRID = {"EXPONENT_BITS": 0, "MANTISSA_BITS": 3, "ZEROS": 0, "SIGNED": 1, "SCALE_MANTISSA": 7, "SCALE_EXPONENT": -126}
GRID |= {"OFFSETS": 0, "HIGHEST_MULTIPLE": 0}
Q4_K = GRID | {"ZEROS": 1, "SIGNED": 0, "OFFSETS": 1, "HIGHEST_MULTIPLE": 63}
IQ4_XS = GRID | {"HIGHEST_MULTIPLE": 31, "LEVEL_BYTES_LOW": -(2**60), "LEVEL_BYTES_HIGH": 2**60}
IQ3_XXS = {"BOOKS": 1, "CODES": 256, "DIMENSIONS": 4, "MULTIPLES": 16, "GROUP": 32, "SIGNS": 1, "EVEN_SIGNS": 1}
IQ3_XXS |= {"TRIALS": 8, "ROWS": 4, "PANEL": 256}
TRELLIS_GEMM = {"RUNS": 4, "RESIDENT": 5}
TRELLISES = [
    {"HALF_BITS": half_bits, "CODEBOOK": codebook, "BF16": codebook % 2, "STRIDE": 2, "HOPPER": 0}
    for half_bits, codebook in ((6, 2), (7, 0), (16, 1))
]
BY_GPU = ("cast", "gemm", "large_gemm")  # whose launchers say what the GPU can do
VARIANTS = {
    "cast": [CAST | {"ZEROS": 1}, CAST | {"FLOAT": 1, "GROUP": 128, "BF16": 0}, CAST | {"FLOAT": 1, "STATIC": 1}],
    "gemm": [
        W4A16 | FEW | {"GATED": 1},
        W4A16 | FEW | {"BF16": 0, "BITS": 3, "RUN": 32, "ZEROS": 1, "FINISH": 1},
        W4A16 | FEW | {"X_BITS": 8, "X_FLOAT": 1},
        W4A16 | MANY | {"EXPONENT_BITS": 2, "RUN": 16},
        INT8 | MANY | {"ROUTED": 1},
        FP8 | FEW,
        W4A16 | FEW | {"BITS": 2, "X_BITS": 8},
    ],
    "add_norm": [{"BF16": 1, "THREADS": 256, "CHUNKS": 2}],
    "gate": [{"BF16": 1, "THREADS": 256}],
    "rope": [{"BF16": 0, "HEAD": size} for size in (16, 256)],
    "attention": [ATTENTION, ATTENTION | {"HEAD": 16, "GROUP": 1}],
    "weigh": [{"BF16": 1, "THREADS": 256}],
    "signs": [{"BF16": 1}],
    "binary_gemm": [{"OCTETS": 8}],
    "dequantize": [
        W4A16 | {"BITS": 1},
        W4A16 | {"EXPONENT_BITS": 2, "RUN": 16},
        W4A16 | {"BITS": 8},
        W4A16 | {"BITS": 8, "EXPONENT_BITS": 4},
    ],
    "large_gemm": [kind | {"PANELS": 2, "STAGES": 4, "X_IN_REGISTERS": 1} for kind in (INT8, FP8)],
    "fit_scale": [GRID],
    "codebook_sweep": [IQ3_XXS, IQ3_XXS | {"BOOKS": 2, "MULTIPLES": 8, "DIMENSIONS": 8, "SIGNS": 0, "GROUP": 16}],
    "viterbi": [viterbi_constants(bits, 16, 256) for bits in (1, 3, 6)],
    "trellis_gemm": [
        *(each | TRELLIS_GEMM | {"TOKENS": 8, "BY_BYTES": 0, "ROUTED": each["BF16"]} for each in TRELLISES),
        TRELLISES[0] | TRELLIS_GEMM | {"HALF_BITS": 6, "TOKENS": 4, "BY_BYTES": 1, "ROUTED": 0},
    ],
    "trellis_finish": [each | {"GATED": each["BF16"], "WARPS": 4} for each in TRELLISES[:2]],
    "trellis_dequantize": TRELLISES[:1],
    "range_errors": [{"EXPONENT_BITS": 4, "MANTISSA_BITS": 3}, {"EXPONENT_BITS": 0, "MANTISSA_BITS": 0}],
    "sweep": [grid | {"CANDIDATES": 20, "HOPPER": 0} for grid in (GRID, Q4_K, IQ4_XS)],
}


@pytest.mark.parametrize("arch", ["sm_80", "sm_89", "sm_90a", "sm_120"])
@pytest.mark.slow
def test_every_source_compiles(arch):
    for name in (path.stem for path in compiler.SOURCES.glob("*.cu")):
        for constants in VARIANTS[name] if arch == "sm_90a" or name != "large_gemm" else ():
            gpu = {"EMULATE_FP8": arch == "sm_80", "HOPPER": arch == "sm_90a", "WARPGROUPS": arch == "sm_90a"}
            image = compiler.compile_kernel(name, constants | gpu if name in BY_GPU else constants, arch)
            assert image.startswith(b"\x7fELF")
            assert f".text.{name}".encode() in image


@pytest.mark.parametrize(("name", "constants"), [("gemm", W4A16 | FEW | {"STREAMED": 0}), ("attention", ATTENTION)])
def test_clusters_compile_for_hopper(name, constants):
    hopper = {"SPLIT": 1, "EMULATE_FP8": 0, "HOPPER": 1, "WARPGROUPS": 1}
    assert compiler.compile_kernel(name, constants | hopper, "sm_90a").startswith(b"\x7fELF")


def test_the_sweep_compiles_with_the_constants_that_it_is_launched_with(monkeypatch):
    images = []
    monkeypatch.setattr(solver, "launch", lambda *args: images.append(compiler.compile_kernel(*args[:2], "sm_80")))
    spec = QuantSpec(Grid(ELEMENTS["int4"], "group", 32), ScaleCodec(torch.bfloat16))
    square = torch.zeros(1, 32, 32)
    solver.sweep(square, square, square, QParams(torch.ones(1, 32, 1), None), spec, 32)
    assert [image[:4] for image in images] == [b"\x7fELF"]


def test_a_failure_quotes_the_compiler():
    with pytest.raises(PtqError, match="SCALE_EXPONENT"):
        compiler.compile_kernel("fit_scale", {"SCALE_MANTISSA": 7}, "sm_80")


@pytest.mark.filterwarnings("ignore:.*fork")
def test_processes_share_the_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("PTQ_CACHE", str(tmp_path))
    job = ("range_errors", VARIANTS["range_errors"][0], "sm_80")
    with multiprocessing.get_context("fork").Pool(2) as pool:
        images = pool.starmap(compiler.cached_kernel, [job, job], chunksize=1)
    monkeypatch.delattr(compiler, "compile_kernel")
    assert images == [compiler.cached_kernel(*job)] * 2
    assert len(list(tmp_path.iterdir())) == 1

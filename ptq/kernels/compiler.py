"""Compile csrc/*.cu with NVRTC, and keep the results in a cache keyed by everything that shaped them."""

import hashlib
import os
import re
import tempfile
from pathlib import Path
from typing import Any

from ptq.util.messages import PtqError, first_line, note

SOURCES = Path(__file__).parent / "csrc"
INCLUDE = re.compile(r'^#include "(.+)"$', re.MULTILINE)


def cache_folder() -> Path:
    if folder := os.environ.get("PTQ_CACHE"):
        return Path(folder)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "ptq"


def _nvrtc() -> Any:
    try:
        from cuda.bindings import nvrtc

        nvrtc.nvrtcVersion()
    except (ImportError, RuntimeError, OSError) as error:
        raise PtqError(
            f"The CUDA kernels need NVRTC, which did not load ({first_line(error)}). Install a CUDA "
            "build of PyTorch 2.11 or later, or run `pip install cuda-bindings nvidia-cuda-nvrtc`."
        ) from error
    return nvrtc


def compiler_obstacle(major: int, minor: int) -> str | None:
    """Why no kernel can be compiled for a GPU of this compute capability."""
    try:
        nvrtc = _nvrtc()
    except PtqError as error:
        return str(error)
    if 10 * major + minor in nvrtc.nvrtcGetSupportedArchs()[1]:
        return None
    version = ".".join(map(str, nvrtc.nvrtcVersion()[1:]))
    return f"NVRTC {version} does not know sm_{major}{minor}. Install a PyTorch that is built for a newer CUDA."


def _program_text(name: str, constants: dict[str, int]) -> str:
    """One text with the headers pasted in, so that its hash covers them."""
    parts = [f"#define {key} {int(value)}\n" for key, value in sorted(constants.items())]
    headers = INCLUDE.findall((SOURCES / f"{name}.cu").read_text())
    for file in ("common.cuh", *headers, f"{name}.cu"):
        parts.append(f'#line 1 "{file}"\n')
        parts.append(INCLUDE.sub("", (SOURCES / file).read_text()))
    return "".join(parts)


def compile_kernel(name: str, constants: dict[str, int], arch: str) -> bytes:
    """Machine code for csrc/<name>.cu. The sources include none of CUDA's headers, so no toolkit is needed."""
    nvrtc = _nvrtc()
    _, program = nvrtc.nvrtcCreateProgram(_program_text(name, constants).encode(), f"{name}.cu".encode(), 0, [], [])
    try:
        options = [f"--gpu-architecture={arch}".encode(), b"--std=c++17"]
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
        if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            log = bytes(nvrtc.nvrtcGetProgramLogSize(program)[1])
            nvrtc.nvrtcGetProgramLog(program, log)
            raise PtqError(f"NVRTC could not compile {name}.cu for {arch} with {constants}:\n{log[:-1].decode()}")
        image = bytes(nvrtc.nvrtcGetCUBINSize(program)[1])
        nvrtc.nvrtcGetCUBIN(program, image)
        return image
    finally:
        nvrtc.nvrtcDestroyProgram(program)


_announced: set[str] = set()


def cached_kernel(name: str, constants: dict[str, int], arch: str) -> bytes:
    key = f"{_nvrtc().nvrtcVersion()[1:]} {arch}\n{_program_text(name, constants)}"
    path = cache_folder() / f"{name}-{hashlib.sha256(key.encode()).hexdigest()[:24]}.cubin"
    if path.exists():
        return path.read_bytes()
    if name not in _announced:
        _announced.add(name)
        note(f"Compiling the {name} kernel for {arch}; it is kept in {path.parent}.")
    image = compile_kernel(name, constants, arch)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        # Several processes may compile one kernel at once, so each writes a file of its own and renames it.
        with tempfile.NamedTemporaryFile(dir=path.parent, suffix=".partial", delete=False) as file:
            file.write(image)
            file.flush()
            os.fsync(file.fileno())
        os.replace(file.name, path)
    except OSError as error:
        note(f"Could not cache the kernel ({error}). Set PTQ_CACHE to a writable folder.")
    return image

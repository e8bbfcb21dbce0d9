"""Launch compiled kernels on PyTorch's current stream, through the CUDA driver."""

import ctypes
import functools
import struct
from array import array
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ptq.kernels.compiler import cached_kernel
from ptq.kernels.gpu import architecture, kernel_obstacle, properties
from ptq.util.messages import PtqError
from ptq.util.numbers import padding_to

Constants = tuple[tuple[str, int], ...]


def aligned(x: Tensor, multiple: int) -> Tensor:
    """x with each row on a 16-byte boundary, as vector loads need; zeros fill the rows up."""
    if x.shape[1] % multiple:
        return torch.nn.functional.pad(x, (0, padding_to(x.shape[1], multiple))).contiguous()
    if x.is_contiguous() and x.data_ptr() % 16 == 0:
        return x
    return x.clone(memory_format=torch.contiguous_format)


def as_op(function: Callable[..., Any], fake: Callable[..., Any]) -> Callable[..., Any]:
    """A torch op where compiling or autograd needs one. Elsewhere, dispatching would take longer than the kernel."""
    op = torch.library.custom_op(f"ptq::{function.__name__.strip('_')}", function, mutates_args=(), device_types="cuda")
    op.register_fake(fake)

    def call(x: Tensor, *rest: Any) -> Any:
        if torch.compiler.is_compiling() or x.requires_grad or not x.is_cuda:
            return op(x, *rest)
        return function(x, *rest)

    return call


def checked(result: tuple[Any, ...]) -> Any:
    status, *values = result
    if status:
        raise RuntimeError(f"The CUDA driver reported {status.name}")
    return values[0] if values else None


@functools.cache
def _load_function(name: str, constants: Constants, device: torch.device, early_start: bool) -> Any:
    if obstacle := kernel_obstacle(device):
        raise PtqError(obstacle)
    image = cached_kernel(name, dict(constants), architecture(device))
    from cuda.bindings import driver

    # A thread that has only allocated from PyTorch's pool may have no context yet.
    context = checked(driver.cuDevicePrimaryCtxRetain(checked(driver.cuDeviceGet(device.index))))
    checked(driver.cuCtxSetCurrent(context))
    module = checked(driver.cuModuleLoadData(image))
    function = checked(driver.cuModuleGetFunction(module, name.encode()))
    attributes = driver.CUfunction_attribute
    static = checked(driver.cuFuncGetAttribute(attributes.CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, function))
    dynamic = properties(device).shared_memory_per_block_optin - static
    checked(driver.cuFuncSetAttribute(function, attributes.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, dynamic))
    if early_start:  # kernels can overlap only if they divide a multiprocessor's memory alike
        checked(driver.cuFuncSetAttribute(function, attributes.CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT, 100))
    return function


def _argument(value: Any) -> int:
    """As the eight bytes that hold it. The driver reads as many of them as the kernel's parameter has."""
    if value is None:
        return 0
    if isinstance(value, int):
        return value
    if isinstance(value, float):
        return int.from_bytes(struct.pack("f", value), "little")
    return int(value.data_ptr())


def prepare_arguments(*arguments: Any) -> list[int]:
    """Arguments converted once, for a loop of launches. The caller keeps the tensors alive."""
    return list(map(_argument, arguments))


def _attributes(early_start: bool, cluster: int) -> list[Any]:
    from cuda.bindings import driver

    attributes = []
    if early_start:
        attribute = driver.CUlaunchAttribute()
        attribute.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        attribute.value.programmaticStreamSerializationAllowed = 1
        attributes.append(attribute)
    if cluster > 1:
        attribute = driver.CUlaunchAttribute()
        attribute.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
        attribute.value.clusterDim.x = cluster
        attribute.value.clusterDim.y = 1
        attribute.value.clusterDim.z = 1
        attributes.append(attribute)
    return attributes


class Kernel:
    """The kernel `name` of csrc/<name>.cu, compiled with `constants`, with all of a launch but its arguments.

    With `early_start` (programmatic dependent launch, from Hopper on), a kernel may begin before the one
    ahead of it has finished. It must call `wait_for_inputs` before it touches anything but its weights.
    A `cluster` of blocks along the first dimension runs together, and can reach each other's shared memory.
    """

    def __init__(
        self,
        name: str,
        constants: Constants,
        device: torch.device,
        blocks: tuple[int, int],
        threads: int,
        shared_bytes: int = 0,
        early_start: bool = False,
        cluster: int = 1,
    ) -> None:
        with torch.cuda.device(device):
            self.function = _load_function(name, constants, device, early_start)
        from cuda.bindings import driver

        @functools.cache
        def config_for(stream: int) -> Any:
            config = driver.CUlaunchConfig()
            config.gridDimX, config.gridDimY, config.gridDimZ = *blocks, 1
            config.blockDimX, config.blockDimY, config.blockDimZ = threads, 1, 1
            config.sharedMemBytes = shared_bytes
            config.hStream = driver.CUstream(stream)
            if attributes := _attributes(early_start and properties(device).major >= 9, cluster):
                config.attrs = attributes
                config.numAttrs = len(attributes)
            return config

        self.config_for = config_for
        self.device_index = device.index
        self.start = driver.cuLaunchKernelEx

    def __call__(self, arguments: tuple[Any, ...], tensor_map: Any = None) -> None:
        """Any `tensor_map` is the kernel's first parameter."""
        slots = array("q", map(_argument, arguments))
        address, count = slots.buffer_info()
        pointers = array("q", range(address, address + 8 * count, 8))
        if tensor_map is not None:
            pointers.insert(0, ctypes.addressof(tensor_map))
        config = self.config_for(torch._C._cuda_getCurrentRawStream(self.device_index))
        with torch.cuda._DeviceGuard(self.device_index):
            checked(self.start(config, self.function, pointers.buffer_info()[0], 0))


_cached_kernel = functools.lru_cache(4096)(Kernel)  # making one takes longer than a small kernel runs


def launch(
    name: str,
    constants: dict[str, int],
    device: torch.device,
    blocks: tuple[int, int],
    threads: int,
    arguments: tuple[Any, ...],
    shared_bytes: int = 0,
    early_start: bool = False,
    cluster: int = 1,
) -> None:
    """See Kernel."""
    kernel = _cached_kernel(name, tuple(constants.items()), device, blocks, threads, shared_bytes, early_start, cluster)
    kernel(arguments)


def tensor_map(matrix: Tensor, tile_rows: int) -> Any:
    """Describes a matrix to Hopper's TMA, in swizzled tiles 128 bytes wide."""
    rows, columns = matrix.shape
    return _tensor_map(matrix.data_ptr(), rows, columns * matrix.itemsize, tile_rows)


@functools.lru_cache(1024)
def _tensor_map(address: int, rows: int, columns: int, tile_rows: int) -> Any:
    from cuda.bindings import driver

    description = checked(
        driver.cuTensorMapEncodeTiled(
            driver.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_UINT8,
            2,
            address,
            [driver.cuuint64_t(columns), driver.cuuint64_t(rows)],
            [driver.cuuint64_t(columns)],
            [driver.cuuint32_t(128), driver.cuuint32_t(tile_rows)],
            [driver.cuuint32_t(1), driver.cuuint32_t(1)],
            driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
            driver.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_128B,
            driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
            driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
        )
    )
    return ctypes.create_string_buffer(ctypes.string_at(description.getPtr(), 128), 128)

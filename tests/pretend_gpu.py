"""A second device made of host memory, with CUDA's rules against mixing devices, for machines that have no GPU."""

from contextlib import contextmanager

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

GPU = torch.device("cpu", 1)
aten = torch.ops.aten


def is_on_gpu(tensor):
    return getattr(tensor.untyped_storage(), "is_on_gpu", False)


def _tensors(value):
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, Tensor) and not leaf.is_meta]


def _placed(value, on_gpu):
    for tensor in _tensors(value):
        tensor.untyped_storage().is_on_gpu = on_gpu
    return value


class _Moves(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if function == Tensor.device.__get__ and not args[0].is_meta:
            return GPU if is_on_gpu(args[0]) else torch.device("cpu")
        if function is Tensor.numpy and is_on_gpu(args[0]):
            raise TypeError("A tensor on the GPU cannot be read by numpy.")
        if function is Tensor.cpu:
            function, args = Tensor.to, (args[0], "cpu")
        device = kwargs.get("device", args[0] if function is Tensor.new_tensor else None)
        if function is Tensor.to and len(args) > 1 and not isinstance(args[1], torch.dtype):
            device = args[1]
        result = function(*args, **kwargs)
        if device is None or not isinstance(result, Tensor) or result.is_meta:
            return result
        on_gpu = is_on_gpu(device) if isinstance(device, Tensor) else torch.device(device) == GPU
        return result if is_on_gpu(result) == on_gpu else _placed(result.clone(), on_gpu)


class _Rules(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        operands = _tensors((args, kwargs))
        if op is aten.copy_.default:
            return op(*args, **kwargs or {})
        if op.overloadpacket in (aten.index, aten.index_put_, aten.index_put) and is_on_gpu(args[0]):
            operands = _tensors((args[0], args[2:]))  # indices may stay on the host
        on_gpu = any(map(is_on_gpu, operands))
        if on_gpu and any(tensor.dim() and tensor.numel() and not is_on_gpu(tensor) for tensor in operands):
            raise AssertionError(f"{op} has tensors on two devices.")
        return _placed(op(*args, **kwargs or {}), True) if on_gpu else op(*args, **kwargs or {})


@contextmanager
def pretend_gpu():
    with _Moves(), _Rules():
        yield str(GPU)

"""What a loaded model has in each quantized Linear's place."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from ptq.kernels.cpu import packed_class
from ptq.kernels.linear import DenseLinear, QuantizedLinear, ReferenceLinear
from ptq.util.devices import CPU, free_memory
from ptq.util.progress import note
from ptq.util.text import counted, format_memory

MAX_DENSE_SHARE = 0.5  # of the free memory


@dataclass
class LatestCall:
    input_and_output: tuple[Tensor, Tensor] | None = None


class PackedLinear(nn.Linear):
    """Some or all outputs of a quantized layer. Being a Linear, it takes PEFT's adapters.

    Layers that read one input, such as q, k and v, may share `packed` and `latest`. The first computes for all.
    """

    def __init__(self, packed: QuantizedLinear, rows: range | None = None, latest: LatestCall | None = None) -> None:
        nn.Module.__init__(self)  # a Linear's own would make a dense weight
        rows = rows or range(packed.out_features)
        self.packed = packed
        self.latest = latest
        self.start = rows.start
        self.stop = rows.stop
        self.step = rows.step
        self.is_last = packed.out_features - 1 in rows
        self.in_features = packed.in_features
        self.out_features = len(rows)

    @property
    def weight(self) -> Tensor:  # type: ignore[override]
        return self.packed.weight

    @property
    def bias(self) -> Tensor | None:  # type: ignore[override]
        return None if self.packed.bias is None else self.packed.bias[self.start : self.stop : self.step]

    def forward(self, x: Tensor) -> Tensor:
        return self.strided(x).contiguous()

    def strided(self, x: Tensor) -> Tensor:
        """The output, as a view of all that its launch computed."""
        if self.latest is None:
            return self.packed.forward(x)
        call = self.latest.input_and_output
        if self.start == 0 or call is None or call[0] is not x:
            call = (x, self.packed.forward(x))
        self.latest.input_and_output = None if self.is_last else call
        return call[1][..., self.start : self.stop : self.step]


def reference_layers(model: nn.Module) -> list[str]:
    return [name for name, module in model.named_modules() if isinstance(module, ReferenceLinear)]


def move_to_cpu_kernels(model: Any) -> None:
    """`model` is on the reference backend. What no kernel runs is dequantized once, if there is room."""
    classes = {}
    dense_bytes = 0
    for name in reference_layers(model):
        module = model.get_submodule(name)
        classes[name] = packed_class(module.scheme, module.in_features, module.dtype)
        if classes[name] is None:
            dense_bytes += module.in_features * module.out_features * module.dtype.itemsize
    has_room = dense_bytes <= MAX_DENSE_SHARE * free_memory(CPU)
    if not has_room:
        layers = counted(list(classes.values()).count(None), "layer")
        note(f"Dequantizing {layers} at every call, which is slow, as they would take {format_memory(dense_bytes)}.")
    for name, linear_class in classes.items():
        module = model.get_submodule(name)
        if linear_class or has_room:
            module = (linear_class or DenseLinear)(module.layer(), module.bias, module.dtype)
        model.set_submodule(name, PackedLinear(module))

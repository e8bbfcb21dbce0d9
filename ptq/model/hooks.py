"""Watch a block as it runs."""

from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial

from torch import Tensor, nn

from ptq.model.stream import Call, Stop, hidden_of

Watcher = Callable[[str, Tensor], Tensor | None]


@contextmanager
def on_inputs(block: nn.Module, names: Iterable[str], watch: Watcher) -> Iterator[None]:
    """Call `watch(name, input)` ahead of each named module. What it returns, if anything, is used instead."""

    def hook(name: str, _: nn.Module, args: tuple[Tensor, ...]) -> tuple[Tensor, ...] | None:
        replacement = watch(name, args[0]) if args else None
        return None if replacement is None else (replacement, *args[1:])

    with ExitStack() as stack:
        for name in names:
            stack.enter_context(block.get_submodule(name).register_forward_pre_hook(partial(hook, name)))
        yield


@contextmanager
def on_outputs(block: nn.Module, names: Iterable[str], watch: Callable[[str, Tensor], None]) -> Iterator[None]:
    def hook(name: str, _: nn.Module, __: object, output: object) -> None:
        watch(name, hidden_of(output))

    with ExitStack() as stack:
        for name in names:
            stack.enter_context(block.get_submodule(name).register_forward_hook(partial(hook, name)))
        yield


def capture(
    block: nn.Module, call: Call, inputs: Iterable[str], outputs: Iterable[str] = (), settled: Collection[str] = ()
) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """The inputs and outputs of the named modules. The block stops once it has given them, and what is `settled`."""
    wanted, awaited = set(inputs), set(settled if call.remembers else ())
    seen: dict[str, Tensor] = {}
    produced: dict[str, Tensor] = {}

    def stop_if_done(*_: object) -> None:
        if len(seen) == len(wanted) and awaited.issubset(call.known or ()):
            raise Stop

    def keep(name: str, x: Tensor) -> None:
        seen[name] = x
        stop_if_done()

    def keep_output(name: str, y: Tensor) -> None:
        produced[name] = y.clone()  # some blocks add to an output in place

    children = [name for name, _ in block.named_children()]
    with (
        on_inputs(block, wanted, keep),
        on_inputs(block, children if awaited else (), stop_if_done),
        on_outputs(block, outputs, keep_output),
        suppress(Stop),
    ):
        call.run(block, settled)
    return seen, produced

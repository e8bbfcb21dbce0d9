"""Watch a block as it runs."""

from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial

from torch import Tensor, nn

from ptq.model.call import BlockCall, StopForward, hidden_states_of


@contextmanager
def on_inputs(block: nn.Module, names: Iterable[str], watch: Callable[[str, Tensor], Tensor | None]) -> Iterator[None]:
    """Call `watch(name, input)` ahead of each named module. What it returns, if anything, is used instead."""

    def hook(name: str, _module: nn.Module, args: tuple[Tensor, ...]) -> tuple[Tensor, ...] | None:
        replacement = watch(name, args[0]) if args else None
        if replacement is None:
            return None
        return (replacement, *args[1:])

    with ExitStack() as stack:
        for name in names:
            stack.enter_context(block.get_submodule(name).register_forward_pre_hook(partial(hook, name)))
        yield


@contextmanager
def on_outputs(block: nn.Module, names: Iterable[str], watch: Callable[[str, Tensor], None]) -> Iterator[None]:
    """Call `watch(name, output)` after each named module."""

    def hook(name: str, _module: nn.Module, _args: object, output: object) -> None:
        watch(name, hidden_states_of(output))

    with ExitStack() as stack:
        for name in names:
            stack.enter_context(block.get_submodule(name).register_forward_hook(partial(hook, name)))
        yield


@contextmanager
def recording(
    block: nn.Module, inputs_of: Iterable[str], outputs_of: Iterable[str]
) -> Iterator[tuple[dict[str, Tensor], dict[str, Tensor]]]:
    """Gives the inputs and outputs of the named modules, as the block runs."""
    inputs: dict[str, Tensor] = {}
    outputs: dict[str, Tensor] = {}

    def keep_input(name: str, x: Tensor) -> None:
        inputs.setdefault(name, x)

    def keep_output(name: str, y: Tensor) -> None:
        outputs[name] = y.clone()  # some blocks add to an output in place

    with on_inputs(block, inputs_of, keep_input), on_outputs(block, outputs_of, keep_output):
        yield inputs, outputs


def capture(
    block: nn.Module,
    call: BlockCall,
    inputs_of: Iterable[str],
    outputs_of: Iterable[str] = (),
    finished: Collection[str] = (),
) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """The inputs and outputs of the named modules.

    The block stops once it has given those inputs, and the outputs of its `finished` modules are cached.
    """
    wanted = set(inputs_of)
    to_cache = set(finished) if call.can_cache_outputs else set()

    def stop_if_done(*_: object) -> None:
        if len(inputs) == len(wanted) and to_cache.issubset(call.cache or ()):
            raise StopForward

    stopping_points = [name for name, _ in block.named_children()] if to_cache else []
    with (
        recording(block, wanted, outputs_of) as (inputs, outputs),
        on_inputs(block, [*wanted, *stopping_points], stop_if_done),
        suppress(StopForward),
    ):
        call.run(block, finished)
    return inputs, outputs

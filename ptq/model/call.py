"""One call of a block: its arguments, kept so that it can be run again and again, and watching it run."""

from collections.abc import Callable, Collection, Iterable, Iterator, MutableMapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

MAX_KEPT_SIZE = 1.25  # of a call's arguments, over its hidden states alone


class StopForward(Exception):
    """Raised from inside a forward pass that has given all that was wanted of it."""


def hidden_states_of(output: Any) -> Tensor:
    """A module returns them alone, or first in a tuple."""
    return output if isinstance(output, Tensor) else output[0]


@contextmanager
def replaced_forward(modules: Sequence[nn.Module], forward: Callable[..., Any]) -> Iterator[None]:
    for module in modules:
        vars(module)["forward"] = forward
    try:
        yield
    finally:
        for module in modules:
            del vars(module)["forward"]


def returning(output: Any) -> Callable[..., Any]:
    return lambda *_, **__: output


class CachedOutput(NamedTuple):
    output: Any
    version: int  # of its tensor, which shows whether the block has since added to it in place

    @property
    def is_intact(self) -> bool:
        return hidden_states_of(self.output)._version == self.version


OutputCache = dict[str, CachedOutput]


def _cache_output(cache: OutputCache, name: str, _module: nn.Module, _inputs: object, output: Any) -> None:
    cache[name] = CachedOutput(output, hidden_states_of(output)._version)


@dataclass(frozen=True)
class BlockCall:
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    cache: OutputCache | None = None  # outputs of the block's finished modules, which need not run again

    def run(self, block: nn.Module, finished: Iterable[str] = ()) -> Any:
        """`finished` names modules whose weights and inputs will not change again."""
        with ExitStack() as stack:
            for name, cached in (self.cache or {}).items():
                if cached.is_intact:
                    stack.enter_context(replaced_forward([block.get_submodule(name)], returning(cached.output)))
            if self.cache is not None and self.can_cache_outputs:
                for name in finished:
                    hook = partial(_cache_output, self.cache, name)
                    stack.enter_context(block.get_submodule(name).register_forward_hook(hook))
            return block(*self.args, **self.kwargs)

    @property
    def can_cache_outputs(self) -> bool:
        return self.cache is not None and not self.shared_state()  # a module that fills that state must really run

    @property
    def can_be_kept(self) -> bool:
        """Whether it holds nothing that a pass could change, such as a KV cache, and little but the hidden states."""
        values = (self.args, tuple(self.kwargs.values()))
        leaves = tree_leaves(values, is_leaf=lambda value: not isinstance(value, tuple))
        if not all(leaf is None or isinstance(leaf, Tensor | int | float | str) for leaf in leaves):
            return False
        size = sum(leaf.nbytes for leaf in leaves if isinstance(leaf, Tensor))
        return size <= MAX_KEPT_SIZE * self.hidden_states.nbytes

    @property
    def _hidden_states_keyword(self) -> str:
        if "hidden_states" in self.kwargs:
            return "hidden_states"
        return next(name for name, value in self.kwargs.items() if isinstance(value, Tensor))

    @property
    def hidden_states(self) -> Tensor:
        return self.args[0] if self.args else self.kwargs[self._hidden_states_keyword]

    def with_hidden_states(self, hidden_states: Tensor) -> "BlockCall":
        if self.args:
            return BlockCall((hidden_states, *self.args[1:]), self.kwargs)
        return BlockCall((), self.kwargs | {self._hidden_states_keyword: hidden_states})

    def shared_state(self) -> dict[int | str, MutableMapping[Any, Any]]:
        """By position or keyword, the mappings that blocks fill for later blocks, such as shared keys and values."""
        arguments: list[tuple[int | str, Any]] = [*enumerate(self.args), *self.kwargs.items()]
        return {name: value for name, value in arguments if isinstance(value, MutableMapping)}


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


def multiply_inputs_from_now_on(layer: nn.Module, gains: Tensor | None) -> None:
    if gains is not None:
        layer.register_forward_pre_hook(lambda _, args: (args[0] * gains.to(args[0]), *args[1:]))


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

"""Carry batches of tokens through a model one block at a time.

To learn a block's arguments, the model's own forward is entered again with every earlier block
answering at once from the saved output. The model thus builds each mask and rotary table itself.
"""

from collections.abc import Callable, Iterable, Iterator, MutableMapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import groupby
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from ptq.errors import PtqError
from ptq.model.skeleton import Skeleton
from ptq.model.store import Store

Mark = tuple[int, list[Callable[[], Any]]]


class Stop(Exception):
    """Raised from inside a forward pass that has given all that was wanted of it."""


@dataclass(frozen=True)
class Call:
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    # Outputs of the block's settled parts, which need not run again. Each has its tensor's version.
    known: dict[str, tuple[Any, int]] | None = None

    def run(self, block: nn.Module, settled: Iterable[str] = ()) -> Any:
        """`settled` names children whose weights and inputs will not change again."""
        with ExitStack() as stack:
            for name, (output, version) in (self.known or {}).items():
                if hidden_of(output)._version == version:  # unless the block has since added to it in place
                    stack.enter_context(_answering([block.get_submodule(name)], lambda *_, kept=output, **__: kept))
            if self.known is not None and self.remembers:
                for name in settled:
                    remember = partial(_remember, self.known, name)
                    stack.enter_context(block.get_submodule(name).register_forward_hook(remember))
            return block(*self.args, **self.kwargs)

    @property
    def remembers(self) -> bool:
        return self.known is not None and not self.mappings()  # a child that fills a mapping must really run

    @property
    def can_be_kept(self) -> bool:
        """Whether it holds nothing that a pass could change, such as a cache, and little but the hidden states."""
        leaves = tree_leaves((self.args, tuple(self.kwargs.values())), lambda x: not isinstance(x, tuple))
        plain = all(leaf is None or isinstance(leaf, Tensor | int | float | str) for leaf in leaves)
        return plain and sum(leaf.nbytes for leaf in leaves if isinstance(leaf, Tensor)) <= 1.25 * self.hidden.nbytes

    @property
    def hidden(self) -> Tensor:
        return self.args[0] if self.args else self.kwargs["hidden_states"]

    def with_hidden(self, hidden: Tensor) -> "Call":
        if self.args:
            return Call((hidden, *self.args[1:]), self.kwargs)
        return Call((), self.kwargs | {"hidden_states": hidden})

    def mappings(self) -> dict[int | str, MutableMapping[Any, Any]]:
        """Arguments that blocks write to for later blocks to read, such as shared keys and values."""
        named: list[tuple[int | str, Any]] = [*enumerate(self.args), *self.kwargs.items()]
        return {place: value for place, value in named if isinstance(value, MutableMapping)}


@dataclass
class Batch:
    tokens: Tensor
    # Gives the output of the last block passed, and what the blocks so far have put in their mappings.
    fetch: Callable[[], tuple[Any, dict[int | str, dict[Any, Any]]]] = field(default_factory=lambda: lambda: (None, {}))
    known: dict[str, tuple[Any, int]] = field(default_factory=dict)  # within the next block
    call: Call | None = None  # of the next block, since making a mask leaves a card idle


def hidden_of(output: Any) -> Tensor:
    return output if isinstance(output, Tensor) else output[0]


def _remember(known: dict[str, tuple[Any, int]], name: str, _: nn.Module, __: object, output: Any) -> None:
    known[name] = output, hidden_of(output)._version


def batched(rows: Sequence[Tensor], tokens_per_batch: int) -> list[Tensor]:
    """Only rows of one length share a batch, so that no padding can enter a statistic."""
    batches: list[Tensor] = []
    for length, alike in groupby(sorted(rows, key=len), key=len):
        batches += torch.stack(list(alike)).split(max(1, tokens_per_batch // length))
    return batches


@contextmanager
def _answering(blocks: Sequence[nn.Module], forward: Callable[..., Any]) -> Iterator[None]:
    for block in blocks:
        vars(block)["forward"] = forward
    try:
        yield
    finally:
        for block in blocks:
            del vars(block)["forward"]


class Stream:
    """Batches waiting at the entrance of one block. What is outside the blocks must be loaded."""

    def __init__(
        self,
        skeleton: Skeleton,
        batches: Sequence[Tensor],
        device: torch.device,
        store: Store | None = None,
        remembers: bool = True,
    ) -> None:
        """With `remembers`, a block's arguments and its settled parts' outputs stay on the device, beside the store."""
        self.device, self.store, self.remembers = device, store or Store(), remembers
        self.model, self.blocks = skeleton.model, list(skeleton.blocks)
        self.batches = [Batch(tokens.to(device)) for tokens in batches]
        self.position = 0

    def enter(self, batch: Batch) -> Call:
        def capture(*args: Any, **kwargs: Any) -> None:
            raise Stop(Call(args, kwargs, batch.known if self.remembers else None))

        if batch.call:
            return batch.call
        passed, current = self.blocks[: self.position], [self.blocks[self.position]]
        output, mappings = batch.fetch()
        try:
            with _answering(passed, lambda *_, **__: output), _answering(current, capture):
                self.model(input_ids=batch.tokens, use_cache=False)
        except Stop as stop:
            call: Call = stop.args[0]
            stop.__traceback__ = None  # its frames hold the embeddings, in a cycle
        else:
            raise PtqError(f"{type(self.model).__name__} skips block {self.position}, so ptq cannot stream it.")
        for place, mapping in call.mappings().items():
            mapping.update(mappings.get(place, {}))
        batch.call = call if self.remembers and call.can_be_kept else None
        return call

    def mark(self) -> Mark:
        """The batches as they are now. They take room in the store until the mark is dropped."""
        return self.position, [batch.fetch for batch in self.batches]

    def go_back(self, mark: Mark) -> None:
        self.position, fetches = mark
        for batch, fetch in zip(self.batches, fetches, strict=True):
            batch.fetch, batch.call = fetch, None

    def calls(self, every: int = 1) -> Iterator[Call]:
        return map(self.enter, self.batches[::every])

    def advance(self, block: nn.Module) -> None:
        for batch in self.batches:
            call = self.enter(batch)
            passed = call.run(block), {place: dict(mapping) for place, mapping in call.mappings().items()}
            del batch.fetch  # first, so that its room can be used again
            batch.fetch, batch.known, batch.call = self.store.keep(passed, self.device), {}, None
        self.position += 1

    def head_input(self, batch: Batch, output: Any) -> Tensor:
        """What the head would receive if `output` were the last block's."""

        def capture(_: nn.Module, args: tuple[Tensor, ...]) -> None:
            seen.append(args[0])
            raise Stop

        seen: list[Tensor] = []
        hook = self.model.get_output_embeddings().register_forward_pre_hook(capture)
        with hook, _answering(self.blocks, lambda *_, **__: output), suppress(Stop):
            self.model(input_ids=batch.tokens, use_cache=False)
        return seen[0]

    def is_finite(self) -> bool:
        return bool(torch.stack([hidden_of(batch.fetch()[0]).isfinite().all() for batch in self.batches]).all())

    def row_logits(self, tokens: Tensor, hidden: Tensor, output: Any) -> Tensor:
        """One row's logits, if `hidden` were that row of the last block's `output`."""
        answer = hidden if isinstance(output, Tensor) else (hidden, *output[1:])
        with _answering(self.blocks, lambda *_, **__: answer):
            return self.model(input_ids=tokens[None], use_cache=False).logits[0]

    def logits(self) -> Iterator[tuple[Tensor, Tensor]]:
        """Each row's tokens and logits, once all blocks are passed. Only one row's logits exist at a time."""
        for batch in self.batches:
            output, _ = batch.fetch()
            for tokens, hidden in zip(batch.tokens, hidden_of(output).split(1), strict=True):
                yield tokens, self.row_logits(tokens, hidden, output)

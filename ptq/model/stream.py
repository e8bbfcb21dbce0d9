"""Carry batches through a model one block at a time.

To learn a block's arguments, the model's own forward is entered again, with every earlier block
returning the saved output at once. The model thus builds each mask and rotary table itself.
"""

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from functools import cache
from inspect import signature
from itertools import groupby
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from ptq.data.examples import Example, as_example
from ptq.model.activation_store import ActivationStore, Fetch
from ptq.model.architecture import owner_of
from ptq.model.call import BlockCall, OutputCache, StopForward, hidden_states_of, replaced_forward, returning
from ptq.model.skeleton import Skeleton
from ptq.util.messages import PtqError, progress


def _no_block_passed() -> tuple[None, dict[Any, Any]]:
    return None, {}


def _cloned(value: Any) -> Any:
    return tree_map_only(Tensor, torch.clone, value)


def _returning_copies(fetch: Fetch) -> Callable[..., Any]:
    """Between its blocks, a model may add an image's features to an output in place."""
    fetch_once = cache(fetch)
    return lambda *_, **__: _cloned(fetch_once()[0])


@dataclass
class Batch:
    inputs: Example
    fetch: Fetch = _no_block_passed  # gives the last block's output, and the blocks' shared state
    cache: OutputCache = field(default_factory=dict)  # within the next block
    call: BlockCall | None = None  # of the next block; it is kept because making a mask leaves a GPU idle
    passed_stacks: tuple[tuple[range, Fetch], ...] = ()  # each with the `fetch` of its last block
    entry: Fetch | None = None  # the arguments of the model around this stack, so that no tower or encoder runs again

    @property
    def tokens(self) -> Tensor:
        return self.inputs.tensors["input_ids"]

    def output(self) -> Any:
        """Of the last block passed."""
        return self.fetch()[0]


class Snapshot(NamedTuple):
    position: int
    fetches: list[Fetch]


def make_batches(sequences: Sequence[Tensor], tokens_per_batch: int) -> list[Tensor]:
    """Only sequences of one length share a batch, so that no padding can enter a statistic."""
    batches: list[Tensor] = []
    for length, alike in groupby(sorted(sequences, key=len), key=len):
        batches += torch.stack(list(alike)).split(max(1, tokens_per_batch // length))
    return batches


def by_sequence(hidden_states: Tensor, tokens: Tensor) -> tuple[Tensor, ...]:
    """A batch of one for each sequence. Some models keep several streams, on an axis ahead of the batch's."""
    axis = batch_axis(hidden_states, tokens)
    return tuple(hidden_states.narrow(axis, index, 1) for index in range(hidden_states.shape[axis]))


def batch_axis(hidden_states: Tensor, tokens: Tensor) -> int:
    has_leading_axis = hidden_states.dim() == 4 and hidden_states.shape[:2] != tokens.shape
    return 1 if has_leading_axis else 0


def without_cache(skeleton: Skeleton) -> dict[str, bool]:
    """Arguments of the model. One that never generates may not know the keyword."""
    model = skeleton.model
    has_cache = (
        skeleton.is_decoder or model.config.is_encoder_decoder or "use_cache" in signature(model.forward).parameters
    )
    return {"use_cache": False} if has_cache else {}


class Stream:
    """Batches waiting at the entrance of one block. What is outside the blocks must be loaded."""

    def __init__(
        self,
        skeleton: Skeleton,
        batches: Sequence[Tensor | Example],
        device: torch.device,
        store: ActivationStore | None = None,
        caching: bool = True,
        dtype: torch.dtype | None = None,
    ) -> None:
        """With `caching`, a block's arguments and its finished children's outputs stay on the device.

        `dtype` is for a model whose weights are not in that of its config.
        """
        self.dtype = dtype or skeleton.dtype
        self.skeleton = skeleton
        self.model = skeleton.model
        self.blocks = skeleton.blocks
        self.device = device
        self.store = store or ActivationStore()
        self.caching = caching
        self.batches = [Batch(as_example(inputs).with_tokens_on(device)) for inputs in batches]
        self.position = 0

    def fork(self) -> "Stream":
        """Another stream from the model's entrance. A tower sees each image once for both."""
        for batch in progress([batch for batch in self.batches if batch.inputs.load_images], "Encoding images"):
            self.call_for(batch)
        other = copy.copy(self)
        other.batches = [Batch(batch.inputs, entry=batch.entry) for batch in self.batches]
        return other

    @property
    def token_count(self) -> int:
        return sum(batch.inputs.token_count for batch in self.batches)

    @property
    def stack(self) -> range:
        """That of the next block, or else the last."""
        return self.skeleton.stack_of(min(self.position, len(self.blocks) - 1))

    @property
    def hidden_size(self) -> int:
        return self.skeleton.hidden_size(min(self.position, len(self.blocks) - 1))

    @property
    def _owner(self) -> nn.Module:
        return owner_of(self.model, self.skeleton.block_names[self.stack.start])

    @contextmanager
    def _skipping_passed_blocks(self, batch: Batch, fetch: Fetch) -> Iterator[None]:
        with ExitStack() as patches:
            for blocks, own_fetch in (*batch.passed_stacks, (range(self.stack.start, self.position), fetch)):
                is_plain = self.skeleton.is_decoder and not batch.inputs.load_images
                forward = returning(own_fetch()[0]) if is_plain else _returning_copies(own_fetch)
                patches.enter_context(replaced_forward([self.blocks[index] for index in blocks], forward))
            yield

    def _run_model(self, inputs: Example, **options: Any) -> Any:
        return self.model(**inputs.arguments(self.device, self.dtype), **without_cache(self.skeleton), **options)

    def _enter(self, batch: Batch) -> None:
        """Run the model's own code up to the next block."""

        def keep_entry(_: nn.Module, args: Any, kwargs: Any) -> None:
            batch.entry = self.store.keep(_cloned((args, kwargs)), self.device)

        if batch.entry:
            args, kwargs = _cloned(batch.entry())
            self._owner(*args, **kwargs)
        elif (batch.inputs.load_images or batch.passed_stacks) and self._owner is not self.model:
            with self._owner.register_forward_pre_hook(keep_entry, with_kwargs=True):
                self._run_model(batch.inputs)
        else:
            self._run_model(batch.inputs)

    def call_for(self, batch: Batch) -> BlockCall:
        """The arguments that the next block gets for this batch."""
        if batch.call:
            return batch.call

        def capture(*args: Any, **kwargs: Any) -> None:
            raise StopForward(BlockCall(args, kwargs, batch.cache if self.caching else None))

        output, shared_state = batch.fetch()
        try:
            with (
                self._skipping_passed_blocks(batch, returning((output, shared_state))),
                replaced_forward([self.blocks[self.position]], capture),
            ):
                self._enter(batch)
        except StopForward as stop:
            call: BlockCall = stop.args[0]
            stop.__traceback__ = None  # its frames hold the embeddings, in a cycle
        else:
            raise PtqError(f"{type(self.model).__name__} skips block {self.position}, so ptq cannot stream it.")
        for name, mapping in call.shared_state().items():
            mapping.update(shared_state.get(name, {}))
        if self.caching and call.can_be_kept:
            batch.call = call
        return call

    def calls(self) -> Iterator[BlockCall]:
        return map(self.call_for, self.batches)

    def advance_batch(self, batch: Batch, call: BlockCall, block: nn.Module) -> None:
        """Once all batches have passed, the caller moves `position` on."""
        output = call.run(block)
        shared_state = {name: dict(mapping) for name, mapping in call.shared_state().items()}
        batch.fetch = _no_block_passed  # first, so that its room in the store can be used again
        batch.fetch = self.store.keep((output, shared_state), self.device)
        batch.cache = {}
        batch.call = None
        if self.position + 1 == self.stack.stop < len(self.blocks):
            batch.passed_stacks += ((self.stack, batch.fetch),)
            batch.entry = None

    def advance(self, block: nn.Module) -> None:
        for batch in self.batches:
            self.advance_batch(batch, self.call_for(batch), block)
        self.position += 1

    def snapshot(self) -> Snapshot:
        """The batches as they are now. They take room in the store until the snapshot is dropped."""
        return Snapshot(self.position, [batch.fetch for batch in self.batches])

    def rewind(self, snapshot: Snapshot) -> None:
        self.position = snapshot.position
        for batch, fetch in zip(self.batches, snapshot.fetches, strict=True):
            batch.fetch = fetch
            batch.call = None

    def is_finite(self) -> bool:
        verdicts = [hidden_states_of(batch.output()).isfinite().all() for batch in self.batches]
        return bool(torch.stack(verdicts).all())

    def model_output(self, batch: Batch, **options: Any) -> Any:
        """Once all blocks are passed."""
        entry = batch.entry
        with self._skipping_passed_blocks(batch, batch.fetch):
            if not (entry and batch.inputs.load_images):
                return self._run_model(batch.inputs, **options)
            with self._owner.register_forward_pre_hook(lambda *_: _cloned(entry()), with_kwargs=True):
                return self._run_model(as_example(batch.tokens), **options)

    def head_input(self, batch: Batch, output: Any) -> Tensor:
        """What a language model's head would receive if `output` were the last block's."""
        inputs: list[Tensor] = []

        def capture(_: nn.Module, args: tuple[Tensor, ...]) -> None:
            inputs.append(args[0])
            raise StopForward

        hook = self.model.get_output_embeddings().register_forward_pre_hook(capture)
        with hook, replaced_forward(self.blocks, returning(output)), suppress(StopForward):
            self.model(input_ids=batch.tokens, use_cache=False)
        return inputs[0]

    def sequence_logits(self, tokens: Tensor, hidden_states: Tensor, output: Any) -> Tensor:
        """One sequence's logits, if `hidden_states` were its part of the last block's `output`."""
        own_output = hidden_states if isinstance(output, Tensor) else (hidden_states, *output[1:])
        with replaced_forward(self.blocks, returning(own_output)):
            return self.model(input_ids=tokens[None], use_cache=False).logits[0]

    def logits(self) -> Iterator[tuple[Tensor, Tensor]]:
        """Each sequence's tokens and logits, once all blocks are passed. One sequence's logits exist at a time."""
        for batch in self.batches:
            output = batch.output()
            for tokens, hidden_states in zip(
                batch.tokens, by_sequence(hidden_states_of(output), batch.tokens), strict=True
            ):
                yield tokens, self.sequence_logits(tokens, hidden_states, output)

"""Carry batches of tokens through a model one block at a time.

To learn a block's arguments, the model's own forward is entered again, with every earlier block
returning the saved output at once. The model thus builds each mask and rotary table itself.
"""

import math
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import count, groupby
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only, tree_unflatten

from ptq.model.call import BlockCall, OutputCache, StopForward, hidden_states_of, replaced_forward, returning
from ptq.model.skeleton import Skeleton
from ptq.util.devices import CPU
from ptq.util.files import save_tensors
from ptq.util.messages import PtqError

Fetch = Callable[[], Any]


class ActivationStore:
    """Where activations wait between blocks: on the device while there is room, then in host memory, then on disk."""

    def __init__(self, device_bytes: float = math.inf, host_bytes: float = 0, folder: Path = Path()) -> None:
        self.free = {"device": device_bytes, "host": host_bytes}
        self.has_overflowed = False  # whether anything has had to leave the device
        self.paths = (folder / str(number) for number in count())

    def keep(self, value: Any, device: torch.device) -> Fetch:
        """Returns a function that gives the value back on the device. Dropping the function frees its room."""
        size = sum(leaf.nbytes for leaf in tree_leaves(value) if isinstance(leaf, Tensor))
        if size <= self.free["device"]:
            return self._reserve("device", size, lambda: value)
        self.has_overflowed = True
        if size <= self.free["host"]:
            on_host = _copy_to(value, CPU)
            return self._reserve("host", size, lambda: _copy_to(on_host, device))
        return _spill(value, next(self.paths), device)

    def _reserve(self, place: str, size: int, fetch: Fetch) -> Fetch:
        self.free[place] -= size
        weakref.finalize(fetch, self._release, place, size)
        return fetch

    def _release(self, place: str, size: int) -> None:
        self.free[place] += size


def _copy_to(value: Any, device: torch.device) -> Any:
    """A non-blocking copy from a GPU goes to pinned memory, which is many times faster. Only the GPU may read it."""
    return tree_map_only(Tensor, lambda tensor: tensor.to(device, non_blocking=True, copy=True), value)


def _spill(value: Any, path: Path, device: torch.device) -> Fetch:
    leaves, structure = tree_flatten(value)
    # Copies, since safetensors refuses tensors that share memory.
    tensors = {str(index): leaf.to(CPU, copy=True) for index, leaf in enumerate(leaves) if isinstance(leaf, Tensor)}
    save_tensors(path, tensors)
    others = [None if isinstance(leaf, Tensor) else leaf for leaf in leaves]

    def fetch() -> Any:
        restored = list(others)
        for index, tensor in load_file(path).items():
            restored[int(index)] = tensor.to(device, copy=True)
        return tree_unflatten(restored, structure)

    weakref.finalize(fetch, path.unlink, missing_ok=True)
    return fetch


def _no_block_passed() -> tuple[None, dict[Any, Any]]:
    return None, {}


@dataclass
class Batch:
    tokens: Tensor
    fetch: Fetch = _no_block_passed  # gives the last block's output, and the blocks' shared state
    cache: OutputCache = field(default_factory=dict)  # within the next block
    call: BlockCall | None = None  # of the next block; it is kept because making a mask leaves a GPU idle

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


class Stream:
    """Batches waiting at the entrance of one block. What is outside the blocks must be loaded."""

    def __init__(
        self,
        skeleton: Skeleton,
        batches: Sequence[Tensor],
        device: torch.device,
        store: ActivationStore | None = None,
        caching: bool = True,
    ) -> None:
        """With `caching`, a block's arguments and its finished children's outputs stay on the device."""
        self.model = skeleton.model
        self.blocks = list(skeleton.blocks)
        self.device = device
        self.store = store or ActivationStore()
        self.caching = caching
        self.batches = [Batch(tokens.to(device)) for tokens in batches]
        self.position = 0

    @property
    def token_count(self) -> int:
        return sum(batch.tokens.numel() for batch in self.batches)

    def call_for(self, batch: Batch) -> BlockCall:
        """The arguments that the next block gets for this batch."""
        if batch.call:
            return batch.call

        def capture(*args: Any, **kwargs: Any) -> None:
            raise StopForward(BlockCall(args, kwargs, batch.cache if self.caching else None))

        output, shared_state = batch.fetch()
        passed = self.blocks[: self.position]
        try:
            with replaced_forward(passed, returning(output)), replaced_forward([self.blocks[self.position]], capture):
                self.model(input_ids=batch.tokens, use_cache=False)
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

    def head_input(self, batch: Batch, output: Any) -> Tensor:
        """What the head would receive if `output` were the last block's."""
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

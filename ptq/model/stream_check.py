"""Check that running a model a block at a time gives what its own forward pass does.

The blocks are replaced by stand-ins that each give a different output. Whatever the model does around its
blocks, such as running some twice or adding an earlier output, then shows without any more weights being read.
"""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ptq.model.call import BlockCall, hidden_states_of, replaced_forward, returning
from ptq.model.loader import load_block
from ptq.model.skeleton import Skeleton
from ptq.model.stream import Stream
from ptq.util.errors import PtqError

PROBE_TOKENS = 4

Calls = list[tuple[int, Tensor]]  # each block that was called, with its input


def _stand_in(index: int, real_output: Any, calls: Calls, /, *args: Any, **kwargs: Any) -> Any:
    calls.append((index, BlockCall(args, kwargs).hidden_states.clone()))
    hidden_states = hidden_states_of(real_output).roll(index + 1, -1)
    return hidden_states if isinstance(real_output, Tensor) else (hidden_states, *real_output[1:])


def _run_with(skeleton: Skeleton, forwards: list[Callable[..., Any]], tokens: Tensor) -> Tensor:
    with ExitStack() as stack:
        for block, forward in zip(skeleton.blocks, forwards, strict=True):
            stack.enter_context(replaced_forward([block], forward))
        return skeleton.model(input_ids=tokens, use_cache=False)[0]


def _agree(first: Tensor, second: Tensor) -> bool:
    return first.shape == second.shape and torch.allclose(first, second, rtol=1e-2, atol=1e-4, equal_nan=True)


def streaming_obstacle(skeleton: Skeleton, first_block: nn.Module, device: torch.device) -> str | None:
    """What is outside the blocks must be loaded."""
    tokens = torch.arange(1, 1 + PROBE_TOKENS, device=device)[None]
    stream = Stream(skeleton, [tokens], device, caching=False)
    (batch,) = stream.batches
    real_output = stream.call_for(batch).run(first_block)

    own_calls: Calls = []
    stand_ins = [partial(_stand_in, index, real_output, own_calls) for index in range(skeleton.depth)]
    own_result = _run_with(skeleton, list(stand_ins), tokens)
    streamed_calls: Calls = []
    for index in range(skeleton.depth):
        call = stream.call_for(batch)
        batch.fetch = returning((_stand_in(index, real_output, streamed_calls, *call.args, **call.kwargs), {}))
        stream.position += 1
    streamed_result = _run_with(skeleton, [returning(batch.output())] * skeleton.depth, tokens)

    if [index for index, _ in own_calls] != list(range(skeleton.depth)):
        cause = "does not run each block once, in order"
    else:
        pairs = [(own, streamed) for (_, own), (_, streamed) in zip(own_calls, streamed_calls, strict=True)]
        if all(_agree(*pair) for pair in [*pairs, (own_result, streamed_result)]):
            return None
        cause = "mixes the outputs of several blocks"
    return (
        f"{type(skeleton.model).__name__} {cause}, so ptq cannot calibrate or score it a block at a time. "
        "`ptq quantize --method rtn --no-validate` needs neither."
    )


def check_streamable(skeleton: Skeleton, device: torch.device, backend: str = "reference") -> None:
    if obstacle := streaming_obstacle(skeleton, load_block(skeleton, 0, device, backend), device):
        raise PtqError(obstacle)

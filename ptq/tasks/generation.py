"""What a whole model writes for some examples, greedily."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from ptq.data.examples import Example, batch_indices
from ptq.runtime.decoding import end_tokens
from ptq.runtime.runnable import Runnable, load_dequantized
from ptq.util.devices import tokens_per_batch
from ptq.util.messages import progress

BATCH_FACTOR = 8  # a step reads all weights for few tokens


def _batches(examples: Sequence[Example], tokens: int) -> Iterator[list[int]]:
    if "attention_mask" not in examples[0].tensors:  # then nothing can be padded
        yield from batch_indices(examples, tokens)
        return
    waiting = sorted(range(len(examples)), key=lambda index: -examples[index].length)
    while waiting:
        size = max(1, tokens // examples[waiting[0]].length)
        yield waiting[:size]
        waiting = waiting[size:]


def _padded(examples: Sequence[Example]) -> Example:
    first = examples[0]
    rows = {name: [each.tensors[name][0] for each in examples] for name in first.tensors}
    return first.with_tensors(**{name: pad_sequence(each, batch_first=True) for name, each in rows.items()})


def _without_end(tokens: Tensor, start: int, ends: Any) -> Tensor:
    end = next((index for index in range(start, len(tokens)) if int(tokens[index]) in ends), len(tokens))
    return tokens[:end].clone()


@torch.no_grad()
def write_greedily(runnable: Runnable, examples: Sequence[Example], most_tokens: int, label: str) -> list[Tensor]:
    """For each example, all the decoder's tokens up to the one that ends them."""
    if not examples:
        return []
    model = load_dequantized(runnable)
    ends = end_tokens(model.generation_config)
    options = {"max_new_tokens": most_tokens, "do_sample": False, "num_beams": 1, "return_dict_in_generate": True}
    written: dict[int, Tensor] = {}
    with progress(None, label, len(examples)) as bar:
        for indices in _batches(examples, BATCH_FACTOR * tokens_per_batch(runnable.device)):
            batch = _padded([examples[index] for index in indices])
            sequences = model.generate(**batch.arguments(runnable.device, runnable.skeleton.dtype), **options).sequences
            start = batch.length if runnable.skeleton.is_decoder else 1  # some decoders start with their end token
            written |= zip(indices, (_without_end(each, start, ends) for each in sequences.cpu()), strict=True)
            bar.update(len(indices))
    return [written[index] for index in range(len(examples))]

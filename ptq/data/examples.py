"""An example is one input of a model, such as a text, a pair of texts, an image, or a chat with images."""

import hashlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ptq.util.numbers import batched

Shapes = tuple[tuple[str, torch.Size], ...]


def tensors_digest(tensors: Iterable[Tensor]) -> str:
    digest = hashlib.sha256()
    for tensor in tensors:
        digest.update(tensor.contiguous().flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest()


@dataclass(frozen=True, eq=False)
class Example:
    """Or a batch of several."""

    tensors: dict[str, Tensor]  # the model's keyword arguments, with the batch's axis first
    length: int  # in tokens, as the blocks count them
    title: str = ""  # its text or its file's name, for the author's eyes alone
    group: str = ""  # examples of one group compete, as a query's passages do
    load_images: Callable[[], dict[str, Tensor]] | None = None  # a chat's other arguments, too large to keep
    images_digest: str = ""

    @property
    def size(self) -> int:
        return len(next(iter(self.tensors.values())))

    @property
    def token_count(self) -> int:
        return self.size * self.length

    @property
    def shapes(self) -> Shapes:
        return tuple((name, tensor.shape) for name, tensor in self.tensors.items())

    @property
    def digest(self) -> str:
        return tensors_digest(self.tensors.values()) + self.images_digest

    def with_tensors(self, **tensors: Tensor) -> "Example":
        return replace(self, tensors=self.tensors | tensors)

    def with_tokens_on(self, device: torch.device) -> "Example":
        """Pixels and sound stay on the host, where there is more room."""
        tokens = {name: tensor for name, tensor in self.tensors.items() if not tensor.is_floating_point()}
        return self.with_tensors(**{name: tensor.to(device) for name, tensor in tokens.items()})

    def arguments(self, device: torch.device, dtype: torch.dtype) -> dict[str, Tensor]:
        tensors = self.tensors | self.load_images() if self.load_images else self.tensors
        return {
            name: each.to(device, dtype if each.is_floating_point() else each.dtype) for name, each in tensors.items()
        }


def as_example(inputs: Tensor | Example) -> Example:
    """A tensor holds token ids, as [sequences, tokens]."""
    return inputs if isinstance(inputs, Example) else Example({"input_ids": inputs}, inputs.shape[1])


def batch_indices(examples: Sequence[Example], tokens_per_batch: int) -> Iterator[list[int]]:
    """Only examples of one shape share a batch, so that no padding can enter a statistic."""
    alike: dict[object, list[int]] = defaultdict(list)
    for index, example in enumerate(examples):
        alike[index if example.load_images else example.shapes].append(index)
    for indices in alike.values():
        size = max(1, tokens_per_batch // examples[indices[0]].length)
        yield from batched(indices, size)


def join_examples(examples: Sequence[Example]) -> Example:
    first = examples[0]
    return first.with_tensors(**{name: torch.cat([each.tensors[name] for each in examples]) for name in first.tensors})


def batch_examples(examples: Sequence[Example], tokens_per_batch: int) -> list[Example]:
    batches = batch_indices(examples, tokens_per_batch)
    return [join_examples([examples[index] for index in indices]) for indices in batches]


def until_tokens(examples: Iterable[Example], tokens: int) -> list[Example]:
    """The first few that have so many together. No further one is made."""
    taken = []
    remaining = iter(examples)
    while tokens > 0 and (example := next(remaining, None)):
        taken.append(example)
        tokens -= example.length
    return taken

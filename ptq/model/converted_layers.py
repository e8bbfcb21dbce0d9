"""An encoder's Linears that transformers cuts out of one tensor as it loads, each under a key of its own."""

from collections.abc import Iterable

from torch import Tensor, nn

from ptq.model.loader import load_block
from ptq.model.skeleton import Skeleton, build_skeleton
from ptq.sources.source import WrappedSource
from ptq.util.devices import CPU


class ConvertedSource(WrappedSource):
    """They take the names that the model has for them, which transformers loads too."""

    def __init__(self, skeleton: Skeleton) -> None:
        super().__init__(skeleton.source)
        self.stored = build_skeleton(skeleton.source)
        self.built = {name: value for name, value in self.stored.block_parameters() if name not in skeleton.keys}
        replaced = {key for key, name in skeleton.converted.items() if name in self.built}
        self.headers = {key: header for key, header in self.inner.headers.items() if key not in replaced} | self.built
        # The model's own code would miss the old names, and make up weights for them.
        self.config = {key: value for key, value in self.inner.config.items() if key != "auto_map"}

    def stored_size(self, key: str) -> int:
        return self.built[key].nbytes if key in self.built else self.inner.stored_size(key)

    def read(self, keys: Iterable[str]) -> dict[str, Tensor]:
        keys = list(keys)
        tensors = self.inner.read(key for key in keys if key not in self.built)
        for index in range(self.stored.depth):
            prefix = self.stored.prefix(index)
            if wanted := [key for key in keys if key in self.built and key.startswith(prefix)]:
                block = load_block(self.stored, index, CPU)
                tensors |= {key: block.get_parameter(key.removeprefix(prefix)).data for key in wanted}
        return tensors

    def fingerprint(self) -> str:
        return self.inner.fingerprint()


def with_layers_converted(skeleton: Skeleton) -> Skeleton:
    """A decoder keeps such layers as they are, since vLLM serves it by the checkpoint's names."""
    owners = [name.rpartition(".")[0] for name in skeleton.converted.values() if skeleton.is_in_block(name)]
    are_linears = all(isinstance(skeleton.model.get_submodule(owner), nn.Linear) for owner in owners)
    if skeleton.is_decoder or skeleton.tied.keys() & dict(skeleton.block_parameters()) or not (owners and are_linears):
        return skeleton
    return build_skeleton(ConvertedSource(skeleton), skeleton.dtype)

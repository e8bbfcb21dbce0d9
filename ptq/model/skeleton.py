"""A model without its weights, together with the source that has them."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from ptq.model.architecture import (
    check_is_decoder,
    empty_model,
    find_blocks,
    language_model_class,
    other_head_class,
    replace_conv1d,
    stored_dtype,
)
from ptq.model.keys import map_keys
from ptq.sources.regrouped import UntiedSource
from ptq.sources.source import Source
from ptq.util.messages import PtqError


@dataclass(frozen=True)
class Skeleton:
    source: Source
    model: Any  # parameters on the meta device; Conv1D and fused experts replaced by Linears
    blocks_name: str
    keys: dict[str, str]  # parameter -> the checkpoint's key, where they match one to one
    converted: dict[str, str]  # key -> the parameter that transformers converts it into
    transposed: frozenset[str]  # weights that the checkpoint holds as [in, out]
    quantization: dict[str, Any] | None  # the checkpoint's quantization_config
    stored_dtype: torch.dtype
    is_language_model: bool  # or else it has a classifier, reward or pooling head
    foreign_experts: frozenset[str]  # modules whose experts are stored one by one, which transformers cannot load
    kept: dict[str, str] = field(default_factory=dict)  # Linears that must not be quantized, and why

    @property
    def blocks(self) -> nn.ModuleList:
        return self.model.get_submodule(self.blocks_name)

    @property
    def depth(self) -> int:
        return len(self.blocks)

    @property
    def dtype(self) -> torch.dtype:
        """What it computes in."""
        return self.model.config.dtype

    @property
    def text_config(self) -> Any:
        return self.model.config.get_text_config()

    @property
    def is_multimodal(self) -> bool:
        return self.text_config is not self.model.config

    @property
    def tied(self) -> dict[str, str]:
        """Each parameter that is tied to another, and that other."""
        return dict(self.model.all_tied_weights_keys or {})

    @property
    def shared(self) -> set[str]:
        """The parameters on either side of a tie."""
        return {*self.tied, *self.tied.values()}

    @cached_property
    def head_name(self) -> str | None:
        head = self.model.get_output_embeddings()
        return next((name for name, module in self.model.named_modules() if module is head), None)

    def _stored_twin(self, module: str | None) -> str | None:
        """The module itself, unless its weight is tied to one that the checkpoint holds in its place."""
        for pair in self.tied.items():
            if f"{module}.weight" in pair:
                copy, original = pair
                return (original if original in self.keys else copy).removesuffix(".weight")
        return module

    @cached_property
    def head_matrix(self) -> str | None:
        """The module that holds the head's weight: the embeddings, if the two are tied."""
        return self._stored_twin(self.head_name)

    @cached_property
    def embedding_matrix(self) -> str | None:
        embeddings = self.model.get_input_embeddings()
        return self._stored_twin(next((name for name, each in self.model.named_modules() if each is embeddings), None))

    def is_in_block(self, name: str) -> bool:
        return name.startswith(f"{self.blocks_name}.")

    def prefix(self, block: int) -> str:
        return f"{self.blocks_name}.{block}."

    def weight_key(self, layer: str) -> str:
        return self.keys.get(f"{layer}.weight", f"{layer}.weight")

    def stored_name(self, layer: str) -> str:
        """What the checkpoint calls a module that has a weight."""
        return self.weight_key(layer).removesuffix(".weight")

    def keys_under(self, prefix: str) -> list[str]:
        direct = [key for name, key in self.keys.items() if name.startswith(prefix)]
        converted = [key for key, name in self.converted.items() if name.startswith(prefix)]
        return direct + converted

    def oriented(self, parameter: str, tensor: Tensor) -> Tensor:
        """From the checkpoint's orientation to the model's, or back."""
        return tensor.T if parameter in self.transposed else tensor

    def stored_parents(self, block: int) -> dict[str, str]:
        """For each module of a block that holds a Linear: what the checkpoint would call that module."""
        parents = {}
        for name, module in self.blocks[block].named_modules():
            if isinstance(module, nn.Linear):
                stored = self.stored_name(self.prefix(block) + name)
                parents[name.rpartition(".")[0]] = stored.rpartition(".")[0]
        return parents


def build_skeleton(source: Source, dtype: torch.dtype | None = None, *, as_language_model: bool = False) -> Skeleton:
    """`dtype` is what to compute in, by default the checkpoint's own."""
    config = source.load_config()
    check_is_decoder(config)
    other_class = None if as_language_model else other_head_class(source, config)
    quantization = vars(config).pop("quantization_config", None)
    checkpoint_dtype = stored_dtype(source)
    auto_class = other_class or language_model_class(config)
    model = empty_model(auto_class, config, dtype or checkpoint_dtype, source.trust_remote_code)
    transposed = replace_conv1d(model)
    keys, converted, foreign_experts = map_keys(model, source.headers)
    return Skeleton(
        source=source,
        model=model,
        blocks_name=find_blocks(model),
        keys=keys,
        converted=converted,
        transposed=transposed,
        quantization=quantization,
        stored_dtype=checkpoint_dtype,
        is_language_model=other_class is None,
        foreign_experts=foreign_experts,
    )


def with_untied_head(skeleton: Skeleton) -> Skeleton:
    """The head and the embeddings get a key each, so that they can be changed apart."""
    copies = {}
    for pair in skeleton.tied.items():
        copy, original = pair if pair[1] in skeleton.keys else reversed(pair)
        if copy not in skeleton.keys and not skeleton.is_in_block(copy):
            copies[copy] = skeleton.keys[original]
    return replace(build_skeleton(UntiedSource(skeleton.source, copies), skeleton.dtype), kept=skeleton.kept)


def stored_twice(skeleton: Skeleton) -> list[tuple[str, str]]:
    """The keys of each tied pair of which the checkpoint holds both: the copy's, then the original's."""
    keys = skeleton.keys
    return [(keys[copy], keys[original]) for copy, original in skeleton.tied.items() if {copy, original} <= keys.keys()]


def with_own_head(skeleton: Skeleton) -> Skeleton:
    """transformers does not tie a head that is stored with other values, whatever the config says. Others would."""
    source = skeleton.source
    if not source.is_fetched or all(torch.equal(*source.read(pair).values()) for pair in stored_twice(skeleton)):
        return skeleton
    return with_untied_head(skeleton)


def check_complete(skeleton: Skeleton) -> None:
    """For an unquantized model. A missing or misshapen tensor should not surface an hour into the run."""
    for name, parameter in skeleton.model.named_parameters():
        key = skeleton.keys.get(name, "")
        header = skeleton.source.headers.get(key)
        if header is None:
            # One converted tensor can fill several parameters, so with any, loading is left to tell.
            if name not in skeleton.shared and not skeleton.converted:
                raise PtqError(f"{skeleton.source.name} has no tensor for {name}. The checkpoint is incomplete.")
        elif skeleton.oriented(name, header).shape != parameter.shape:
            raise PtqError(
                f"{key} is {list(header.shape)}, but the model's config asks for {list(parameter.shape)}. "
                "The checkpoint does not match its config."
            )

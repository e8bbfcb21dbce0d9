"""A model without its weights, together with the source that has them."""

from collections.abc import Container, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from ptq.model.architecture import empty_model, find_blocks, find_stacks, parameter_count, replace_conv1d, stored_dtype
from ptq.model.keys import map_keys
from ptq.model.model_class import ENCODER_DECODERS, LANGUAGE_MODELS, auto_class_of, is_decoder, language_model_class
from ptq.sources.regrouped import UntiedSource
from ptq.sources.source import Source
from ptq.util.messages import PtqError


@dataclass(frozen=True)
class Skeleton:
    source: Source
    model: Any  # parameters on the meta device; Conv1D and fused experts replaced by Linears
    auto_class: str  # the name of the one in transformers that loads it
    stacks: tuple[str, ...]  # the names of its lists of blocks, in running order; a decoder has one
    keys: dict[str, str]  # parameter -> the checkpoint's key, where they match one to one
    converted: dict[str, str]  # key -> the parameter that transformers converts it into
    transposed: frozenset[str]  # weights that the checkpoint holds as [in, out]
    quantization: dict[str, Any] | None  # the checkpoint's quantization_config
    stored_dtype: torch.dtype
    foreign_experts: frozenset[str]  # modules whose experts are stored one by one, which transformers cannot load
    kept: dict[str, str] = field(default_factory=dict)  # Linears that must not be quantized, and why

    @cached_property
    def is_decoder(self) -> bool:
        return is_decoder(self.model.config)

    @property
    def is_language_model(self) -> bool:
        return self.is_decoder and self.auto_class in LANGUAGE_MODELS

    @property
    def is_sequence_to_sequence(self) -> bool:
        return not self.is_decoder and self.auto_class in ENCODER_DECODERS

    @property
    def is_encoder(self) -> bool:
        return not (self.is_decoder or self.is_sequence_to_sequence)

    @property
    def blocks_name(self) -> str:
        """Of a decoder's one stack."""
        (name,) = self.stacks
        return name

    @cached_property
    def block_names(self) -> list[str]:
        return [f"{stack}.{index}" for stack in self.stacks for index in self.model.get_submodule(stack)._modules]

    @property
    def blocks(self) -> list[nn.Module]:
        """Of all stacks."""
        return [block for stack in self.stacks for block in self.model.get_submodule(stack)]

    @property
    def depth(self) -> int:
        return len(self.block_names)

    def block_modules(self) -> Iterator[tuple[str, nn.Module]]:
        for stack in self.stacks:
            yield from self.model.get_submodule(stack).named_modules(prefix=stack)

    def block_parameters(self) -> Iterator[tuple[str, nn.Parameter]]:
        for stack in self.stacks:
            yield from self.model.get_submodule(stack).named_parameters(prefix=stack)

    def set_block(self, index: int, block: nn.Module) -> None:
        self.model.set_submodule(self.block_names[index], block)

    def stack_of(self, block: int) -> range:
        """The blocks that are in one list with this one."""
        start = block - int(self.block_names[block].rpartition(".")[2])
        stack = self.model.get_submodule(self.block_names[block].rpartition(".")[0])
        return range(start, start + len(stack))

    def hidden_size(self, block: int = -1) -> int:
        """Outside decoders, configs name it in many ways, and it may change from block to block."""
        if self.is_decoder:
            return self.text_config.hidden_size
        return next(filter(None, (getattr(each, "in_features", 0) for each in self.blocks[block].modules())))

    @property
    def vocabulary_size(self) -> int:
        """0 for a model that reads and writes no text."""
        return getattr(self.text_config, "vocab_size", None) or 0

    @property
    def dtype(self) -> torch.dtype:
        """What it computes in."""
        return self.model.config.dtype

    @property
    def text_config(self) -> Any:
        return self.model.config.get_text_config()

    @property
    def is_multimodal(self) -> bool:
        """Whether it is a decoder with a vision or audio tower."""
        return self.is_decoder and self.text_config is not self.model.config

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
        """None outside decoders, whose embeddings alone can be quantized."""
        embeddings = self.model.get_input_embeddings() if self.is_decoder else None
        return self._stored_twin(next((name for name, each in self.model.named_modules() if each is embeddings), None))

    def is_in_block(self, name: str) -> bool:
        return name.startswith(tuple(f"{stack}." for stack in self.stacks))

    def prefix(self, block: int) -> str:
        return f"{self.block_names[block]}."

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


def _drop_unstored_pooler(model: Any, source: Source) -> None:
    """Many embedders are saved without the pooler that their class has, and never use it."""
    pooler = getattr(model, "pooler", None)
    has_weights = isinstance(pooler, nn.Module) and parameter_count(pooler) > 0
    if has_weights and not any("pooler." in key for key in source.headers):
        model.pooler = None


def _compute_unstored_tables(model: Any, keys: Container[str]) -> None:
    """Marian saves no sinusoids, though they are parameters. They become buffers, as in other models."""
    parameters = dict(model.named_parameters())
    for name in [name for name in model._keys_to_ignore_on_save or () if name in parameters and name not in keys]:
        owner, _, leaf = name.rpartition(".")
        module = model.get_submodule(owner).to_empty(device="cpu")
        model._init_weights(module)
        module.register_buffer(leaf, module._parameters.pop(leaf).detach(), persistent=False)


def build_skeleton(source: Source, dtype: torch.dtype | None = None, *, as_language_model: bool = False) -> Skeleton:
    """`dtype` is what to compute in, by default the checkpoint's own."""
    config = source.load_config()
    auto_class = language_model_class(config) if as_language_model else auto_class_of(source, config)
    quantization = vars(config).pop("quantization_config", None)
    checkpoint_dtype = stored_dtype(source)
    model = empty_model(auto_class, config, dtype or checkpoint_dtype, source.trust_remote_code)
    _drop_unstored_pooler(model, source)
    transposed = replace_conv1d(model)
    keys, converted, foreign_experts = map_keys(model, source.headers)
    _compute_unstored_tables(model, keys)
    return Skeleton(
        source=source,
        model=model,
        auto_class=auto_class.__name__,
        stacks=(find_blocks(model),) if is_decoder(config) else find_stacks(model),
        keys=keys,
        converted=converted,
        transposed=transposed,
        quantization=quantization,
        stored_dtype=checkpoint_dtype,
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
    pairs = stored_twice(skeleton) if source.is_fetched else []
    own = {copy for copy, original in pairs if not torch.equal(*source.read([copy, original]).values())}
    if own and skeleton.is_decoder:
        return with_untied_head(skeleton)
    # Other models tie more than the head, and T5 reads another setting from that switch. Their config stays as it is.
    for name in [name for name in skeleton.tied if skeleton.keys.get(name) in own]:
        del skeleton.model.all_tied_weights_keys[name]
    return skeleton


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

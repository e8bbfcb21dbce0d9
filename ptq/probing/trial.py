"""Run the model's code on a small stand-in, so that what would go wrong with its real weights shows in the plan.

The stand-in's weights are random and float32. Each Linear has a low rank, and of a decoder's blocks that are built
alike only one or two run.
"""

import copy
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only
from transformers import PretrainedConfig

from ptq.data.examples import as_example
from ptq.model.block_copies import clone_block
from ptq.model.call import BlockCall, hidden_states_of, on_inputs, replaced_forward, returning
from ptq.model.linears import expert_owners, is_plain_linear, names_under
from ptq.model.loader import assign
from ptq.model.modality import modality_of, probe_example
from ptq.model.skeleton import Skeleton
from ptq.model.stream import Stream, without_cache
from ptq.probing.tracer import block_signature, randomize_
from ptq.util.devices import CPU
from ptq.util.messages import Notes, PtqError, first_line

PROBE_TOKENS = 4

Calls = list[tuple[int, Tensor]]  # each block that was called, with its input
RANK = 8
VOCABULARY = 64
TOKENS = 16
LARGE_TABLE = 2**22  # values
MAX_VALUES = 2**29  # of a parameter that cannot be made small
DESCRIPTIONS = (Tensor.dtype.__get__, Tensor.device.__get__)  # type: ignore[attr-defined]
OWN_CODE = "they compute more than a matrix product"
WEIGHT_IS_READ = "the model uses their weights outside them"
NEVER_CALLED = "no input reaches them"
OUT_OF_ORDER = "does not run each block once, in order"
MIXES_OUTPUTS = "mixes the outputs of several blocks"
REBUILDS_BLOCKS = "rebuilds its blocks to suit the input"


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


def _cannot_stream(skeleton: Skeleton, cause: str) -> str:
    return (
        f"{type(skeleton.model).__name__} {cause}, so ptq cannot calibrate or score it a block at a time. "
        "`ptq quantize --method rtn --no-validate` needs neither."
    )


def streaming_obstacle(skeleton: Skeleton, first_block: nn.Module, device: torch.device) -> str | None:
    """Why running a block at a time would not give what the model's own forward pass does.

    The blocks are replaced by stand-ins that each give a different output. Whatever the model does around its blocks,
    such as running some twice, then shows without more weights being read. What is outside them must be loaded.
    """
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
        cause = OUT_OF_ORDER
    else:
        pairs = [(own, streamed) for (_, own), (_, streamed) in zip(own_calls, streamed_calls, strict=True)]
        if all(_agree(*pair) for pair in [*pairs, (own_result, streamed_result)]):
            return None
        cause = MIXES_OUTPUTS
    return _cannot_stream(skeleton, cause)


def check_streamable(skeleton: Skeleton, first_block: nn.Module, device: torch.device) -> None:
    """For a decoder, whose trial may have been left out. Any other model has passed its own."""
    if skeleton.is_decoder and (obstacle := streaming_obstacle(skeleton, first_block, device)):
        raise PtqError(obstacle)


class ProbeError(Exception):
    """Its message completes "..., since ..."."""


@contextmanager
def probing() -> Iterator[None]:
    """A model's own code may raise nearly anything on a probe that it would not on its real weights."""
    try:
        yield
    except (RuntimeError, AttributeError, LookupError, ValueError, TypeError, AssertionError) as error:
        raise ProbeError(f"its code does not run on stand-ins for its layers ({first_line(error, 80)})") from error


class _WatchedWeight(Tensor):
    """Tells its layer if more than its dtype or device is asked of it, which a quantized layer could not give."""

    layer: "LowRankLinear"

    def _values(self) -> Tensor:
        self.layer.weight_reads += 1
        return self.layer.get_parameter("1.weight") @ self.layer.get_parameter("0.weight")

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in DESCRIPTIONS:
            return func(torch.empty(0))
        args, kwargs = tree_map_only(cls, cls._values, (args, kwargs or {}))
        return func(*args, **kwargs)


class LowRankLinear(nn.Sequential):
    """Its first child stands for the Linear's columns, and its second for the rows and the bias."""

    def __init__(self, linear: nn.Linear) -> None:
        super().__init__(
            nn.Linear(linear.in_features, RANK, bias=False, device="meta"),
            nn.Linear(RANK, linear.out_features, bias=linear.bias is not None, device="meta"),
        )
        self.in_features = linear.in_features
        self.out_features = linear.out_features
        self.weight_reads = 0  # a count, since `block_signature` includes any attribute that is True

    @property
    def weight(self) -> Tensor:
        watched = torch.empty(0).as_subclass(_WatchedWeight)
        watched.layer = self
        return watched

    @property
    def bias(self) -> Any:
        return self[1].bias


def _make_small_and_random_(root: nn.Module, generator: torch.Generator) -> None:
    for name, module in list(root.named_modules(remove_duplicate=False)):
        if isinstance(module, nn.Linear) and is_plain_linear(module):
            root.set_submodule(name, LowRankLinear(module))
        elif isinstance(module, nn.Embedding) and module.weight.numel() > LARGE_TABLE:
            module.weight = nn.Parameter(module.weight[:VOCABULARY])
            module.padding_idx = None
            module.register_forward_pre_hook(lambda _, args: (args[0] % VOCABULARY, *args[1:]))
    for name, parameter in list(root.named_parameters(remove_duplicate=False)):
        if parameter.numel() > MAX_VALUES:
            raise ProbeError(f"{name} is too large to try")
        assign(root, name, torch.empty(parameter.shape))
    randomize_(root.float(), generator)


class ProbeModel:
    def __init__(self, skeleton: Skeleton, blocks_per_kind: int = 1) -> None:
        generator = torch.Generator().manual_seed(0)
        running: dict[str, list[int]] = defaultdict(list)
        self.kinds = []  # for each block, the one that runs in its place
        for index, block in enumerate(skeleton.blocks):
            alike = running[block_signature(block)]
            if len(alike) < blocks_per_kind or not skeleton.is_decoder:
                alike.append(index)
            self.kinds.append(alike[-1])
        self.blocks = {index: clone_block(skeleton.blocks[index]) for index in sorted(set(self.kinds))}
        self.skipped = [block for index, block in enumerate(skeleton.blocks) if index not in self.blocks]

        configs = [getattr(module, "config", None) for module in skeleton.model.modules()]
        shared: dict[int, Any] = {id(config): config for config in configs if isinstance(config, PretrainedConfig)}
        shared |= {id(skeleton.model.get_submodule(stack)): nn.ModuleList() for stack in skeleton.stacks}
        self.model = copy.deepcopy(skeleton.model, shared)
        for module in (self.model, *self.blocks.values()):
            _make_small_and_random_(module, generator)
        for index, (name, block) in enumerate(zip(skeleton.block_names, skeleton.blocks, strict=True)):
            self.model.get_submodule(name.rpartition(".")[0]).append(self.blocks.get(index, block))
        if skeleton.is_decoder:
            tokens = torch.randint(min(VOCABULARY, skeleton.vocabulary_size), (1, TOKENS), generator=generator)
            self.example = as_example(tokens)
        else:
            self.example = probe_example(skeleton)
        self.arguments = self.example.arguments(CPU, torch.float32) | without_cache(skeleton)

    def run(self, watch: Callable[[int, BlockCall], None] | None = None) -> Tensor:
        """The model's output. `watch` gets each running block's index and arguments."""
        latest_output: list[Any] = []

        def after_block(index: int, _: nn.Module, args: Any, kwargs: Mapping[str, Any], output: Any) -> None:
            if not isinstance(hidden_states_of(output), Tensor):
                raise ProbeError("its blocks do not return their hidden states first")
            latest_output[:] = [output]
            if watch:
                watch(index, BlockCall(args, dict(kwargs)))

        def pass_on(*args: Any, **kwargs: Any) -> Any:
            hidden_states = BlockCall(args, kwargs).hidden_states
            (output,) = latest_output
            return hidden_states if isinstance(output, Tensor) else (hidden_states, *output[1:])

        with ExitStack() as stack:
            stack.enter_context(replaced_forward(self.skipped, pass_on))
            for index, block in self.blocks.items():
                stack.enter_context(block.register_forward_hook(partial(after_block, index), with_kwargs=True))
            return hidden_states_of(self.model(**self.arguments))

    def real_name(self, parameter: str) -> str:
        """Of the model's own parameter that one of the probe's stands for."""
        owner, _, leaf = parameter.rpartition(".")
        parent = owner.rpartition(".")[0]
        return f"{parent}.{leaf}" if isinstance(self.model.get_submodule(parent), LowRankLinear) else parameter


class Trial(NamedTuple):
    kept: dict[str, str]  # the Linears that cannot be replaced, and why
    streaming_obstacle: str | None = None
    example_tokens: int = 0  # that the first block gets of the probe, in a model that is no decoder
    has_run: bool = True


def _irreplaceable(skeleton: Skeleton, probe: ProbeModel) -> dict[str, str]:
    layers = {name: module for name, module in probe.model.named_modules() if isinstance(module, LowRankLinear)}
    calls: Counter[str] = Counter()
    with on_inputs(probe.model, layers, lambda name, _: calls.update([name])):
        probe.run()
    experts = expert_owners(skeleton)  # which a few tokens do not all reach
    reasons = {name: NEVER_CALLED for name in layers if name not in calls and name not in experts}
    reasons |= {name: WEIGHT_IS_READ for name, layer in layers.items() if layer.weight_reads}
    return {
        skeleton.prefix(index) + name: reasons[skeleton.prefix(kind) + name]
        for index, kind in enumerate(probe.kinds)
        for name in names_under(skeleton.prefix(kind), reasons)
    }


def _try_decoder(skeleton: Skeleton, probe: ProbeModel) -> Trial:
    obstacle = streaming_obstacle(replace(skeleton, model=probe.model), probe.blocks[0], CPU)
    return Trial(_irreplaceable(skeleton, probe), obstacle)


def _streams_alike(skeleton: Skeleton, probe: ProbeModel, expected: Tensor) -> bool:
    stream = Stream(replace(skeleton, model=probe.model), [probe.example], CPU, caching=False, dtype=torch.float32)
    try:
        with probing():
            for block in probe.blocks.values():
                stream.advance(block)
            return _agree(hidden_states_of(stream.model_output(stream.batches[0])), expected)
    except ProbeError:  # an earlier block's output is used, and has another shape
        return False


def _try_stacks(skeleton: Skeleton, probe: ProbeModel) -> Trial:
    """The whole probe runs, and is compared with one that is streamed."""
    calls: list[tuple[int, Tensor]] = []
    signatures = list(map(block_signature, probe.blocks.values()))
    expected = probe.run(lambda index, call: calls.append((index, call.hidden_states)))
    obstacle = None
    if [index for index, _ in calls] != list(range(skeleton.depth)):
        obstacle = _cannot_stream(skeleton, OUT_OF_ORDER)
    elif signatures != list(map(block_signature, probe.blocks.values())):
        obstacle = _cannot_stream(skeleton, REBUILDS_BLOCKS)
    elif not _streams_alike(skeleton, probe, expected):
        obstacle = _cannot_stream(skeleton, MIXES_OUTPUTS)
    return Trial(_irreplaceable(skeleton, probe), obstacle, calls[0][1].numel() // skeleton.hidden_size(0))


def try_model(skeleton: Skeleton, notes: Notes) -> Trial:
    modules = skeleton.block_modules()
    kept = {name: OWN_CODE for name, module in modules if isinstance(module, nn.Linear) and not is_plain_linear(module)}
    try:
        with probing():
            trial = (_try_decoder if skeleton.is_decoder else _try_stacks)(skeleton, ProbeModel(skeleton))
    except ProbeError as error:
        if not skeleton.is_decoder:
            what = f"{type(skeleton.model).__name__} on {modality_of(skeleton)} input alone"
            raise PtqError(f"ptq cannot run a {what}: {error}.") from error
        notes.add(f"The model was not tried ahead, since {error}. Any fault will show as it runs.")
        return Trial(kept, has_run=False)
    return trial._replace(kept=kept | trial.kept)

"""Find how a rotation can be fused into a model's weights, and check on a probe that its logits stay the same.

R1 turns the residual stream: the embeddings and the layers that add to it, and back in the layers that read its norms.
R2 turns each head's values, between the value and output projections.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import partial

import torch
from torch import Tensor, nn

from ptq.model.call import BlockCall
from ptq.model.linears import is_norm, names_under, output_projections, weight_of
from ptq.model.skeleton import Skeleton
from ptq.probing.folds import TOLERANCE, Fold
from ptq.probing.tracer import trace_block
from ptq.probing.trial import LowRankLinear, ProbeError, ProbeModel, probing
from ptq.sources.rotated import COLUMNS, ROWS, STREAM, AbsorbGain, ResetGain, Rotate, Rotation, Step, apply_steps_

Steps = list[tuple[str, Step]]  # each with its parameter


class NotRotatableError(Exception):
    """Its message completes "The weights are not rotated, since ..."."""


def _reading(norm: str, offset: float, readers: Iterable[str], hidden_size: int) -> Iterator[tuple[str, Step]]:
    yield f"{norm}.weight", ResetGain(offset)
    for reader in readers:
        yield f"{reader}.weight", AbsorbGain(f"{norm}.weight", offset)
        yield f"{reader}.weight", Rotate(COLUMNS, hidden_size)


def _writing(model: nn.Module, layer: str, step: Rotate) -> Steps:
    return [(f"{layer}.{name}", step) for name, _ in model.get_submodule(layer).named_parameters()]


def _value_steps(model: nn.Module, fold: Fold, prefix: str) -> Steps:
    """For a fold from one Linear into an output projection. Empty outside attention."""
    attention = model.get_submodule((prefix + fold.producer).rsplit(".", 2)[0])
    head_size = getattr(attention, "head_dim", None)
    start = int(fold.rows.min())
    value_count = len(weight_of(model, prefix + fold.producer)) - start
    if not head_size or value_count % head_size or len(fold.rows) % value_count:
        return []
    on_heads = partial(Rotate, size=head_size, name=prefix + fold.producer, matrix_count=value_count // head_size)
    steps = _writing(model, prefix + fold.producer, on_heads(ROWS, start=start))
    return steps + [(f"{prefix}{name}.weight", on_heads(COLUMNS)) for name in fold.consumers]


def _block_steps(model: nn.Module, prefix: str, call: BlockCall) -> tuple[Steps, Steps]:
    """Those of R1 and those of R2. They are a guess, until the logits bear it out."""
    block = model.get_submodule(prefix.removesuffix("."))
    hidden_size = call.hidden_states.shape[-1]
    shapes = {
        name: (layer.out_features, layer.in_features)
        for name, layer in block.named_modules()
        if isinstance(layer, LowRankLinear)
    }
    writers = sorted(output_projections(shapes, hidden_size))
    stream_steps: Steps = []
    value_steps: Steps = []
    for name in writers:
        stream_steps += _writing(model, f"{prefix}{name}.1", Rotate(ROWS, hidden_size))
    for fold in trace_block(block, call, layers=(), with_folds=True).folds:
        feeds_writers = {name.removesuffix(".0") for name in fold.consumers}.issubset(writers)
        if not is_norm(block.get_submodule(fold.producer)):
            value_steps += _value_steps(model, fold, prefix) if feeds_writers else []
        elif len(fold.rows) == hidden_size and not feeds_writers:
            readers = [prefix + name for name in fold.consumers]
            stream_steps += _reading(prefix + fold.producer, fold.offset, readers, hidden_size)
    return stream_steps, value_steps


def _ends_of_stream(skeleton: Skeleton) -> tuple[str, str, list[str]]:
    """The embeddings, the last norm and the heads. Nothing else outside the blocks may touch the stream."""
    model = skeleton.model
    hidden_size = skeleton.text_config.hidden_size
    decoder = skeleton.blocks_name.rpartition(".")[0]
    embeddings = next(name for name, module in model.named_modules() if module is model.get_input_embeddings())
    norms = [f"{decoder}.{name}" for name, module in model.get_submodule(decoder).named_children() if is_norm(module)]
    heads = [name for name, module in model.named_children() if type(module) is nn.Linear]
    if not norms or not heads:
        raise NotRotatableError("it does not end in a norm and a head, which could turn the stream back")

    ends = (embeddings, norms[-1], *heads)
    accounted_for = set(skeleton.keys_under(f"{skeleton.blocks_name}."))
    accounted_for |= {key for name in ends for key in skeleton.keys_under(f"{name}.")}
    for key, header in skeleton.source.headers.items():
        if key not in accounted_for and hidden_size in header.shape:
            raise NotRotatableError(f"{key} may read or write the residual stream too")
    return embeddings, norms[-1], heads


def _gain_offset(norm: nn.Module) -> float:
    weight = norm.get_parameter("weight")
    return round(float((norm(torch.ones(1, 1, len(weight))) - weight).mean()))


def _by_parameter(steps: Steps) -> dict[str, list[Step]]:
    grouped = defaultdict(list)
    for name, step in steps:
        grouped[name].append(step)
    return grouped


def _stand_ins_for_learned(steps: Steps) -> dict[str, Tensor]:
    """A matrix of its own for each head, as it will learn one. The stream's is one more that all layers share."""
    generator = torch.Generator().manual_seed(0)
    by_name = {step.name: step for _, step in steps if isinstance(step, Rotate) and step.name != STREAM}
    return {
        name: torch.linalg.qr(torch.randn(step.matrix_count, step.size, step.size, generator=generator)).Q
        for name, step in by_name.items()
    }


def _keeps_logits(probe: ProbeModel, steps: Steps) -> bool:
    learned = _stand_ins_for_learned(steps)
    expected = probe.run()
    grouped = _by_parameter(steps)
    originals = {name: probe.model.get_parameter(name).clone() for name in grouped}
    for name, own_steps in grouped.items():
        (rotated,) = apply_steps_(originals[name][None].clone(), own_steps, originals.__getitem__, learned)
        probe.model.get_parameter(name).copy_(rotated)
    error = probe.run() - expected
    for name, original in originals.items():
        probe.model.get_parameter(name).copy_(original)
    return bool(error.norm() <= TOLERANCE * expected.norm())


def _checked_steps(skeleton: Skeleton, probe: ProbeModel, embeddings: str, norm: str, heads: list[str]) -> Steps:
    """By the probe's names."""
    hidden_size = skeleton.text_config.hidden_size
    calls: dict[int, BlockCall] = {}
    probe.run(calls.__setitem__)
    offset = _gain_offset(probe.model.get_submodule(norm))
    stream_steps: Steps = [(f"{embeddings}.weight", Rotate(COLUMNS, hidden_size))]
    stream_steps += _reading(norm, offset, [f"{head}.0" for head in heads], hidden_size)
    value_steps: Steps = []
    for index, call in calls.items():
        on_stream, on_values = _block_steps(probe.model, skeleton.prefix(index), call)
        stream_steps += on_stream
        value_steps += on_values
    for steps in (stream_steps + value_steps, stream_steps):  # a gate on attention's output rules R2 out
        if _keeps_logits(probe, steps):
            return steps
    raise NotRotatableError("that would change its logits, as under a LayerNorm or a norm on a layer's output")


def _for_all_blocks(skeleton: Skeleton, probe: ProbeModel, probe_steps: Steps) -> Steps:
    """By the model's own names."""
    real_steps = _by_parameter([(probe.real_name(name), step) for name, step in probe_steps])
    steps = [(name, step) for name in real_steps if not skeleton.is_in_block(name) for step in real_steps[name]]
    for index, kind in enumerate(probe.kinds):
        own, probed = skeleton.prefix(index), skeleton.prefix(kind)
        for name in names_under(probed, real_steps):
            for step in real_steps[probed + name]:
                if isinstance(step, AbsorbGain):
                    step = step._replace(norm_weight=own + step.norm_weight.removeprefix(probed))
                elif isinstance(step, Rotate) and step.name != STREAM:
                    step = step._replace(name=own + step.name.removeprefix(probed))
                steps.append((own + name, step))
    return steps


def _by_key(skeleton: Skeleton, steps: Steps) -> Rotation:
    def key_of(parameter: str) -> str:
        if parameter in skeleton.transposed or parameter not in skeleton.keys:
            raise NotRotatableError(f"the checkpoint holds {parameter} in another form")
        return skeleton.keys[parameter]

    keyed: Steps = []
    for name, step in steps:
        if isinstance(step, AbsorbGain):
            step = step._replace(norm_weight=key_of(step.norm_weight))
        keyed.append((key_of(name), step))
    return dict(_by_parameter(keyed))


def find_rotation(skeleton: Skeleton) -> Rotation:
    """The head must be untied. Reads no weights. Raises NotRotatableError."""
    if not skeleton.is_decoder:
        raise NotRotatableError("it is no decoder")
    if shared := next(iter(skeleton.tied), None):
        raise NotRotatableError(f"{shared} is shared with another layer")
    ends = _ends_of_stream(skeleton)
    try:
        with probing():
            probe = ProbeModel(skeleton, blocks_per_kind=2)  # which shows if one takes the values of another
            probe_steps = _checked_steps(skeleton, probe, *ends)
    except ProbeError as error:
        raise NotRotatableError(str(error)) from error
    return _by_key(skeleton, _for_all_blocks(skeleton, probe, probe_steps))

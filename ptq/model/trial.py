"""Run the model's code on a probe, so that what would go wrong with its real weights shows in the plan."""

from collections import Counter
from dataclasses import replace
from typing import NamedTuple

from torch import nn

from ptq.model.hooks import on_inputs
from ptq.model.linears import expert_owners, is_plain_linear, names_under
from ptq.model.probe_model import LowRankLinear, ProbeError, ProbeModel, probing
from ptq.model.skeleton import Skeleton
from ptq.model.stream_check import streaming_obstacle
from ptq.util.devices import CPU

OWN_CODE = "they compute more than a matrix product"
WEIGHT_IS_READ = "the model uses their weights outside them"
NEVER_CALLED = "text never reaches them"


class Trial(NamedTuple):
    kept: dict[str, str]  # the Linears that cannot be replaced, and why
    streaming_obstacle: str | None = None
    notes: tuple[str, ...] = ()


def _irreplaceable(skeleton: Skeleton, probe: ProbeModel) -> dict[str, str]:
    layers = {name: module for name, module in probe.model.named_modules() if isinstance(module, LowRankLinear)}
    calls: Counter[str] = Counter()
    with on_inputs(probe.model, layers, lambda name, _: calls.update([name])):
        probe.run()
    experts = expert_owners(skeleton)  # which a few tokens do not all reach
    reasons = {name: NEVER_CALLED for name in layers if name not in calls and name not in experts}
    reasons |= {name: WEIGHT_IS_READ for name, layer in layers.items() if layer.weight_was_read}
    return {
        skeleton.prefix(index) + name: reasons[skeleton.prefix(kind) + name]
        for index, kind in enumerate(probe.kinds)
        for name in names_under(skeleton.prefix(kind), reasons)
    }


def try_model(skeleton: Skeleton) -> Trial:
    modules = skeleton.blocks.named_modules(prefix=skeleton.blocks_name)
    kept = {name: OWN_CODE for name, module in modules if isinstance(module, nn.Linear) and not is_plain_linear(module)}
    try:
        with probing():
            probe = ProbeModel(skeleton)
            obstacle = streaming_obstacle(replace(skeleton, model=probe.model), probe.blocks[0], CPU)
            return Trial(kept | _irreplaceable(skeleton, probe), obstacle)
    except ProbeError as error:
        return Trial(kept, notes=(f"The model was not tried ahead, since {error}. Any fault will show as it runs.",))

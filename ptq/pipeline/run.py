"""A run's phases: choose bit widths, quantize, tune, export."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from torch import Tensor

from ptq.export.shards import SolvedModel
from ptq.model.activation_store import ActivationStore
from ptq.model.loader import load_outside_blocks
from ptq.model.stream_check import check_streamable
from ptq.pipeline.loop import quantize_layers
from ptq.pipeline.mixed_precision import choose_bit_widths
from ptq.pipeline.rotation import with_learned_rotation
from ptq.pipeline.tuning import tune
from ptq.pipeline.work import Work, read_findings
from ptq.planning.plan import Plan
from ptq.recipe import sources_of
from ptq.util.distributed import get_world_size
from ptq.util.errors import PtqError
from ptq.util.progress import note
from ptq.util.text import counted
from ptq.util.torch_settings import float32_matmul_precision


def _check_enough_text(plan: Plan, sequences: Sequence[Tensor]) -> None:
    fewest = get_world_size()
    if plan.method.tune:
        fewest = max(fewest, 2)  # one is held out
    if len(sequences) < fewest:
        raise PtqError(f"This run needs at least {fewest} sequences, and has {len(sequences)}. Raise --samples.")


def solved_model(plan: Plan, folder: Path) -> SolvedModel:
    quantized = read_findings(folder, plan.skeleton).errors
    schemes = {name: plan.layers.schemes[name] for name in quantized}
    return SolvedModel(folder, plan.skeleton, schemes, has_kv_scales=bool(plan.recipe.kv_cache))


def run_plan(plan: Plan, drawn: Sequence[Tensor], work: Work) -> Plan:
    """Returns the plan as it was carried out: with any bit widths that a target chose, and tuning's note."""
    sequences = drawn[: plan.text.samples]  # the rest are for tuning
    if sequences:
        _check_enough_text(plan, sequences)
        tokens = counted(sum(map(len, sequences)), "token")
        sources = " and ".join(sources_of(plan.recipe))
        note(f"Calibrating on {tokens} in {counted(len(sequences), 'sequence')} from {sources}.")
    with work.spill_folder() as spill_folder, float32_matmul_precision("tf32"):
        store = ActivationStore(*plan.memory.store_capacity(plan.device), spill_folder)
        plan = with_learned_rotation(plan, store, work)
        work = Work(work.folder, plan.skeleton, plan.device)  # it copies tensors from the source as it now is
        load_outside_blocks(plan.skeleton, plan.device)
        if sequences or plan.recipe.validate:
            check_streamable(plan.skeleton, plan.device)
        if plan.recipe.has_target:
            plan = replace(plan, layers=choose_bit_widths(plan, sequences, store))
        if not work.is_tuned():
            quantize_layers(plan, sequences, store, work)
        if work.folder:
            solved = solved_model(plan, work.folder)
            if plan.method.tune:
                outcome = tune(solved, drawn, plan.text, store, plan.device)
                note(outcome)
                plan = replace(plan, notes=(*plan.notes, outcome))
            plan.exporter.export(solved)
    plan.skeleton.model.to("meta")  # leaves validation the memory
    return plan

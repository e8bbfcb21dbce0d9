"""--target-kl: predict the size from the sensitivities, solve, validate, and correct the prediction if it missed.

Each try is validated on held-out text of its own, which played no part in choosing its size.
"""

import tempfile
from bisect import bisect_left
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from ptq.commands.fitting import ANY_SIZE
from ptq.commands.run import DiscardedError, Request, Result, Run, finished_variant
from ptq.kernels.compiler import cache_folder
from ptq.pipeline.loop import measure_ahead
from ptq.pipeline.mixed_precision import Choices
from ptq.pipeline.sequences import plan_sequences
from ptq.pipeline.work import Work
from ptq.planning.plan import Plan
from ptq.planning.sizes import Target
from ptq.recipe import Recipe, with_goal_met_by
from ptq.report.record import read_record
from ptq.util.devices import memory_cap
from ptq.util.messages import PtqError, note
from ptq.util.numbers import format_size

TRIES = 3
AIM = 0.92  # of the limit, as other text gives another KL
LAST_AIM = 0.75  # where no try has passed, and only one is left
CLOSE_ENOUGH = 1.03  # of the size that would just pass
SIZE_STEPS = 1024

Try = dict[str, Any]  # its target's `bytes`, and its `kl`


@dataclass(frozen=True)
class Frontier:
    """The KL that the sensitivities predict for each size."""

    choices: Choices
    fixed_bytes: int
    smallest: int
    largest: int

    def kl_at(self, size: int) -> float:
        return max(self.choices.expected_kl(size - self.fixed_bytes), 1e-30)

    def size_for(self, kl: float, tries: list[Try]) -> int:
        """The prediction is scaled to agree with the last try."""
        correction = tries[-1]["kl"] / self.kl_at(tries[-1]["bytes"]) if tries else 1.0
        sizes = [self.smallest + (self.largest - self.smallest) * step // SIZE_STEPS for step in range(SIZE_STEPS + 1)]
        index = bisect_left(sizes, True, key=lambda size: correction * self.kl_at(size) <= kl)
        return sizes[min(index, SIZE_STEPS)]


def next_size(frontier: Frontier, limit: float, tries: list[Try]) -> int | None:
    """None once no further try would pay."""
    passing = min((each["bytes"] for each in tries if each["kl"] <= limit), default=None)
    if len(tries) >= TRIES or (passing and passing <= CLOSE_ENOUGH * frontier.size_for(limit, tries)):
        return None
    is_last_chance = len(tries) == TRIES - 1 and not passing
    size = frontier.size_for(limit * (LAST_AIM if is_last_chance else AIM), tries)
    failing = max((each["bytes"] for each in tries if each["kl"] > limit), default=0)
    if passing and not failing < size < passing:
        size = (max(failing, frontier.smallest) + passing) // 2
    return size if size > failing and (not passing or CLOSE_ENOUGH * size < passing) else None


def _rank(each: Try, limit: float) -> tuple[bool, float]:
    """The best is the smallest that passes, or else the closest."""
    return (False, each["bytes"]) if each["kl"] <= limit else (True, each["kl"])


def _plan(request: Request, recipe: Recipe, size: int) -> Plan:
    plan = request.plan(with_goal_met_by(recipe, size))
    return replace(plan, text=replace(plan.text, held_out_parts=TRIES))


def _measure(plan: Plan) -> Frontier:
    target = Target(plan.recipe, plan.exporter, plan.layers)
    plan.skeleton.source.fetch()
    cache_folder().mkdir(parents=True, exist_ok=True)
    limit = memory_cap(plan.device, plan.memory.tensor_limit(plan.device))
    with limit, tempfile.TemporaryDirectory(dir=cache_folder()) as scratch:
        sequences = plan_sequences(plan, keep_in=None)
        if scarce := [name for name, windows in sequences.validation.items() if len(windows) < TRIES]:
            raise PtqError(f"{scarce[0]} is too small to validate each try of --target-kl on new text. Add more.")
        choices = measure_ahead(plan, sequences.calibration, Work(Path(scratch), plan.skeleton, plan.device))
    return Frontier(choices, target.fixed_size(), *target.size_range())


def _review(tries: list[Try], size: int, limit: float, result: Result) -> Result:
    tries.append({"bytes": size, "kl": result["validation"]["kl"]})
    note(f"At {format_size(result['bytes'])} the KL is {tries[-1]['kl']:.4f}.")
    if min(tries, key=partial(_rank, limit=limit)) is not tries[-1]:
        raise DiscardedError
    return result | {"tries": list(tries)}


def reach_kl(request: Request, recipe: Recipe) -> Result:
    """The folder always holds the best try so far, and a repeated command goes on from it."""
    limit = recipe.target_kl or 0.0
    plan = _plan(request, recipe, ANY_SIZE)
    folder = request.folder(plan)
    best: Result = {}
    if finished_variant(plan, folder) and "tries" in (recorded := read_record(folder)["result"]):
        best = {"output": str(folder), "passages": []} | recorded
    largest = Run(plan, folder, request.overwrite, may_add=bool(best))
    if request.dry_run:
        plan_notes = ["The size is not known yet. This plan is of the largest that it may choose, and of one try."]
        return largest.describe() | {"notes": largest.expected["notes"] + plan_notes}

    frontier = _measure(plan)
    tries: list[Try] = list(best.get("tries", []))
    while size := next_size(frontier, limit, tries):
        note(f"\nTry {len(tries) + 1} of at most {TRIES}: {format_size(size)}")
        run = Run(_plan(request, recipe, size), folder, request.overwrite, may_add=bool(best))
        with suppress(DiscardedError):
            best = run.carry_out(partial(_review, tries, size, limit), held_out_part=len(tries))
    return best | {"tries": tries}

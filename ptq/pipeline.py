"""The one loop: load a block, solve it, write it, move on."""

import shutil
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor

from ptq import ranks, resume
from ptq.block.head import solve_head
from ptq.block.solve import Solved, solve_block
from ptq.calibrate.file import check_calibration
from ptq.calibrate.rows import gather_rows
from ptq.errors import PtqError
from ptq.evaluate.perplexity import validate
from ptq.evaluate.record import write_record
from ptq.evaluate.summary import Findings, findings_path, summarize
from ptq.model.files import write_json, writing_behind
from ptq.model.loader import clone, load_outside, read_ahead
from ptq.model.output import check_output, working_in
from ptq.model.placement import capped, float32_products, without_cudnn_attention
from ptq.model.store import Store
from ptq.model.stream import Stream, batched
from ptq.model.structure import Surveyor
from ptq.model.writer import block_tensors, finish, outside_tensors, shard_paths
from ptq.plan import Plan, make_plan
from ptq.planning.budget import OVERHEAD
from ptq.planning.forecast import activation_room, expected_seconds, forecast
from ptq.planning.layers import config_targets
from ptq.progress import note, progress, speaks
from ptq.recipe import Recipe, expand_bits
from ptq.tuning import TUNED, tune
from ptq.widths import with_widths

WRITERS = 8


def _quantize_blocks(plan: Plan, rows: Sequence[Tensor], store: Store, work: Path | None) -> Stream | None:
    """Every rank runs this on its share of the rows. The one that has the `work` folder writes."""
    skeleton, device, depth = plan.skeleton, plan.device, len(plan.skeleton.blocks)
    done = ranks.gather(work and resume.finished_blocks(work, plan), device)[0]
    batches = batched(rows[ranks.my_share(len(rows))], plan.budget.batch_tokens)
    remembers = store.room["device"] >= 2.5 * plan.budget.activations / ranks.count()
    stream = Stream(skeleton, batches, device, store, remembers)  # through the model as quantized so far
    original_stream = Stream(skeleton, batches if plan.method.track else [], device, store, remembers)
    surveyor = Surveyor(skeleton, device, with_folds=bool(plan.method.scaling))
    blocks = read_ahead(skeleton, device) if done < depth or plan.head else ()
    on_card = device != torch.device("cpu")  # which leaves the host's cores and memory free for writing
    with writing_behind(WRITERS if on_card else 1) as write:
        for index, block in enumerate(progress(blocks, "Quantizing", depth)):
            structure, goes_on = surveyor.next_block(block, plan.layers_of(index)), index + 1 < depth
            original, solved = clone(block) if plan.method.track else block, None
            if index < done:
                shard = ranks.gather(work and load_file(shard_paths(work, skeleton)[index]), device)[0]
                resume.restore(plan, index, block, shard)
            else:
                tracked = (original, original_stream) if plan.method.track else None
                solved = solve_block(plan, index, block, structure, stream if rows else None, tracked)
                del tracked
            if goes_on:
                original_stream.advance(original)
            del original
            if solved and work:
                write_json(findings_path(work, index), asdict(Findings.of(skeleton.prefix(index), solved)))
                write(
                    shard_paths(work, skeleton)[index],
                    block_tensors(skeleton, index, block, solved.layers, solved.changed, solved.cache_scales),
                )
                if index == done and on_card and not plan.head:
                    write(shard_paths(work, skeleton)[-1], outside_tensors(skeleton, {}))
            if goes_on or plan.head:
                stream.advance(block)
            block.to("meta")  # frees it before the next is loaded
    return stream if rows else None


def _finish(plan: Plan, stream: Stream | None, work: Path | None) -> None:
    skeleton, depth = plan.skeleton, len(plan.skeleton.blocks)
    solved = solve_head(plan, plan.head, stream) if plan.head else Solved()
    if work:
        write_json(findings_path(work, depth), asdict(Findings.of("", solved)))
        quantized = Findings.read(work, depth).errors
        targets = config_targets(skeleton, {name: plan.schemes[name] for name in quantized})
        finish(skeleton, work, solved.layers, targets, quantized, bool(plan.recipe.kv_cache))


@contextmanager
def _store(plan: Plan, work: Path | None) -> Iterator[Store]:
    for leftover in work.glob(".spill-*") if work else ():
        shutil.rmtree(leftover)
    with tempfile.TemporaryDirectory(prefix=".spill-", dir=work) as folder:
        yield Store(*activation_room(plan), Path(folder))


def _run(plan: Plan, drawn: Sequence[Tensor], work: Path | None) -> Plan:
    """Returns the plan with any widths that a target has chosen."""
    rows = drawn[: plan.samples]  # the rest are for tuning
    if 0 < len(rows) < (fewest := max(ranks.count(), 2 * bool(plan.method.tune))):
        raise PtqError(f"This run needs at least {fewest} rows of text, and has {len(rows)}. Raise --samples.")
    if rows:
        note(f"Calibrating on {sum(map(len, rows)):,} tokens in {len(rows)} rows from {plan.recipe.dataset}.")
    with _store(plan, work) as store, float32_products("tf32"):
        load_outside(plan.skeleton, plan.device)
        plan = with_widths(plan, rows, store) if plan.recipe.has_target else plan
        if not ranks.gather(work and (work / TUNED).exists(), plan.device)[0]:
            _finish(plan, _quantize_blocks(plan, rows, store, work), work)
        if work and plan.method.tune:
            plan = tune(plan, work, drawn, store)
    plan.skeleton.model.to("meta")  # leaves validation the memory
    return plan


def default_output(plan: Plan) -> Path:
    name, element, inputs = (
        Path(plan.skeleton.source.name).resolve().name,
        plan.scheme.weights.element,
        plan.scheme.activations,
    )
    if plan.recipe.has_target:
        return Path(f"{name}-mixed")
    if not element.name.startswith("int"):
        return Path(f"{name}-{element.name.upper()}")
    return Path(f"{name}-W{element.bits}A{8 if inputs else 16}")


@torch.no_grad()
@without_cudnn_attention()
def quantize(
    model: str | Path,
    output: str | Path | None = None,
    recipe: Recipe | None = None,
    *,
    dry_run: bool = False,
    overwrite: bool = False,
    trust_remote_code: bool = False,
    **settings: Any,
) -> dict[str, Any]:
    """Quantize a checkpoint into a folder, or go on with an unfinished run there. `settings` override the recipe.

    Returns what `ptq quantize --json` prints. If the KL exceeds `max_kl`, `passed` is false there.
    Of several ranks, all but the first return only `output`, and may do so before it is whole.
    """
    started = time.monotonic()
    plan = make_plan(model, replace(recipe or Recipe(), **expand_bits(settings)), trust_remote_code)
    skeleton, recipe, expected = plan.skeleton, plan.recipe, forecast(plan)
    folder = Path(output).expanduser() if output else default_output(plan)
    if speaks():
        check_output(folder, skeleton.source.folder, overwrite, expected["disk_bytes"])
    if dry_run:
        return {"output": str(folder), **expected, "seconds": round(expected_seconds(plan, expected["bytes"]))}
    note(f"Quantizing {len(plan.shapes)} layers to {expected['scheme']}, by {plan.method}.")
    for message in (f"Working on {plan.device} in {expected['dtype']}.", *expected["notes"]):
        note(message)
    skeleton.source.fetch()
    if recipe.calibration and plan.calibration:
        check_calibration(recipe.calibration, plan.calibration, skeleton)
    room = plan.budget.limit and plan.budget.limit - OVERHEAD[plan.device.type]
    gather = partial(gather_rows, skeleton, recipe, plan.rows_drawn, plan.seq_len, plan.device, trust_remote_code, room)
    with ExitStack() as stack:
        stack.enter_context(capped(plan.device, room))
        with ranks.joined(plan.device):
            if ranks.mine():
                _run(plan, gather()[0], None)
                return {"output": str(folder)}
            work = stack.enter_context(working_in(folder))
            rows, held_out = resume.begin(work, plan, overwrite, gather)
            plan = _run(plan, rows, work)
        validation = validate(plan, work, held_out) if held_out else None
        findings = Findings.read(work, len(skeleton.blocks))
        result = summarize(plan, work, findings, sum(map(len, rows[: plan.samples])), validation, expected)
        write_record(work, plan, result, findings.errors, resume.tokens_digest(rows))
    return {"output": str(folder), **result, "seconds": round(time.monotonic() - started, 1)}

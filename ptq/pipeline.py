"""The one loop: load a block, solve it, write it, move on."""

import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ptq import ranks
from ptq.calibrate.rows import gather_rows
from ptq.errors import PtqError
from ptq.evaluate.perplexity import open_pair, score
from ptq.evaluate.summary import Findings, summarize
from ptq.formats.compressed import write_config
from ptq.model.loader import clone, load_outside, read_ahead
from ptq.model.output import check_output, working_in
from ptq.model.placement import dtype_name, float32_products, tokens_per_batch
from ptq.model.stream import Stream, batched
from ptq.model.structure import Surveyor
from ptq.model.writer import block_tensors, finish, ignore_list, shard_paths, writing_behind
from ptq.plan import Plan, make_plan
from ptq.progress import note, progress
from ptq.recipe import Recipe, expand_bits
from ptq.solve import solve_block


def _quantize_blocks(plan: Plan, rows: Sequence[Tensor], folder: Path | None) -> Findings:
    """Every rank runs this on its share of the rows. The one that has the `folder` writes."""
    skeleton, device, findings = plan.skeleton, plan.device, Findings()
    load_outside(skeleton, device)
    batches = batched(rows[ranks.my_share(len(rows))], tokens_per_batch(device))
    stream = Stream(skeleton, batches, device) if batches else None  # through the model as quantized so far
    original_stream = Stream(skeleton, batches, device) if plan.method.track else None
    surveyor = Surveyor(skeleton, device, with_folds=bool(plan.method.scaling))
    with writing_behind() as write, float32_products("tf32"):
        for index, block in enumerate(progress(read_ahead(skeleton, device), "Quantizing", len(skeleton.blocks))):
            layers = plan.layers_of(index)
            structure = surveyor.next_block(block, layers)
            original = (clone(block), original_stream) if original_stream else None
            solved = solve_block(plan, index, block, structure, stream, original)
            if folder:
                tensors = block_tensors(skeleton, index, block, solved.layers, solved.changed, solved.cache_scales)
                write(shard_paths(folder, skeleton)[index], tensors)
            findings.add(skeleton.prefix(index), layers, solved.errors, solved.fallbacks, solved.expert_tokens)
            if stream and index + 1 < len(skeleton.blocks):
                stream.advance(block)
                if original:
                    original[1].advance(original[0])
    return findings


def _rows(plan: Plan) -> tuple[list[Tensor], list[Tensor]]:
    recipe = plan.recipe
    rows, held_out = gather_rows(plan.skeleton, recipe, plan.samples, plan.seq_len, plan.device, plan.trust_remote_code)
    if 0 < len(rows) < ranks.count():
        raise PtqError(f"{ranks.count()} ranks cannot share {len(rows)} rows. Raise --samples, or start fewer ranks.")
    if rows:
        note(f"Calibrating on {sum(map(len, rows)):,} tokens in {len(rows)} rows from {recipe.dataset}.")
    return rows, held_out


def default_output(plan: Plan) -> Path:
    source, scheme = plan.skeleton.source, plan.scheme
    name = Path(source.name).resolve().name
    if scheme.weights.element.is_float:
        return Path(f"{name}-FP8")
    return Path(f"{name}-W{scheme.weights.element.bits}A{8 if scheme.activations else 16}")


@torch.no_grad()
def quantize(
    model: str | Path,
    output: str | Path | None = None,
    recipe: Recipe | None = None,
    *,
    overwrite: bool = False,
    trust_remote_code: bool = False,
    **settings: Any,
) -> dict[str, Any]:
    """Quantize a checkpoint into a folder. `settings` override the recipe's fields.

    Returns what `ptq quantize --json` prints. If the KL exceeds `max_kl`, `passed` is false there.
    Of several ranks, all but the first return only `output`, and may do so before it is whole.
    """
    started = time.monotonic()
    plan = make_plan(model, replace(recipe or Recipe(), **expand_bits(settings)), trust_remote_code)
    skeleton, recipe = plan.skeleton, plan.recipe
    folder = Path(output).expanduser() if output else default_output(plan)
    with ranks.joined(plan.device):
        if ranks.mine():
            _quantize_blocks(plan, _rows(plan)[0], None)
            return {"output": str(folder)}
        check_output(folder, skeleton.source.folder, overwrite)
        note(f"Quantizing {len(plan.shapes)} layers to {plan.scheme}, by {plan.method}.")
        note(f"Working on {plan.device} in {dtype_name(skeleton.model.config.dtype)}.")
        for message in plan.notes:
            note(message)
        with working_in(folder) as work:
            rows, held_out = _rows(plan)
            findings = _quantize_blocks(plan, rows, work)
            config = write_config(plan.scheme, ignore_list(skeleton, findings.errors), bool(recipe.kv_cache))
            finish(skeleton, work, config)
    validation = None
    if held_out:
        pair = open_pair(folder, model, plan.device, recipe.dtype, "auto", trust_remote_code)
        validation = score(*pair, held_out) | {"dataset": recipe.eval_dataset or recipe.dataset}
    return summarize(plan, folder, findings, sum(map(len, rows)), validation, time.monotonic() - started)

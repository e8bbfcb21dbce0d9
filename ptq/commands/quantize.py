"""`ptq quantize`"""

import os
import time
from pathlib import Path
from typing import Any

import torch

from ptq.commands.fitting import with_fitting_size
from ptq.commands.kl_target import reach_kl
from ptq.commands.ladder import make_ladder
from ptq.commands.run import Request, Result, Run
from ptq.data.dataset import take_records
from ptq.recipe import Recipe, with_overrides
from ptq.sources.model_ref import ModelRef
from ptq.util.host import brief_garbage_collections
from ptq.util.messages import PtqError, is_main_process
from ptq.util.torch_modes import quick_backends


@torch.no_grad()
@quick_backends()
@brief_garbage_collections()
def quantize(
    model: Any,
    output: str | Path | None = None,
    recipe: Recipe | str | Path | None = None,
    *,
    dry_run: bool = False,
    overwrite: bool = False,
    trust_remote_code: bool = False,
    revision: str | None = None,
    tokenizer: Any = None,
    **settings: Any,
) -> dict[str, Any]:
    """Quantize a checkpoint into a folder, or go on with an unfinished run there. `settings` override the recipe.

    The model may also be a LoRA adapter, or a transformers model with its `tokenizer`. A dataset may also be the
    records themselves. The recipe may be a file or a bundled recipe's name.
    Returns what `ptq quantize --json` prints.
    If the KL exceeds `max_kl`, `passed` is false there.
    Of several ranks, all but the first return only `output`, and may do so before it is complete.
    """
    started = time.monotonic()
    given = take_records(settings)
    recipe = with_overrides(_as_recipe(recipe), settings)
    ref = ModelRef(model, revision, trust_remote_code, tokenizer, recipe.base)
    request = Request(ref, given, Path(output).expanduser() if output else None, dry_run, overwrite)
    result = _quantize(request, recipe)
    if dry_run or not is_main_process():
        return result
    return result | {"seconds": round(time.monotonic() - started, 1)}


def _quantize(request: Request, recipe: Recipe) -> Result:
    is_ladder = len(recipe.rungs) > 1
    if (is_ladder or recipe.target_kl) and int(os.environ.get("WORLD_SIZE", "1")) > 1:
        raise PtqError("A ladder and --target-kl run on one rank. Start them without torchrun or accelerate.")
    if is_ladder:
        return make_ladder(request, recipe)
    if recipe.target_kl:
        return reach_kl(request, recipe)
    plan = request.plan(with_fitting_size(request, recipe) if recipe.fit else recipe)
    run = Run(plan, request.folder(plan), request.overwrite)
    return run.describe() if request.dry_run else run.carry_out()


def _as_recipe(recipe: Recipe | str | Path | None) -> Recipe:
    if isinstance(recipe, str | Path):
        return Recipe.from_yaml(recipe)
    if not isinstance(recipe, Recipe | None):
        raise PtqError(f"The recipe must be a ptq.Recipe, a file or a name, not a {type(recipe).__name__}.")
    return recipe or Recipe()

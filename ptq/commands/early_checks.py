"""Mistakes that show without torch, whose import takes seconds. The commands make these checks again."""

from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from ptq.data.dataset import open_dataset
from ptq.export.output_folder import check_output_folder
from ptq.formats.registry import FORMATS
from ptq.layers.scheme_choice import choose_scheme
from ptq.recipe import Recipe, format_of, sources_of
from ptq.util.messages import Notes, PtqError


def check_models(models: Iterable[str | None]) -> None:
    for model in filter(None, models):
        is_no_hub_id = model.startswith((".", "/", "~")) or model.count("/") > 1 or model.lower().endswith(".gguf")
        if is_no_hub_id and not Path(model).expanduser().exists():
            raise PtqError(f"There is no file or folder {model}. Check the spelling.")


def check_datasets(datasets: Iterable[str | None]) -> None:
    for dataset in filter(None, datasets):
        if dataset != "self":
            open_dataset(dataset)


def check_run(recipe: Recipe, output: str | None, overwrite: bool) -> None:
    check_datasets([*sources_of(recipe), recipe.eval_dataset])
    for file in filter(None, (recipe.calibration, recipe.gguf_template)):
        if not Path(file).expanduser().is_file():
            raise PtqError(f"There is no file {file}.")
    has_own_weights = FORMATS[format_of(recipe)].weights
    if not has_own_weights and not recipe.layers:
        for rung in [replace(recipe, weights=weights) for weights in recipe.rungs] or [recipe]:
            choose_scheme(rung, {}, Notes())
    if output:
        may_go_on = len(recipe.rungs) > 1 or bool(recipe.target_kl)
        check_output_folder(Path(output).expanduser(), overwrite or may_go_on)

"""Export a small stand-in first, so that what another program would fail on shows before hours of solving."""

import tempfile
from pathlib import Path

from ptq.export.output_folder import SHARD_PATTERN
from ptq.export.shards import Schemes
from ptq.model.skeleton import Skeleton
from ptq.model.stand_in import make_stand_in
from ptq.pipeline.run import run_plan, solved_model
from ptq.pipeline.work import Work
from ptq.planning.plan import make_plan
from ptq.recipe import Recipe
from ptq.sources.source import ModelRef
from ptq.util.errors import PtqError, first_line
from ptq.util.progress import note, without_notes


def _quick_recipe(skeleton: Skeleton, format: str, schemes: Schemes) -> Recipe:
    """The same tensors are quantized, to the same bit widths."""
    grid = next(iter(schemes.values())).weights
    embeddings = schemes.get(str(skeleton.embedding_matrix))
    head = schemes.get(str(skeleton.head_name))
    return Recipe(
        method="rtn",
        calibrator="minmax",
        format=format,
        weights=grid.element.name,
        symmetric=grid.symmetric,
        embeddings=embeddings.weights.element.name if embeddings else None,
        layers={str(skeleton.head_name): {"weights": head.weights.element.name}} if head else {},
        validate=False,
        device="cpu",
    )


def rehearse(skeleton: Skeleton, format: str, schemes: Schemes) -> None:
    note(f"Trying --format {format} on a small stand-in.")
    source = skeleton.source
    has_tokenizer = any(name.startswith("tokenizer") for name in source.assets().copied)
    try:
        with tempfile.TemporaryDirectory(prefix="ptq-") as folder, without_notes():
            tokenizer = source.load_tokenizer() if has_tokenizer else None
            ref = ModelRef(make_stand_in(skeleton), trust_remote_code=source.trust_remote_code, tokenizer=tokenizer)
            plan = make_plan(ref, _quick_recipe(skeleton, format, schemes))
            plan = run_plan(plan, [], Work(Path(folder), plan.skeleton, plan.device))
            solved = solved_model(plan, Path(folder))
            for shard in solved.folder.glob(SHARD_PATTERN):  # a runtime would take these too
                shard.unlink()
            plan.exporter.check_rehearsal(solved)
    except (PtqError, ValueError) as error:  # the second, of a config that cannot be shrunk
        raise PtqError(
            f"--format {format} fails on a small stand-in for this model. {first_line(error, 400)}."
        ) from error

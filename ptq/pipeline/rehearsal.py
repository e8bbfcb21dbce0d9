"""Export a small stand-in first, so that what another program would fail on shows before hours of solving."""

import tempfile
from pathlib import Path
from typing import Any

import torch

from ptq.export.output_folder import SHARD_PATTERN
from ptq.formats.scheme import Schemes
from ptq.model.architecture import head_size
from ptq.model.model_class import language_model_class
from ptq.model.skeleton import Skeleton
from ptq.pipeline.loop import run_plan, solved_model
from ptq.pipeline.work import Work
from ptq.planning.plan import make_plan
from ptq.recipe import Recipe
from ptq.sources.model_ref import ModelRef
from ptq.tasks.task import Samples
from ptq.util.messages import PtqError, first_line, note, without_notes

DEPTH = 6  # enough for each kind of block that takes turns with others
WIDTH = 256  # which every group size divides
EXPERTS = 16
WINDOW = 16
WEIGHT_SIZE = 0.05  # large enough for attention, and so for positions, to matter


def _shrunk(config: Any) -> dict[str, Any]:
    depth = config.num_hidden_layers
    heads = max(2, WIDTH // head_size(config))
    small = {"num_hidden_layers": min(depth, DEPTH), "hidden_size": heads * head_size(config)}
    if small["hidden_size"] % 32:
        heads = config.num_attention_heads
        small["hidden_size"] = config.hidden_size
    is_grouped = getattr(config, "num_key_value_heads", None) not in (None, config.num_attention_heads)
    small |= {"num_attention_heads": heads, "num_key_value_heads": 1 if is_grouped else heads}
    settings = config.to_dict()
    for name, value in settings.items():
        if isinstance(value, list) and len(value) == depth and ("layer" in name or "block" in name):
            small[name] = value[:DEPTH]
        elif type(value) is int and name.endswith("intermediate_size"):
            small[name] = min(value, WIDTH)
        elif type(value) is int and name in ("num_experts", "num_local_experts", "n_routed_experts"):
            small[name] = min(value, EXPERTS)
        elif type(value) is int and name == "sliding_window" and value < config.max_position_embeddings:
            small[name] = min(value, WINDOW)
    return settings | {name: value for name, value in small.items() if name in settings}


def make_stand_in(skeleton: Skeleton) -> Any:
    """It keeps the vocabulary, and the size of a head."""
    config = skeleton.source.load_config()
    vars(config).pop("quantization_config", None)
    settings = _shrunk(config.get_text_config())
    if skeleton.is_multimodal:
        settings = config.to_dict() | {"text_config": settings}
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        model = language_model_class(config).from_config(
            type(config).from_dict(settings), dtype=torch.float32, trust_remote_code=skeleton.source.trust_remote_code
        )
        for parameter in model.parameters():
            parameter.data += WEIGHT_SIZE * torch.randn_like(parameter)
    return model.eval()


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
            plan = make_plan(ref, _quick_recipe(skeleton, format, schemes), {})
            plan = run_plan(plan, Samples(), Work(Path(folder), plan.skeleton, plan.device))
            solved = solved_model(plan, Path(folder))
            for shard in solved.folder.glob(SHARD_PATTERN):  # a runtime would take these too
                shard.unlink()
            plan.exporter.check_rehearsal(solved)
    except (PtqError, ValueError) as error:  # the second, of a config that cannot be shrunk
        raise PtqError(
            f"--format {format} fails on a small stand-in for this model. {first_line(error, 400)}."
        ) from error

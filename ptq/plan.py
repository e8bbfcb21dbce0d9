"""What will happen to each layer, and every refusal that can be known before any weight is read."""

from dataclasses import dataclass
from pathlib import Path

import torch

from ptq.calibrate.file import Calibration, read_calibration
from ptq.calibrate.sources import locate
from ptq.errors import PtqError
from ptq.formats.scheme import Scheme
from ptq.kernels.layout import is_emulated
from ptq.model.attention import intercept_attention
from ptq.model.fp8_source import widened
from ptq.model.placement import choose_device, fastest_dtype, requested_dtype
from ptq.model.skeleton import Skeleton, build_skeleton, load_config, stored_dtype, window_length
from ptq.model.source import open_source
from ptq.planning.budget import Budget, choose_budget, rows_to_draw
from ptq.planning.layers import block_linears, choose_layers, choose_schemes, layers_under
from ptq.planning.presets import Method, Shapes, choose_method, widest_input
from ptq.recipe import Recipe
from ptq.words import examples

TOKENS_PER_COLUMN = 20
SEQ_LEN = 512


@dataclass(frozen=True)
class Plan:
    recipe: Recipe
    skeleton: Skeleton
    device: torch.device
    scheme: Scheme  # the recipe's own
    schemes: dict[str, Scheme]  # of each layer to quantize
    shapes: dict[str, tuple[int, int]]  # likewise, as (out, in)
    free: list[str]  # the layers whose width a target may choose
    method: Method
    samples: int  # 0 if no text is needed to quantize
    seq_len: int
    budget: Budget
    calibration: Calibration | None
    trust_remote_code: bool
    notes: tuple[str, ...]

    @property
    def head(self) -> str | None:
        """The head's name, if it is to be quantized."""
        return self.skeleton.head_name if self.skeleton.head_name in self.shapes else None

    @property
    def rows_drawn(self) -> int:
        """The solver's rows, and after them any that only tuning reads."""
        return rows_to_draw(self.samples, self.seq_len, self.method.tune)

    def layers_of(self, block: int) -> list[str]:
        return layers_under(self.skeleton.prefix(block), self.shapes)


def open_original(model: str | Path, recipe: Recipe, trust_remote_code: bool) -> tuple[Skeleton, torch.device]:
    """Of a model on the Hub, no weights are fetched yet."""
    device, source = choose_device(recipe.device), widened(open_source(model, fetch=False))
    config = load_config(source, trust_remote_code)
    if getattr(config, "quantization_config", None):
        raise PtqError(f"{source.name} is already quantized, and not to FP8. Start from the original model.")
    dtype = requested_dtype(recipe.dtype) or fastest_dtype(stored_dtype(source, config), device)
    skeleton = build_skeleton(source, dtype, trust_remote_code)
    _check_complete(skeleton)
    return skeleton, device


def _check_complete(skeleton: Skeleton) -> None:
    """A missing or misshapen tensor should not surface an hour into the run."""
    headers, tied = skeleton.source.headers, skeleton.tied
    supplied = {*tied, *tied.values(), *skeleton.converted.values()}
    for name, parameter in skeleton.model.named_parameters():
        header = headers.get(skeleton.stored.get(name, ""))
        if header is None and name not in supplied and not skeleton.converted:
            raise PtqError(f"{skeleton.source.name} has no tensor for {name}. The checkpoint is incomplete.")
        if header is not None and (header.T if name in skeleton.transposed else header).shape != parameter.shape:
            raise PtqError(
                f"{skeleton.stored[name]} is {list(header.shape)}, but the model's config asks for "
                f"{list(parameter.shape)}. The checkpoint does not match its config."
            )


def _warnings(skeleton: Skeleton, schemes: set[Scheme], shapes: Shapes) -> list[str]:
    notes, elements = [], {scheme.weights.element for scheme in schemes}
    if skeleton.source.widening:
        notes.append("The source's FP8 weights are widened first. Any activation or cache scales of it are dropped.")
    if any(map(is_emulated, schemes)):
        notes.append("ptq emulates these activations: it rounds them as a runtime would, then multiplies in floats.")
    if any(element.scale_type for element in elements) and skeleton.stored_dtype != torch.bfloat16:
        notes.append("Stock transformers runs FP4 only if it is loaded with dtype=torch.bfloat16.")
    if any(element.lowest == -1 for element in elements):
        notes.append(
            "Ternary and binary weights ruin a model that was not trained for them: "
            "SmolLM2-135M's perplexity goes from 16 to over 100 and over 1,000."
        )
    inside = dict(skeleton.blocks.named_parameters(prefix=skeleton.blocks_name))
    linears = block_linears(skeleton)
    large = max(rows * columns for name, (rows, columns) in shapes.items() if name in linears) / 2
    if left := [n for n, p in inside.items() if p.numel() >= large and n.removesuffix(".weight") not in linears]:
        share = sum(inside[name].numel() for name in left) / sum(p.numel() for p in inside.values())
        notes.append(
            f"{share:.0%} of the blocks' weights are not in plain Linears and stay as they are: {examples(left)}."
        )
    return notes


def default_samples(shapes: Shapes, seq_len: int) -> int:
    return -(-TOKENS_PER_COLUMN * widest_input(shapes) // seq_len)


def _unused_options(recipe: Recipe) -> list[str]:
    """For a run that quantizes without text."""
    notes = ["This run quantizes without text, so --samples has no effect."] if recipe.samples else []
    if recipe.dataset != "self":
        use = "only validates" if recipe.validate and not recipe.eval_dataset else "has no effect"
        notes.append(f"This run quantizes without text, so --dataset {use}.")
    others = {"--seq-len": recipe.seq_len, "--seed": recipe.seed, "--chat-option": recipe.chat_options}
    unused = [flag for flag, value in others.items() if value and not recipe.validate]
    return notes + [f"This run reads no text, so {flag} has no effect." for flag in unused]


def make_plan(model: str | Path, recipe: Recipe, trust_remote_code: bool) -> Plan:
    for source in (recipe.dataset, recipe.eval_dataset):
        if source and source != "self":
            locate(source)
    skeleton, device = open_original(model, recipe, trust_remote_code)
    shapes, notes = choose_layers(skeleton, recipe), list[str]()
    calibration = read_calibration(recipe.calibration) if recipe.calibration else None
    scheme, schemes, free = choose_schemes(skeleton, recipe, shapes, notes)
    method = choose_method(recipe, scheme, (calibration.method, calibration.percentile) if calibration else None, notes)
    used = set(schemes.values())
    notes += _warnings(skeleton, used, shapes)
    if recipe.kv_cache:
        intercept_attention(skeleton.model)
    seq_len, samples = window_length(skeleton, recipe.seq_len, SEQ_LEN), 0
    measures = method.scaling or method.gptq or method.tune or recipe.kv_cache or recipe.has_target
    if not calibration and (measures or any(each.static for each in used)):
        samples = recipe.samples or default_samples(shapes, seq_len)
    else:
        notes += _unused_options(recipe)
    group_size = min(each.weights.group_size or 128 for each in used)
    budget = choose_budget(skeleton, recipe, shapes, method, group_size, samples, seq_len, device, notes)
    return Plan(
        recipe, skeleton, device, scheme, schemes, shapes, free, method, samples, seq_len, budget, calibration,
        trust_remote_code, tuple(dict.fromkeys(notes)),
    )  # fmt: skip

"""What will happen to each layer, with every refusal that can be known before a weight is read."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

import torch
from torch import nn

from ptq.calibrate.calibration_file import Calibration, read_calibration
from ptq.data.dataset import Dataset
from ptq.export.exporter import Exporter, check_layers
from ptq.formats.registry import exporter_class
from ptq.formats.scheme import weight_count
from ptq.kernels.gpu import slow_gpu_notes
from ptq.kernels.support import is_emulated
from ptq.layers.layer_plan import LayerPlan, ignored_modules
from ptq.model.architecture import stored_dtype
from ptq.model.attention import intercept_attention
from ptq.model.converted_layers import with_layers_converted
from ptq.model.linears import block_linears, names_under, routers, tower_linears
from ptq.model.opening import check_base_is_used, open_unquantized
from ptq.model.skeleton import Skeleton, build_skeleton, check_complete, with_own_head, with_untied_head
from ptq.model.stacked_experts import stacked_experts, with_experts_split
from ptq.planning.memory import OVERHEAD, MemoryPlan, plan_memory
from ptq.planning.method import (
    Method,
    TextSize,
    calibration_samples,
    choose_method,
    open_datasets,
    plan_rotation,
)
from ptq.probing.trial import try_model
from ptq.recipe import Recipe, format_of, sources_of, with_overrides
from ptq.runtime.sampler_model import SamplerModel
from ptq.sources.model_ref import ModelRef
from ptq.sources.rotated import RotatedSource
from ptq.tasks.task import Task
from ptq.tasks.task_choice import choose_task
from ptq.util.devices import choose_device, fastest_dtype, requested_dtype
from ptq.util.memo import Memo
from ptq.util.messages import Notes, PtqError
from ptq.util.numbers import counted, examples, format_size
from ptq.util.privacy import WITHHELD


def scheme_notes(skeleton: Skeleton, layers: LayerPlan) -> list[str]:
    schemes = set(layers.schemes.values())
    elements = {scheme.weights.element for scheme in schemes}
    notes = []
    if any(map(is_emulated, schemes)):
        notes.append("ptq emulates these activations: it rounds them as a runtime would, then multiplies in floats.")
    if any(element.is_fp4 for element in elements) and skeleton.stored_dtype != torch.bfloat16:
        notes.append("Stock transformers runs FP4 only if it is loaded with dtype=torch.bfloat16.")
    if any(element.is_ternary_or_binary for element in elements):
        notes.append(
            "Use ternary and binary only for models trained that way, such as BitNet. They ruin a model otherwise: "
            "SmolLM2-135M's perplexity goes from 16 to over 100 and over 1,000."
        )
    return notes


def skipped_weight_notes(skeleton: Skeleton, layers: LayerPlan) -> list[str]:
    """Linears that cannot be replaced, and large parameters of the blocks that are in no Linear."""
    notes = []
    router_names = routers(skeleton)
    kept = {name: reason for name, reason in skeleton.kept.items() if name not in router_names}
    for reason in dict.fromkeys(kept.values()):
        names = [name for name in kept if kept[name] == reason]
        notes.append(f"{counted(len(names), 'layer')} stay as they are, since {reason}: {examples(names)}.")
    linears = block_linears(skeleton)
    large = max(weight_count(layers.shapes, [name]) for name in layers.shapes if name in linears) / 2
    sizes = {name: value.numel() for name, value in skeleton.block_parameters()}
    explained = {f"{name}.weight" for name in (*linears, *skeleton.kept)}
    modules = skeleton.block_modules()
    in_linears = {
        f"{name}.weight" for name, module in modules if isinstance(module, nn.Linear) and name not in router_names
    }
    if skipped := [
        name for name, size in sizes.items() if (size >= large or name in in_linears) and name not in explained
    ]:
        share = sum(sizes[name] for name in skipped) / sum(sizes.values())
        what = "are not stored as plain Linears of their own, and stay as they are"
        notes.append(f"{share:.0%} of the blocks' weights {what}: {examples(skipped)}.")
    return notes


def unused_text_notes(recipe: Recipe) -> list[str]:
    """For a run that quantizes without text."""
    notes = []
    if recipe.effort != "default":
        notes.append("This run quantizes without text, so --effort has no effect.")
    if recipe.samples:
        notes.append("This run quantizes without text, so --samples has no effect.")
    if sources_of(recipe) != ("self",):
        effect = "only validates" if recipe.validate and not recipe.eval_dataset else "has no effect"
        notes.append(f"This run quantizes without text, so --dataset {effect}.")
    if not recipe.validate:
        flags = {"--seq-len": recipe.seq_len, "--seed": recipe.seed, "--chat-option": recipe.chat_options}
        notes += [f"This run reads no text, so {flag} has no effect." for flag, value in flags.items() if value]
    return notes


@dataclass(frozen=True)
class Plan:
    """For a run's top level. What works on one block gets a SolverConfig."""

    recipe: Recipe
    skeleton: Skeleton  # of the weights to quantize
    original: Skeleton  # the same, unless those are rotated or untied
    task: Task
    device: torch.device
    exporter: Exporter
    layers: LayerPlan
    method: Method
    text: TextSize
    memory: MemoryPlan
    calibration: Calibration | None
    datasets: Mapping[str, Dataset]  # by label
    notes: Notes
    was_tried: bool  # whether its code has run on stand-ins for its weights
    memo: Memo = field(default_factory=Memo)

    @property
    def is_rotated(self) -> bool:
        return isinstance(self.skeleton.source, RotatedSource)

    @property
    def holds_whole_model(self) -> bool:
        """Whether the run has room for that anyway: to sample text, or within what a block needs."""
        if not self.original.is_language_model:
            return False
        sampler = SamplerModel(self.original, self.device, self.memory.tensor_limit(self.device))
        if _samples_own_text(self.recipe, self.text):
            return sampler.bits is None
        return sampler.size(None) <= self.memory.working_bytes - OVERHEAD[self.device.type]

    @property
    def head(self) -> str | None:
        """The head's matrix, if it is to be quantized."""
        name = self.skeleton.head_matrix
        return name if name in self.layers.shapes else None

    @property
    def embeddings(self) -> str | None:
        """Their matrix, if it is to be quantized and is not the head's too."""
        name = self.skeleton.embedding_matrix
        return name if name in self.layers.shapes and name != self.head else None

    @cached_property
    def tower_layers(self) -> list[str]:
        """Those that are to be quantized."""
        return [name for name in tower_linears(self.skeleton) if name in self.layers.shapes]


def open_original(ref: ModelRef, dtype: str, device: torch.device) -> Skeleton:
    """Of a model on the Hub, no weights are fetched yet."""
    source = open_unquantized(ref)
    check_base_is_used(ref, source)
    compute_dtype = requested_dtype(dtype) or fastest_dtype(stored_dtype(source), device)
    skeleton = with_own_head(build_skeleton(source, compute_dtype))
    check_complete(skeleton)
    return with_layers_converted(skeleton)


def _experts_left_stacked(skeleton: Skeleton, recipe: Recipe, calibration: Calibration | None) -> set[str]:
    """Those that will not be quantized keep their form, which every runtime loads."""
    owners = stacked_experts(skeleton)
    left = ignored_modules(skeleton, recipe, owners)
    if calibration:  # an older file has nothing for them
        left |= {owner for owner in owners if not names_under(f"{owner}.", calibration.histograms)}
    return left


def _needs_text(recipe: Recipe, layers: LayerPlan, method: Method) -> bool:
    if recipe.calibration:
        return False
    has_static_scales = recipe.kv_cache or any(scheme.static for scheme in layers.schemes.values())
    return bool(method.scaling or method.gptq or method.tune or recipe.has_target or has_static_scales)


def _samples_own_text(recipe: Recipe, text: TextSize) -> bool:
    for_validation = recipe.validate and "self" in (
        [recipe.eval_dataset] if recipe.eval_dataset else sources_of(recipe)
    )
    return for_validation or (text.samples > 0 and "self" in sources_of(recipe))


def _check_settings_apply(recipe: Recipe, task: Task) -> None:
    skeleton = task.skeleton
    refused: dict[str, object] = {}
    if not skeleton.is_language_model:
        refused |= {"--tune": recipe.tune, "A target": recipe.has_target}
    if not task.has_kl:
        refused["--max-kl"] = recipe.max_kl is not None
    if not skeleton.is_decoder:
        refused |= {"--kv-cache": recipe.kv_cache, "--embeddings": recipe.embeddings, "--rotate": recipe.rotate}
        refused |= {"--context": recipe.context, "--tensor-parallel": recipe.tensor_parallel}
    if flag := next((flag for flag, is_given in refused.items() if is_given), None):
        what = f"{skeleton.source.name} is a {type(skeleton.model).__name__}"
        raise PtqError(f"{flag} needs a decoder-only language model, and {what}. Leave it out.")


def _with_data_it_has(recipe: Recipe, task: Task, text: TextSize, notes: Notes) -> Recipe:
    """A run that would need data only to validate goes without."""
    need = task.need_of_data()
    if not need or not _samples_own_text(recipe, text):
        return recipe
    if text.samples or recipe.max_kl is not None or recipe.eval_dataset or recipe.datasets:
        raise PtqError(need)
    notes.add(f"Nothing is validated. {need}")
    return with_overrides(recipe, {"validate": False})


def _with_head_as_asked(skeleton: Skeleton, recipe: Recipe, format: type[Exporter], notes: Notes) -> Skeleton:
    """A tied head becomes a matrix of its own, if it is to differ from the embeddings."""
    if not skeleton.tied or not (recipe.rotate or format.unties_head(skeleton, recipe)):
        return skeleton
    if recipe.rotate:
        size = format_size(skeleton.source.headers[skeleton.weight_key(str(skeleton.head_matrix))].nbytes)
        notes.add(f"Rotation unties the head, a second matrix of {size} unquantized.")
    return with_untied_head(skeleton)


def _check_reader(task: Task, reads_data: bool, notes: Notes) -> None:
    if reads_data or not task.skeleton.is_decoder:
        task.check_reader()
        return
    try:
        task.skeleton.source.load_tokenizer()
    except PtqError as error:
        notes.add(f"The result will have no tokenizer. {error}")


def _plan_work(
    recipe: Recipe,
    task: Task,
    exporter: Exporter,
    layers: LayerPlan,
    calibration: Calibration | None,
    device: torch.device,
    notes: Notes,
) -> tuple[Method, TextSize]:
    """All that the effort decides."""
    method = choose_method(recipe, exporter, layers, calibration, notes)
    seq_len = task.seq_len(recipe.seq_len)
    if recipe.seq_len not in (None, seq_len):
        notes.add(f"--seq-len has no effect: each sample is one image or sound, of about {seq_len:,} tokens.")
    samples = 0
    if _needs_text(recipe, layers, method):
        samples = calibration_samples(recipe, task, layers.shapes, seq_len, device)
    return method, TextSize(samples, seq_len, method.tune, recipe.effort == "max")


def with_effort(plan: Plan, effort: str) -> Plan:
    """For estimating its time."""
    recipe = with_overrides(plan.recipe, {"effort": effort})
    method, text = _plan_work(recipe, plan.task, plan.exporter, plan.layers, plan.calibration, plan.device, Notes())
    return replace(plan, recipe=recipe, method=method, text=text)


def make_plan(ref: ModelRef, recipe: Recipe, given: Mapping[str, Dataset]) -> Plan:
    """`given` are the records that a Python caller passed, by their labels in the recipe."""
    for name, value in recipe.chat_options.items():
        if f"{WITHHELD}/text-" in str(value):
            raise PtqError(f"The record withholds the text of the chat option {name}. Give it with --chat-option.")
    notes = Notes()
    device = choose_device(recipe.device)
    skeleton = open_original(ref, recipe.dtype, device)
    calibration = read_calibration(recipe.calibration) if recipe.calibration else None
    skeleton = with_experts_split(skeleton, _experts_left_stacked(skeleton, recipe, calibration))
    trial = try_model(skeleton, notes)
    original = replace(skeleton, kept=trial.kept)
    task = choose_task(original, recipe.chat_options, trial.example_tokens)
    _check_settings_apply(recipe, task)

    format = exporter_class(format_of(recipe))
    skeleton = _with_head_as_asked(original, recipe, format, notes)
    exporter: Exporter = format(skeleton, recipe)
    layers = exporter.plan_layers(notes)
    check_layers(exporter, layers)
    skeleton = plan_rotation(skeleton, recipe, layers.default_scheme, device, notes)
    method, text = _plan_work(recipe, task, exporter, layers, calibration, device, notes)
    recipe = _with_data_it_has(recipe, task, text, notes)
    if recipe.kv_cache:
        intercept_attention(skeleton.model)
    if trial.streaming_obstacle and (text.samples or recipe.validate):
        raise PtqError(trial.streaming_obstacle)
    _check_reader(task, text.samples > 0 or recipe.validate, notes)
    datasets = open_datasets(recipe, given, task)
    memory = plan_memory(skeleton, recipe, layers, method, text, device)

    notes.add(*skeleton.source.notes, for_readers=True)
    notes.add(*scheme_notes(skeleton, layers), *skipped_weight_notes(skeleton, layers), for_readers=True)
    if not text.samples:
        notes.add(*unused_text_notes(recipe))
    if _samples_own_text(recipe, text):
        notes.add(*SamplerModel(original, device, memory.tensor_limit(device)).notes())
    notes.add(*slow_gpu_notes(device))
    return Plan(
        recipe,
        skeleton,
        original,
        task,
        device,
        exporter,
        layers,
        method,
        text,
        memory,
        calibration,
        datasets,
        notes,
        trial.has_run,
    )

"""What will happen to each layer, with every refusal that can be known before a weight is read."""

from dataclasses import dataclass, replace

import torch

from ptq.calibrate.data.reading import check_dataset
from ptq.calibrate.file import Calibration, read_calibration
from ptq.export.choice import choose_exporter
from ptq.export.exporter import Exporter
from ptq.formats.gguf_types import GGUF_NAMES
from ptq.kernels.gpu import slow_gpu_notes
from ptq.model.architecture import choose_seq_len, stored_dtype
from ptq.model.attention import intercept_attention
from ptq.model.linears import names_under
from ptq.model.opening import check_base_is_used, open_unquantized
from ptq.model.skeleton import Skeleton, build_skeleton, check_complete, with_own_head, with_untied_head
from ptq.model.stacked_experts import stacked_experts, with_experts_split
from ptq.model.trial import try_model
from ptq.planning.layers import LayerPlan, ignored_modules, names_head, plan_layers
from ptq.planning.memory import OVERHEAD, MemoryPlan, plan_memory
from ptq.planning.method import Method, choose_method
from ptq.planning.notes import memory_notes, scheme_notes, skipped_weight_notes, unused_text_notes
from ptq.planning.rotation import plan_rotation
from ptq.planning.text_size import TextSize, calibration_samples
from ptq.recipe import Recipe, defaults_of, sources_of, with_overrides
from ptq.runtime.sampler_model import SamplerModel
from ptq.runtime.sampling import check_can_sample
from ptq.sources.rotation import RotatedSource
from ptq.sources.source import ModelRef
from ptq.util.devices import choose_device
from ptq.util.dtypes import fastest_dtype, requested_dtype
from ptq.util.errors import PtqError
from ptq.util.privacy import WITHHELD


@dataclass(frozen=True)
class Plan:
    """For a run's top level. What works on one block gets a SolverConfig."""

    recipe: Recipe
    skeleton: Skeleton  # of the weights to quantize
    original: Skeleton  # the same, unless those are rotated or untied
    device: torch.device
    exporter: Exporter
    layers: LayerPlan
    method: Method
    text: TextSize
    memory: MemoryPlan
    calibration: Calibration | None
    notes: tuple[str, ...]

    @property
    def is_rotated(self) -> bool:
        return isinstance(self.skeleton.source, RotatedSource)

    @property
    def holds_whole_model(self) -> bool:
        """Whether the run has room for that anyway: to sample text, or within what a block needs."""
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


def open_original(ref: ModelRef, dtype: str, device: torch.device) -> Skeleton:
    """Of a model on the Hub, no weights are fetched yet."""
    source = open_unquantized(ref)
    check_base_is_used(ref, source)
    compute_dtype = requested_dtype(dtype) or fastest_dtype(stored_dtype(source), device)
    skeleton = with_own_head(build_skeleton(source, compute_dtype))
    check_complete(skeleton)
    return skeleton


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


def _for_another_head(skeleton: Skeleton, recipe: Recipe) -> tuple[Recipe, list[str]]:
    """A classifier or an embedding model predicts no tokens, so it has no KL."""
    what = f"{skeleton.source.name} is a {type(skeleton.model).__name__}, which predicts no tokens"
    if recipe.max_kl is not None or recipe.eval_dataset or recipe.tune or recipe.has_target:
        raise PtqError(f"{what}. --max-kl, --eval-dataset, --tune and a target all need a language model.")
    notes = [f"{what}. Its head is not quantized, and the result is not validated: test it on your own task."]
    return with_overrides(recipe, {"validate": False}), notes


def _tokenizer_notes(skeleton: Skeleton, reads_text: bool) -> list[str]:
    try:
        skeleton.source.load_tokenizer()
    except PtqError as error:
        if reads_text:
            raise
        return [f"The result will have no tokenizer. {error}"]
    return []


def _plan_format(skeleton: Skeleton, recipe: Recipe) -> tuple[Exporter, LayerPlan, list[str]]:
    is_gguf_implied = recipe.weights in GGUF_NAMES or recipe.gguf_template
    if recipe.format == "gguf" or (recipe.format is None and is_gguf_implied):
        from ptq.planning.gguf_layers import plan_gguf  # which needs an optional package

        return plan_gguf(skeleton, recipe)
    if recipe.gguf_template:
        raise PtqError("--gguf-template needs --format gguf.")
    exporter = choose_exporter(recipe.format, skeleton, recipe.dtype)
    return exporter, *plan_layers(skeleton, recipe, exporter.fused_layers)


def _plan_work(
    skeleton: Skeleton,
    recipe: Recipe,
    exporter: Exporter,
    layers: LayerPlan,
    calibration: Calibration | None,
    device: torch.device,
) -> tuple[Method, TextSize, list[str]]:
    """All that the effort decides. Also returns notes."""
    method, notes = choose_method(recipe, layers, calibration, exporter.scaling_obstacle, skeleton.is_language_model)
    seq_len = choose_seq_len(skeleton.model, recipe.seq_len, defaults_of(recipe).seq_len)
    samples = calibration_samples(recipe, layers.shapes, seq_len, device) if _needs_text(recipe, layers, method) else 0
    return method, TextSize(samples, seq_len, method.tune, recipe.effort == "max"), notes


def with_effort(plan: Plan, effort: str) -> Plan:
    """For estimating its time."""
    recipe = with_overrides(plan.recipe, {"effort": effort})
    method, text, _ = _plan_work(plan.skeleton, recipe, plan.exporter, plan.layers, plan.calibration, plan.device)
    return replace(plan, recipe=recipe, method=method, text=text)


def _check_text(recipe: Recipe) -> None:
    splits = {recipe.eval_dataset: "test"} | dict.fromkeys(sources_of(recipe), "train")
    for dataset, split in splits.items():
        if dataset and dataset != "self":
            check_dataset(dataset, split)
    for name, value in recipe.chat_options.items():
        if f"{WITHHELD}/text-" in str(value):
            raise PtqError(f"The record withholds the text of the chat option {name}. Give it with --chat-option.")


def make_plan(ref: ModelRef, recipe: Recipe) -> Plan:
    _check_text(recipe)
    device = choose_device(recipe.device)
    skeleton = open_original(ref, recipe.dtype, device)
    calibration = read_calibration(recipe.calibration) if recipe.calibration else None
    skeleton = with_experts_split(skeleton, _experts_left_stacked(skeleton, recipe, calibration))
    trial = try_model(skeleton)
    original = skeleton = replace(skeleton, kept=trial.kept)
    if recipe.embeddings and skeleton.tied and names_head(skeleton, recipe):
        skeleton = with_untied_head(skeleton)
    head_notes: list[str] = []
    if not skeleton.is_language_model:
        recipe, head_notes = _for_another_head(skeleton, recipe)
    exporter, layers, layer_notes = _plan_format(skeleton, recipe)
    skeleton, rotation_notes = plan_rotation(skeleton, recipe, layers.default_scheme, device)
    if skeleton.tied != original.tied:
        exporter, layers, layer_notes = _plan_format(skeleton, recipe)
    for scheme in dict.fromkeys(layers.schemes.values()):
        exporter.check_scheme(scheme)
    exporter.check_model(layers.schemes, layers.shapes, bool(recipe.kv_cache))
    method, text, method_notes = _plan_work(skeleton, recipe, exporter, layers, calibration, device)
    if recipe.kv_cache:
        intercept_attention(skeleton.model)
    if text.samples and "self" in sources_of(recipe):
        check_can_sample(original)
    if trial.streaming_obstacle and (text.samples or recipe.validate):
        raise PtqError(trial.streaming_obstacle)
    memory = plan_memory(skeleton, recipe, layers, method, text, device)

    notes = [*head_notes, *layer_notes, *rotation_notes, *method_notes, *skeleton.source.notes, *trial.notes]
    notes += scheme_notes(skeleton, layers)
    notes += skipped_weight_notes(skeleton, layers)
    if not text.samples:
        notes += unused_text_notes(recipe)
    notes += _tokenizer_notes(skeleton, reads_text=text.samples > 0 or recipe.validate)
    if _samples_own_text(recipe, text):
        notes += SamplerModel(original, device, memory.tensor_limit(device)).notes()
    notes += slow_gpu_notes(device)
    notes += memory_notes(memory, device)
    distinct_notes = tuple(dict.fromkeys(notes))
    return Plan(recipe, skeleton, original, device, exporter, layers, method, text, memory, calibration, distinct_notes)

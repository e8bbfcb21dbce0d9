"""What a user should know of a run before it starts."""

import torch
from torch import nn

from ptq.formats.shapes import weight_count
from ptq.kernels.support import is_emulated
from ptq.model.linears import block_linears, routers
from ptq.model.skeleton import Skeleton
from ptq.planning.layers import LayerPlan
from ptq.planning.memory import MemoryPlan
from ptq.recipe import Recipe, sources_of
from ptq.util.devices import total_memory
from ptq.util.text import counted, examples, format_memory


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
    sizes = {name: value.numel() for name, value in skeleton.blocks.named_parameters(prefix=skeleton.blocks_name)}
    explained = {f"{name}.weight" for name in (*linears, *skeleton.kept)}
    modules = skeleton.blocks.named_modules(prefix=skeleton.blocks_name)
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


def memory_notes(memory: MemoryPlan, device: torch.device) -> list[str]:
    if memory.working_bytes <= total_memory(device):
        return []
    needed = format_memory(memory.working_bytes)
    return [f"This run may need {needed}, and {device} has {format_memory(total_memory(device))}."]

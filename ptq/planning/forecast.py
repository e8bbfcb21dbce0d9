"""What a run will do and cost, from the config and the tensors' headers alone. `--dry-run` prints it."""

import re
from typing import Any

import torch

from ptq.display import runtime_warnings
from ptq.model.placement import dtype_name, free_memory, seconds_for, total_memory
from ptq.model.writer import other_files
from ptq.plan import Plan
from ptq.planning.budget import rows_per_step
from ptq.planning.layers import expert_owners, routers
from ptq.planning.presets import weight_count
from ptq.planning.runtimes import PARALLEL_SIZES, obstacles, parallel_obstacle
from ptq.planning.sizes import bits_per_weight, kept_tensors, layer_bytes, with_even_widths
from ptq.words import examples, size

WEIGHTS_SHARE = 0.8  # of a card that weights may take; the rest is for the KV cache and activations
DISK_BYTES_PER_SECOND = 1e9


def kind_of(name: str) -> str:
    """A layer's name without the numbers of its block and expert."""
    return re.sub(r"(?<=\.)\d+(?=\.|$)", "*", name)


def _kinds(plan: Plan) -> list[dict[str, Any]]:
    skeleton, headers, kinds = plan.skeleton, plan.skeleton.source.headers, dict[tuple[str, str], list[int]]()

    def count(name: str, action: str, before: int, after: int) -> None:
        totals = kinds.setdefault((name, action), [0, 0, 0])
        totals[:] = totals[0] + 1, totals[1] + before, totals[2] + after

    def stored_size(key: str) -> int:
        return headers[key].numel() if key in skeleton.source.widening else headers[key].nbytes

    free = set(plan.free if plan.recipe.has_target else ())
    for name, scheme in plan.schemes.items():
        action = "a width chosen by its sensitivity" if name in free else str(scheme)
        count(kind_of(name), action, stored_size(skeleton.stored[f"{name}.weight"]), layer_bytes(plan, name))
    names, scoring = {key: name for name, key in skeleton.stored.items()} | skeleton.converted, routers(skeleton)
    for key, after in kept_tensors(plan).items():
        name = names.get(key, key).removesuffix(".weight")
        if key not in names:
            count("tensors that the model does not use", "kept", stored_size(key), after)
        elif headers[key].dim() < 2:
            count("norms and biases", "kept", stored_size(key), after)
        else:
            is_nested = not skeleton.is_in_block(name) and kind_of(name) != name  # as in a vision tower
            label = kind_of(name).partition("*")[0] + "*" if is_nested else kind_of(name)
            count(label, "kept, as a router" if name in scoring else "kept", stored_size(key), after)
    keys = ("layers", "action", "count", "original_bytes", "bytes")
    return [dict(zip(keys, (*kind, *totals), strict=True)) for kind, totals in kinds.items()]


def _advice(plan: Plan) -> str:
    if plan.device.type != "cuda":
        return "No card is in use here. Keep a model that fits yours as it is; else take FP8 from Ada on, or 4 bits."
    card = torch.cuda.get_device_properties(plan.device)
    rest = sum(kept_tensors(plan).values())
    return advise(card.name, card.total_memory, (card.major, card.minor), weight_count(plan.shapes), rest)


def advise(card: str, memory: int, capability: tuple[int, int], weights: int, other_bytes: int) -> str:
    def fits(bits: float) -> bool:
        return weights * bits / 8 + other_bytes <= WEIGHTS_SHARE * memory

    if fits(16):
        return (
            f"The model fits {card} in 16 bits, with room for a cache. Quantize it only for speed or longer contexts."
        )
    if fits(8) and capability >= (8, 9):
        return f"{card} has FP8 hardware, and the model fits it in FP8: use --method fp8."
    if fits(4.25):
        return f"The model fits {card} in 4 bits, which is the default."
    return f"Even in 4 bits the model leaves {card} no room for a cache. Use several cards, or try --target-size."


def expected_seconds(plan: Plan, written: int) -> float:
    """Counts products and passes over the weights, and times a sample of each here. Good to a factor of about two."""
    device, method, skeleton = plan.device, plan.method, plan.skeleton
    side, on_card = (4096, True) if device.type == "cuda" else (1024, False)
    x = torch.ones(side, side, dtype=skeleton.dtype, device=device)
    per_product = min(seconds_for(lambda: x @ x, device) for _ in range(4)) / side**3
    y = x.float()
    per_pass = min(seconds_for(lambda: (y * y).round_(), device) for _ in range(4)) / side**2
    counts, experts = {name: rows * columns for name, (rows, columns) in plan.shapes.items()}, expert_owners(skeleton)
    routed = (getattr(skeleton.text_config, "num_experts_per_tok", None) or 1) * 3 * len(set(experts.values()))
    active = sum(count * (routed / len(experts) if name in experts else 1) for name, count in counts.items())
    tokens = plan.samples * plan.seq_len
    forwards = 4 + 6 * method.track + 4 * method.weigh + (on_card or 2) * 8 * (plan.recipe.dataset == "self")
    products = active * (
        tokens * forwards
        + 6 * method.tune * rows_per_step(plan.seq_len) * plan.seq_len
        + 60000 * plan.recipe.has_target
    )
    passes = 60 + 40 * bool(method.scaling) + 150 * method.gptq + (900 if on_card else 300) * method.refine
    reading = (skeleton.source.size * (1 + plan.recipe.validate) + 2 * written) / DISK_BYTES_PER_SECOND
    scoring = 2 * 4096 * (active + skeleton.text_config.vocab_size * skeleton.text_config.hidden_size)
    products += scoring * (1 if on_card else 4) * plan.recipe.validate
    return products * per_product + sum(counts.values()) * passes * per_pass + reading + 5


def activation_room(plan: Plan) -> tuple[int, int]:
    """The room for waiting activations: on the device, and beside it in host memory."""
    budget, device = plan.budget, plan.device
    room = min(budget.limit or total_memory(device), free_memory(device)) - budget.working
    # Pinned memory comes in powers of two, so it may take twice its room.
    return max(0, room), int(0.4 * free_memory(torch.device("cpu"))) if device.type == "cuda" else 0


def forecast(plan: Plan) -> dict[str, Any]:
    """All but the time, which takes a moment to measure."""
    plan = with_even_widths(plan) if plan.recipe.has_target else plan
    skeleton, budget, kinds, wanted = plan.skeleton, plan.budget, _kinds(plan), plan.recipe.tensor_parallel
    found = obstacles(skeleton, plan.schemes, plan.shapes)
    sizes = sorted({*PARALLEL_SIZES, wanted or 1})
    cuts = {count: parallel_obstacle(skeleton, plan.schemes, plan.shapes, count) for count in sizes}
    notes = [*plan.notes, *runtime_warnings(found)]
    if wanted and cuts[wanted]:
        notes.append(f"The result cannot be served on {wanted} GPUs: {cuts[wanted]}.")
    copied, left_out = other_files(skeleton.source)
    if left_out:
        notes.append(f"Not copied, as they seem to be other weights or checkpoints: {examples(left_out)}.")
    on_device, on_host = activation_room(plan)
    written, on_disk = sum(kind["bytes"] for kind in kinds), max(0, budget.activations - on_device - on_host)
    if budget.activations > on_device:
        place = "on disk" if on_disk else "in host memory"
        notes.append(f"{size(budget.activations - on_device)} of activations will wait {place}, which is slower.")
    return {
        "model": skeleton.source.name,
        "scheme": scheme_text(plan),
        "method": str(plan.method),
        "device": str(plan.device),
        "dtype": dtype_name(skeleton.dtype),
        "kinds": kinds,
        "layers": len(plan.shapes),
        "bits_per_weight": bits_per_weight(plan, list(plan.shapes)),
        "original_bytes": skeleton.source.size,
        "bytes": written,
        "calibration_tokens": plan.samples * plan.seq_len,
        "memory_bytes": budget.working + min(budget.activations * (1 + plan.method.track), on_device),
        "disk_bytes": written + on_disk + sum((skeleton.source.folder / name).stat().st_size for name in copied),
        "runtimes": found,
        "tensor_parallel": [count for count, obstacle in cuts.items() if not obstacle],
        "advice": _advice(plan),
        "notes": notes,
    }


def scheme_text(plan: Plan) -> str:
    if plan.recipe.has_target:
        return str(plan.scheme).replace(plan.scheme.weights.element.name, "mixed integer", 1)
    return "; ".join(map(str, dict.fromkeys(plan.schemes.values())))

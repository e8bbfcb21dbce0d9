"""How much memory a run needs, and how finely its work must be cut to fit.

The cuts depend on the limit alone, never on what happens to be free, so that a command repeats to the byte.
The factors count the tensors that each phase holds; benchmarks/memory.py sets the sum beside the measured peak.
"""

from dataclasses import dataclass

import torch

from ptq.errors import PtqError
from ptq.model.placement import inference_dtype, tokens_per_batch, total_memory
from ptq.model.skeleton import Skeleton, parameter_count
from ptq.planning.layers import expert_owners, layers_under, writers
from ptq.planning.presets import Method, Shapes, weight_count
from ptq.recipe import Recipe, byte_count
from ptq.words import memory

OVERHEAD = {"cpu": 600 * 2**20, "cuda": 2**30}  # Python and its libraries; CUDA's context, seen at 0.83 GiB
SLACK = {"cpu": 1.1, "cuda": 1.05}  # allocators cannot pack tensors perfectly
MOST_WEIGHTS = 2**28
MOST_TUNING_TOKENS = 2**20
MOST_SLABS = 32  # of a layer's rows; each factorizes H anew


@dataclass(frozen=True)
class Budget:
    limit: int | None  # --max-memory
    batch_tokens: int
    weights_at_once: int  # in the solver
    working: int  # the peak in bytes, without what waits in the store
    activations: int  # what waits there: hidden states and, in tuning, every code


@dataclass(frozen=True)
class _Needs:
    """Bytes that a block's phases hold."""

    floor: int  # the most of any phase that cannot be cut
    observing: int
    per_token: int
    solving: int
    per_weight: int
    most_weights: int

    def while_observing(self, tokens: int) -> int:
        return self.observing + self.per_token * tokens

    def while_solving(self, weights: int) -> int:
        return self.solving + self.per_weight * min(weights, self.most_weights)


def _inputs(shapes: Shapes, hidden_size: int) -> dict[str, tuple[int, int]]:
    """The stacked shape of the layers that read each input, as far as names and widths tell."""
    ends, first, stacked = writers(shapes, hidden_size), dict[object, str](), dict[str, tuple[int, int]]()
    for name, (rows, columns) in shapes.items():
        key = first.setdefault((name.rpartition(".")[0], columns, name in ends), name)
        stacked[key] = stacked.get(key, (0, 0))[0] + rows, columns
    return stacked


def _block_needs(
    skeleton: Skeleton, index: int, shapes: Shapes, method: Method, has_text: bool, group_size: int
) -> _Needs:
    prefix, hidden = skeleton.prefix(index), skeleton.text_config.hidden_size
    item, count = skeleton.dtype.itemsize, parameter_count(skeleton.blocks[index])
    inputs = _inputs({prefix + name: shapes[prefix + name] for name in layers_under(prefix, shapes)}, hidden)
    owners, stages = expert_owners(skeleton), dict[object, list[tuple[int, int]]]()
    for name, shape in inputs.items():
        stages.setdefault((owners[name], shape) if name in owners else name, []).append(shape)
    dense_count = count - sum(rows * columns for stage in stages.values() for rows, columns in stage[1:])
    held = count * (item * (1 + method.track) + 2)  # the block, its original, its codes, the last shard
    grams = [4 * len(stage) * stage[0][1] ** 2 if has_text else 0 for stage in stages.values()] or [0]
    weights = [len(stage) * stage[0][0] * stage[0][1] for stage in stages.values()] or [0]
    statistics = max(g + 8 * w * method.track for g, w in zip(grams, weights, strict=True))
    statistics = max(statistics, sum(grams) if method.scaling or not method.track else 0)
    widest = max((shape[1] for shape in inputs.values()), default=0)
    factors = 8 * widest**2 if has_text else 0  # two more matrices like H
    routed = getattr(skeleton.text_config, "num_experts_per_tok", None) or 0
    width = max([hidden * (1 + routed), *(max(shape) for name, shape in shapes.items() if name.startswith(prefix))])
    trials = 320 * 128 // hidden  # a group of every row, swept under each candidate range
    return _Needs(
        floor=count * item * 2 + dense_count * 4 + 4 * max(weights),
        observing=held + statistics + max(grams) + 16 * hidden**2 * method.weigh,
        per_token=has_text * ((10 if method.weigh else 6) * item * width + 8 * item * hidden),
        solving=held + statistics + factors + max(grams) * bool(owners) + 16 * hidden**2 * method.weigh,
        per_weight=28 + 400 // group_size + (28 + trials) * method.gptq + 32 * bool(owners and has_text),
        most_weights=max(weights),
    )


def _largest_block(skeleton: Skeleton) -> int:
    return max(map(parameter_count, skeleton.blocks))


def _validation_bytes(skeleton: Skeleton, outside: int, seq_len: int, device: torch.device) -> int:
    item = inference_dtype(skeleton.stored_dtype, device, True).itemsize
    block, logits = _largest_block(skeleton), seq_len * skeleton.text_config.vocab_size
    return (2 * outside + 2 * block + 4 * logits) * item + 20 * min(logits, 2**26 if device.type == "cuda" else 2**21)


def rows_per_step(seq_len: int) -> int:
    """Of tuning."""
    return max(1, min(4, 2048 // seq_len))


def rows_to_draw(samples: int, seq_len: int, steps: int) -> int:
    """Tuning learns the solver's few rows by heart, so it reads new ones at every step if there are enough."""
    return max(samples, min(MOST_TUNING_TOKENS // seq_len, steps * rows_per_step(seq_len)))


def _tuning_bytes(skeleton: Skeleton, outside: int, seq_len: int, scales: int) -> int:
    """Both models' heads, a block widened with its gradients, a row's logits, and Adam's state for every scale."""
    item, config, block = skeleton.dtype.itemsize, skeleton.text_config, _largest_block(skeleton)
    return 2 * outside * item + max(block * (14 + 2 * item), 28 * seq_len * config.vocab_size) + 16 * scales


def choose_budget(
    skeleton: Skeleton,
    recipe: Recipe,
    shapes: Shapes,
    method: Method,
    group_size: int,
    samples: int,
    seq_len: int,
    device: torch.device,
    notes: list[str],
) -> Budget:
    limit = byte_count("max_memory", recipe.max_memory) if recipe.max_memory else None
    overhead, slack, item = OVERHEAD[device.type], SLACK[device.type], skeleton.dtype.itemsize
    outside = sum(p.numel() for name, p in skeleton.model.named_parameters() if not skeleton.is_in_block(name))
    outside -= sum(skeleton.model.get_parameter(name).numel() for name in _untied_copies(skeleton))
    kinds = {tuple(p.shape for p in block.parameters()): index for index, block in enumerate(skeleton.blocks)}
    needs = [_block_needs(skeleton, index, shapes, method, bool(samples), group_size) for index in kinds.values()]
    room = (min(limit or 2**62, total_memory(device)) - overhead) / slack - outside * item

    # Each expert gets only a share of a batch, and that too should fill a card.
    tokens = tokens_per_batch(device) * (8 if device.type == "cuda" and expert_owners(skeleton) else 1)
    weights = MOST_WEIGHTS
    while tokens > seq_len and max(each.while_observing(tokens) for each in needs) > room:
        tokens //= 2
    fewest = max(each.most_weights for each in needs) / MOST_SLABS
    while weights > fewest and max(each.while_solving(weights) for each in needs) > room:
        weights //= 2
    batch = min(max(tokens, seq_len), samples * seq_len)
    peak = outside * item + max(max(n.floor, n.while_observing(batch), n.while_solving(weights)) for n in needs)
    count = weight_count(shapes)
    if method.tune:
        step = rows_per_step(seq_len) * seq_len * max(each.per_token for each in needs)
        peak = max(peak, _tuning_bytes(skeleton, outside, seq_len, count // group_size) + step)
    validating = _validation_bytes(skeleton, outside, seq_len, device) if recipe.validate else 0
    working = overhead + int(slack * max(peak, validating))
    if limit and working > limit:
        remedy = "pass --no-validate" if validating > peak else "use --method rtn, which needs the least"
        raise PtqError(f"This run needs at least {memory(working + 2**23)}. Raise --max-memory, or {remedy}.")
    if working > total_memory(device):
        notes.append(f"This run may need {memory(working)}, and {device} has {memory(total_memory(device))}.")
    row = seq_len * skeleton.text_config.hidden_size * item
    waiting = rows_to_draw(samples, seq_len, method.tune) + rows_per_step(seq_len) * len(skeleton.blocks)
    tuning = waiting * row + count + 5 * count // group_size if method.tune else 0
    return Budget(limit, tokens, weights, working, max(samples * row * (1 + method.track), tuning))


def _untied_copies(skeleton: Skeleton) -> list[str]:
    """Tied parameters that the empty model still counts twice."""
    get = skeleton.model.get_parameter
    return [copy for copy, original in skeleton.tied.items() if get(copy) is not get(original)]

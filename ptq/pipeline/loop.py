"""The one loop: load a block, solve it, write it, and advance the calibration text through it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from torch import Tensor, nn

from ptq.calibrate.data.variety import with_long_sequences
from ptq.calibrate.input_rounding import input_rounding, round_inputs_from_now_on
from ptq.model.activation_store import ActivationStore
from ptq.model.architecture import choose_seq_len
from ptq.model.folds import Fold
from ptq.model.linears import names_under
from ptq.model.loader import clone_block, prefetch_blocks
from ptq.model.stream import Stream, make_batches
from ptq.model.tracer import BlockTracer
from ptq.pipeline.block import solve_block
from ptq.pipeline.config import solver_config
from ptq.pipeline.head import solve_outside_blocks
from ptq.pipeline.job import BlockJob
from ptq.pipeline.solution import Solution
from ptq.pipeline.work import Work
from ptq.planning.plan import Plan
from ptq.planning.text_size import LONG_SEQ_LEN, self_text_of
from ptq.util.devices import CPU
from ptq.util.distributed import get_world_size, rank_slice
from ptq.util.errors import PtqError
from ptq.util.host import release_freed_memory
from ptq.util.progress import progress

ROOM_FOR_CACHING = 2.5  # times the hidden states: what the device must have free to cache within a block too


@dataclass(frozen=True)
class Streams:
    quantized: Stream | None  # through the model as quantized so far; None if the run needs no text
    original: Stream | None  # through the original model, for tracking


def quantize_layers(plan: Plan, sequences: Sequence[Tensor], store: ActivationStore, work: Work) -> None:
    """Every rank runs this, on its share of the sequences."""
    skeleton = plan.skeleton
    config = solver_config(plan)
    streams = _open_streams(plan, sequences, store)
    tracer = BlockTracer(skeleton, plan.device, with_folds=bool(plan.method.scaling))
    finished = work.finished_blocks()
    has_work_left = finished < skeleton.depth or plan.head
    blocks = prefetch_blocks(skeleton, plan.device) if has_work_left else ()
    # Beside a GPU, the large last shard is written while the blocks are solved.
    saves_outside_early = plan.device != CPU and not (plan.head or plan.embeddings)

    with work.saving_in_background():
        for index, block in enumerate(progress(blocks, "Quantizing", skeleton.depth)):
            job = _make_job(plan, index, block, tracer, streams)
            if index < finished:
                _restore(plan, index, block, work)
            else:
                work.save_block(index, block, solve_block(job, config))
            if index == finished and saves_outside_early:
                work.save_outside(Solution())
            _advance(job, is_last=index + 1 == skeleton.depth, head_follows=bool(plan.head))
            if plan.device == CPU:
                release_freed_memory()

    work.save_outside(solve_outside_blocks(plan, streams.quantized, config))


def _open_streams(plan: Plan, sequences: Sequence[Tensor], store: ActivationStore) -> Streams:
    if not sequences:
        return Streams(None, None)
    if self_text_of(plan.recipe) == "varied" and not plan.recipe.datasets:
        longest = min(choose_seq_len(plan.skeleton.model, None, LONG_SEQ_LEN), plan.memory.batch_tokens)
        sequences = with_long_sequences(sequences, max(1, longest // plan.text.seq_len))
    batches = make_batches(sequences[rank_slice(len(sequences))], plan.memory.batch_tokens)
    caching = store.free["device"] >= ROOM_FOR_CACHING * plan.memory.stored_bytes / get_world_size()
    quantized = Stream(plan.skeleton, batches, plan.device, store, caching)
    original = Stream(plan.skeleton, batches, plan.device, store, caching) if plan.method.track else None
    return Streams(quantized, original)


def _can_store(plan: Plan, prefix: str, fold: Fold) -> bool:
    """Not if it changes a weight that other blocks share, or that transformers builds from the stored ones."""
    skeleton = plan.skeleton
    names = [f"{prefix}{module}.weight" for module in (fold.producer, *fold.consumers)]
    return all(name in skeleton.keys and name not in skeleton.shared for name in names)


def _make_job(plan: Plan, index: int, block: nn.Module, tracer: BlockTracer, streams: Streams) -> BlockJob:
    skeleton = plan.skeleton
    prefix = skeleton.prefix(index)
    layers = names_under(prefix, plan.layers.schemes)
    stored_dtypes = {}
    for name, _ in block.named_parameters():
        if prefix + name in skeleton.keys:
            stored_dtypes[name] = skeleton.source.headers[skeleton.keys[prefix + name]].dtype
    structure = tracer.trace_next(block, layers)
    structure = replace(structure, folds=tuple(fold for fold in structure.folds if _can_store(plan, prefix, fold)))
    file_histograms = plan.calibration.histograms_under(prefix, plan.device) if plan.calibration else {}
    for shared in structure.inputs if plan.calibration else ():
        if shared.name not in file_histograms:
            raise PtqError(
                f"{plan.recipe.calibration} has nothing for {prefix}{shared.name}. Run `ptq calibrate` again."
            )
    return BlockJob(
        prefix=prefix,
        block=block,
        structure=structure,
        schemes={name: plan.layers.schemes[prefix + name] for name in layers},
        stored_dtypes=stored_dtypes,
        stream=streams.quantized,
        original=clone_block(block) if streams.original else None,
        original_stream=streams.original,
        file_histograms=file_histograms,
    )


def _restore(plan: Plan, index: int, block: nn.Module, work: Work) -> None:
    """Leave the block as solving it did."""
    for name, layer in work.restore_block(index, block, plan.layers.schemes).items():
        if plan.method.track:
            rounding = input_rounding(layer.scheme, layer.input_scale, layer.input_zero)
            round_inputs_from_now_on(block.get_submodule(name), rounding)


def _advance(job: BlockJob, is_last: bool, head_follows: bool) -> None:
    """Take the streams through the block, and free it before the next is loaded."""
    if job.stream and job.original and job.original_stream:
        if not is_last and job.original_stream.position == job.stream.position:  # or else its last pass took it on
            job.original_stream.advance(job.original)
        job.original.to("meta")
    if job.stream and (head_follows or not is_last):
        job.stream.advance(job.block)
    job.block.to("meta")

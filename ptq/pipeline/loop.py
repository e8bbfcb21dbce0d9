"""A run's phases, and its one loop: load a block, solve it, write it, and advance the calibration text through it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import Tensor, nn

from ptq.calibrate.copy_text import with_copy_text
from ptq.calibrate.observe import input_rounding, round_inputs_from_now_on
from ptq.data.examples import batch_examples
from ptq.export.shards import SolvedModel
from ptq.model.activation_store import ActivationStore
from ptq.model.architecture import choose_seq_len
from ptq.model.attention import use_quicker_attention
from ptq.model.block_copies import clone_into_store, release
from ptq.model.call import multiply_inputs_from_now_on
from ptq.model.linears import names_under
from ptq.model.loader import load_block, load_outside_blocks, prefetch_blocks
from ptq.model.skeleton import Skeleton
from ptq.model.stream import Stream, make_batches
from ptq.pipeline.block import solve_block
from ptq.pipeline.head import solve_outside_blocks
from ptq.pipeline.job import BlockJob, Solution, solver_config
from ptq.pipeline.mixed_precision import Choices, choose_bit_widths, measure_choices
from ptq.pipeline.rotation_learning import with_learned_rotation
from ptq.pipeline.tuning import tune
from ptq.pipeline.work import Work, read_findings
from ptq.planning.method import LONG_SEQ_LEN, adds_copy_text
from ptq.planning.plan import Plan
from ptq.probing.folds import Fold
from ptq.probing.tracer import BlockTracer
from ptq.probing.trial import check_streamable
from ptq.recipe import sources_of
from ptq.runtime.sampling import with_long_sequences
from ptq.tasks.task import Samples
from ptq.util.devices import CPU
from ptq.util.distributed import get_world_size, rank_slice
from ptq.util.host import release_freed_memory
from ptq.util.messages import PtqError, note, progress
from ptq.util.numbers import counted
from ptq.util.torch_modes import float32_matmul_precision

ROOM_FOR_CACHING = 2.5  # times the hidden states: what the device must have free to cache within a block too


def _check_enough_text(plan: Plan, samples: Samples) -> None:
    fewest = get_world_size()
    if plan.method.tune:
        fewest = max(fewest, 2)  # one is held out
    if (count := len(samples.sequences) or len(samples.examples)) < fewest:
        raise PtqError(f"This run needs at least {fewest} sequences, and has {count}. Raise --samples.")


def solved_model(plan: Plan, folder: Path) -> SolvedModel:
    quantized = read_findings(folder, plan.skeleton).errors
    schemes = {name: plan.layers.schemes[name] for name in quantized}
    return SolvedModel(folder, plan.skeleton, schemes, has_kv_scales=bool(plan.recipe.kv_cache))


def _enter_model(plan: Plan) -> None:
    load_outside_blocks(plan.skeleton, plan.device)
    if not plan.was_tried and (plan.text.samples or plan.recipe.validate):
        check_streamable(plan.skeleton, load_block(plan.skeleton, 0, plan.device), plan.device)


def run_plan(plan: Plan, drawn: Samples, work: Work) -> Plan:
    """Returns the plan as it was carried out: with any bit widths that measurement chose."""
    samples = drawn.for_solver(plan.text.samples)
    if samples.size:
        _check_enough_text(plan, samples)
        tokens = counted(samples.token_count, "token")
        sources = " and ".join(sources_of(plan.recipe))
        note(f"Calibrating on {tokens} in {counted(samples.size, 'sequence')} from {sources}.")
    with work.spill_folder() as spill_folder, float32_matmul_precision("tf32"):
        store = ActivationStore(*plan.memory.store_capacity(plan.device), spill_folder)
        plan = with_learned_rotation(plan, store, work)
        # It copies tensors from the source as it now is.
        work = Work(work.folder, plan.skeleton, plan.device, not plan.exporter.reads_kept_matrices_itself)
        _enter_model(plan)
        if plan.method.chooses_schemes:
            plan = replace(plan, layers=choose_bit_widths(plan, samples.sequences, store))
        if not work.is_tuned():
            quantize_layers(plan, samples, store, work)
        if work.folder:
            solved = solved_model(plan, work.folder)
            if plan.method.tune:
                outcome = tune(solved, drawn.sequences, plan.text, store, plan.device)
                note(outcome)
                plan.notes.add(outcome, for_readers=True)
            plan.exporter.export(solved)
    plan.skeleton.model.to("meta")  # leaves validation the memory
    return plan


def measure_ahead(plan: Plan, drawn: Samples, work: Work) -> Choices:
    """What a run of this plan would choose its bit widths by. The plan cannot be run afterwards."""
    with work.spill_folder() as spill_folder, float32_matmul_precision("tf32"):
        store = ActivationStore(*plan.memory.store_capacity(plan.device), spill_folder)
        plan = with_learned_rotation(plan, store, work)
        _enter_model(plan)
        choices = measure_choices(plan, drawn.sequences[: plan.text.samples], store)
    plan.skeleton.model.to("meta")
    return choices


@dataclass(frozen=True)
class Streams:
    quantized: Stream | None  # through the model as quantized so far; None if the run needs no text
    original: Stream | None  # through the original model, for tracking


def quantize_layers(plan: Plan, samples: Samples, store: ActivationStore, work: Work) -> None:
    """Every rank runs this, on its share of the samples."""
    skeleton = plan.skeleton
    config = solver_config(plan)
    if plan.device == CPU and skeleton.dtype == torch.bfloat16 and skeleton.is_decoder:
        use_quicker_attention(skeleton.model)
    streams = _open_streams(plan, samples, store)
    tracer = BlockTracer(skeleton, plan.device, with_folds=bool(plan.method.scaling))
    finished = work.finished_blocks()
    has_work_left = finished < skeleton.depth or plan.head
    blocks = prefetch_blocks(skeleton, plan.device) if has_work_left else ()
    # Beside a GPU, the large last shard is written while the blocks are solved.
    saves_outside_early = plan.device != CPU and not (plan.head or plan.embeddings or plan.tower_layers)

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


def _text_batches(plan: Plan, sequences: Sequence[Tensor]) -> list[Tensor]:
    if sequences and adds_copy_text(plan.method, plan.layers):
        vocabulary = plan.skeleton.model.get_input_embeddings().num_embeddings
        sequences = with_copy_text(sequences, vocabulary, plan.recipe.seed)
    if sources_of(plan.recipe) == ("self",):
        longest = min(choose_seq_len(plan.skeleton.model, None, LONG_SEQ_LEN), plan.memory.batch_tokens)
        sequences = with_long_sequences(sequences, max(1, longest // plan.text.seq_len))
    return make_batches(sequences[rank_slice(len(sequences))], plan.memory.batch_tokens)


def _open_streams(plan: Plan, samples: Samples, store: ActivationStore) -> Streams:
    if not samples.size:
        return Streams(None, None)
    examples = batch_examples(samples.examples[rank_slice(len(samples.examples))], plan.memory.batch_tokens)
    caching = store.free["device"] >= ROOM_FOR_CACHING * plan.memory.stored_bytes / get_world_size()
    quantized = Stream(plan.skeleton, [*_text_batches(plan, samples.sequences), *examples], plan.device, store, caching)
    return Streams(quantized, quantized.fork() if plan.method.track else None)


def _can_store(skeleton: Skeleton, prefix: str, fold: Fold) -> bool:
    """Not if it changes a weight that other blocks share, or that transformers builds from the stored ones."""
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
    structure = replace(structure, folds=tuple(fold for fold in structure.folds if _can_store(skeleton, prefix, fold)))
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
        original=clone_into_store(block, streams.original.store) if streams.original else None,
        original_stream=streams.original,
        file_histograms=file_histograms,
    )


def _restore(plan: Plan, index: int, block: nn.Module, work: Work) -> None:
    """Leave the block as solving it did."""
    for name, layer in work.restore_block(index, block, plan.layers.schemes).items():
        multiply_inputs_from_now_on(block.get_submodule(name), layer.input_gains)
        if plan.method.track:
            rounding = input_rounding(layer.scheme, layer.input_scale, layer.input_zero)
            round_inputs_from_now_on(block.get_submodule(name), rounding)


def _advance(job: BlockJob, is_last: bool, head_follows: bool) -> None:
    """Take the streams through the block, and free it before the next is loaded."""
    if job.stream and job.original and job.original_stream:
        if not is_last and job.original_stream.position == job.stream.position:  # or else its last pass took it on
            job.original_stream.advance(job.original)
        release(job.original)
    if job.stream and (head_follows or not is_last):
        job.stream.advance(job.block)
    release(job.block)

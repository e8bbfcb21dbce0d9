"""Streamed statistics against hooks on a whole stock model."""

import pytest
import torch
from transformers.models.llama.modeling_llama import LlamaMLP

import ptq
from ptq.calibrate import sensitivity
from ptq.calibrate.expert_inputs import observe_experts
from ptq.calibrate.hessian import gemm_dtype
from ptq.calibrate.observe import BlockRun, observe_hessians, observe_with_drift
from ptq.model.activation_store import ActivationStore
from ptq.model.block_copies import clone_block, clone_into_store
from ptq.model.call import BlockCall
from ptq.model.experts import Experts
from ptq.model.linears import block_linears, names_under
from ptq.model.loader import load_block, load_outside_blocks
from ptq.model.opening import open_source
from ptq.model.skeleton import build_skeleton
from ptq.model.stream import Stream, make_batches
from ptq.probing.tracer import BlockTracer
from ptq.sources.model_ref import ModelRef
from tests.tiny import gap, save_tiny, some_tokens, stock, tensors_in

CPU = torch.device("cpu")


def first_block(folder):
    skeleton = build_skeleton(open_source(ModelRef(folder)))
    load_outside_blocks(skeleton, CPU)
    block, layers = load_block(skeleton, 0, CPU), names_under(skeleton.prefix(0), block_linears(skeleton))
    return skeleton, block, BlockTracer(skeleton, CPU, False).trace_next(block, layers)


def inputs_of(model, rows, *names, block=0):
    seen = {name: [] for name in names}
    for name in names:
        module = model.model.layers[block].get_submodule(name)
        module.register_forward_pre_hook(lambda _, args, name=name: seen[name].append(args[0][0]))
    for row in rows:
        model(row[None])
    return [torch.cat(parts) for parts in seen.values()]


@pytest.mark.parametrize("batch_tokens", [1, 999])
def test_rows_of_any_length_are_counted_without_padding(batch_tokens, llama):
    rows = [some_tokens(1, length)[0] for length in (3, 9, 32, 9)]
    skeleton, block, structure = first_block(llama)
    group = structure.inputs[2]
    stats = observe_hessians(BlockRun(block, Stream(skeleton, make_batches(rows, batch_tokens), CPU)), [group])[group]
    (x,) = inputs_of(stock(llama), rows, "mlp.gate_proj")
    assert stats.tokens == 53
    assert gap(stats.hessian, x.T @ (x / x.square().mean(1, True))) < 1e-5


def test_drift_is_the_gap_to_the_original_stream_with_or_without_shortcuts(llama):
    skeleton, block, structure = first_block(llama)
    original, rows, changed = clone_block(block), list(some_tokens(4)), stock(llama)
    noise = torch.randn(128, 128) * 0.02
    block.self_attn.o_proj.weight += noise
    changed.model.layers[0].self_attn.o_proj.weight += noise
    (x, r), (x0, r0) = (
        inputs_of(m, rows, "mlp.down_proj", "post_attention_layernorm") for m in (changed, stock(llama))
    )
    weighted = x / r0.square().mean(1, True)
    expected = weighted.T @ ((x0 - x) @ block.mlp.down_proj.weight.T + r0 - r)

    streams, (down,) = [Stream(skeleton, make_batches(rows, 48), CPU) for _ in range(2)], structure.stages[3]
    runs, finished = [], (structure.finished_children(3), structure.finished_children(4))
    block.self_attn.q_proj.register_forward_hook(lambda *_: runs.append(1))
    for reach in (finished[0], finished[1]):
        stats = observe_with_drift(
            BlockRun(block, streams[0], finished[0]), BlockRun(original, streams[1], reach), [down], {}, {}
        )[down]
        assert gap(stats.drift.sum(0), expected) < 1e-4
        assert gap(stats.hessian, weighted.T @ x) < 1e-5
    assert len(runs) == 2  # once a batch: the second pass reuses the attention's output

    original.mlp.up_proj.register_forward_hook(lambda *_: runs.append(1))
    streams[1].advance(original)
    assert len(runs) == 2  # the original had finished already
    (wanted,) = inputs_of(stock(llama), rows, "input_layernorm", block=1)
    assert gap(torch.cat([call.hidden_states.flatten(0, 1) for call in streams[1].calls()]), wanted) < 1e-5


def test_gate_and_up_are_not_run_again_if_there_is_room(llama, tmp_path, quick, monkeypatch):
    def count_and_run(layer, x):
        runs[-1] += layer.out_features == 256 and len(x) > 2  # the tracer's batches are smaller
        return forward(layer, x)

    runs, forward = [], torch.nn.Linear.forward
    monkeypatch.setattr(torch.nn.Linear, "forward", count_and_run)
    for name, room in (("cached", 0), ("not cached", 10**12)):
        runs.append(0)
        monkeypatch.setattr("ptq.pipeline.block.ROOM_FOR_LAYER_OUTPUTS", room)
        ptq.quantize(llama, tmp_path / name, **quick)
    assert runs[0] < runs[1]
    cached, not_cached = (tensors_in(tmp_path / name) for name in ("cached", "not cached"))
    assert all(tensor.equal(not_cached[key]) for key, tensor in cached.items())


def test_a_module_that_runs_twice_is_never_cached(llama, monkeypatch):
    assert first_block(llama)[2].finished_layers(3) == ["mlp.gate_proj", "mlp.up_proj"]
    forward = LlamaMLP.forward
    monkeypatch.setattr(LlamaMLP, "forward", lambda mlp, x: torch.cat([forward(mlp, half) for half in x.chunk(2)]))
    structure = first_block(llama)[2]
    assert len(structure.stages) == 4
    assert structure.finished_layers(3) == []


@pytest.mark.parametrize("caching", [False, True])
def test_a_blocks_arguments_are_made_once_if_there_is_room(caching, llama):
    skeleton, block, _ = first_block(llama)
    stream, entries = Stream(skeleton, [some_tokens(4)], CPU, caching=caching), []
    skeleton.model.register_forward_pre_hook(lambda *_: entries.append(1))
    (first,), (second,) = stream.calls(), stream.calls()
    assert len(entries) == 2 - caching
    stream.advance(block)
    assert torch.equal(next(stream.calls()).hidden_states, first.run(block))
    assert torch.equal(first.hidden_states, second.hidden_states)


@pytest.mark.parametrize("extra", [{}, [], object(), torch.ones(64, 64)], ids=lambda extra: type(extra).__name__)
def test_arguments_that_may_change_or_are_large_are_made_anew(extra):
    hidden = torch.ones(1, 64, 64)
    assert BlockCall((hidden,), {"tables": (torch.ones(64), None)}).can_be_kept
    assert not BlockCall((hidden,), {"extra": extra}).can_be_kept


def test_sensitivity_is_sampled_from_much_text(llama, quick, tmp_path, monkeypatch):
    found = []
    for_all_batches = sensitivity._for_all_batches
    monkeypatch.setitem(sensitivity.ENOUGH_TOKENS, "cpu", 128)
    monkeypatch.setattr(sensitivity, "_for_all_batches", lambda *args: found.append(args) or for_all_batches(*args))
    monkeypatch.setattr("ptq.pipeline.loop.make_batches", lambda rows, _: [row[None] for row in rows])
    ptq.quantize(llama, tmp_path, **quick | {"samples": 8})
    measured, batches = found[0]
    assert list(measured) == [0, 2, 4, 6]
    filled = for_all_batches(measured, batches)
    assert filled[2] is measured[2]
    torch.testing.assert_close(filled[1], sum(measured.values()) / 4)


@pytest.mark.parametrize(("capability", "expected"), [((7, 5), torch.float32), ((8, 0), torch.bfloat16)])
def test_hessians_are_summed_in_a_dtype_that_the_gpu_has(capability, expected, monkeypatch):
    monkeypatch.setattr("ptq.calibrate.hessian.capability", lambda _: capability)
    assert {gemm_dtype(dtype, torch.device("cuda")) for dtype in (torch.float16, torch.bfloat16)} == {expected}


def test_experts_are_observed_in_parts_beside_the_original_on_the_same_routes(moe, tmp_path):
    skeleton, block, structure = first_block(moe)
    original = clone_into_store(block, ActivationStore(0, 0, tmp_path))
    rows, changed, unchanged = list(some_tokens(4)), stock(moe), stock(moe)
    noise = torch.randn_like(block.self_attn.o_proj.weight) * 0.02
    block.self_attn.o_proj.weight += noise
    changed.model.layers[0].self_attn.o_proj.weight += noise
    (x,), (x0,) = (inputs_of(model, rows, "mlp") for model in (changed, unchanged))
    plain = unchanged.model.layers[0].mlp
    choices = plain.gate(x)[2]

    streams = [Stream(skeleton, make_batches(rows, 48), CPU) for _ in range(2)]
    stage = structure.stages[-1]
    parts = [range(1), range(1, len(stage))]
    found = list(observe_experts(BlockRun(block, streams[0]), BlockRun(original, streams[1]), stage, parts, {}, None))
    assert [len(part) for part in found] == [1, len(stage) - 1]
    for index, stats in enumerate([*found[0].values(), *found[1].values()]):
        chosen = (choices == index).any(1)
        inner, inner0 = (
            plain.experts._apply_gate(each[chosen] @ plain.experts.gate_up_proj[index].T) for each in (x, x0)
        )
        weighted = inner / inner0.square().mean(1, True)
        assert stats.tokens == chosen.sum()
        assert gap(stats.hessian, weighted.T @ inner) < 1e-4
        assert gap(stats.drift.sum(0), weighted.T @ (inner0 - inner) @ plain.experts.down_proj[index].T) < 1e-3


@pytest.mark.parametrize("method", ["gptq", "auto"])
def test_experts_lose_no_more_one_at_a_time(method, moe, tmp_path, quick, monkeypatch):
    settings = quick | {"samples": 48, "validate": True, "method": method}
    together = ptq.quantize(moe, tmp_path / "together", **settings)
    monkeypatch.setattr("ptq.planning.memory.EXPERT_STATISTICS_SHARE", 0)
    apart = ptq.quantize(moe, tmp_path / "apart", **settings)
    assert apart["validation"]["kl"] < 1.15 * together["validation"]["kl"]
    if method == "gptq":
        assert apart["validation"]["kl"] == pytest.approx(together["validation"]["kl"], rel=0.02)


@pytest.mark.parametrize("family", ["deepseek_v3", "qwen2_moe"])
def test_a_shared_expert_is_observed_without_running_the_others(family, tmp_path, quick, monkeypatch):
    model = save_tiny(tmp_path / "model", family, num_hidden_layers=3)  # so that one with experts feeds another
    calls = []
    forward = Experts.forward
    monkeypatch.setattr(Experts, "forward", lambda self, x, *rest: calls.append(len(x)) or forward(self, x, *rest))
    ptq.quantize(model, tmp_path / "bypassed", **quick)
    tokens_if_bypassed = sum(calls)
    calls.clear()
    monkeypatch.setattr("ptq.probing.tracer._bypassed_experts", lambda *_: ())
    ptq.quantize(model, tmp_path / "run", **quick)
    bypassed, run = (tensors_in(tmp_path / name) for name in ("bypassed", "run"))
    assert all(tensor.equal(run[key]) for key, tensor in bypassed.items())
    if family == "deepseek_v3":  # the other runs its shared expert first
        assert tokens_if_bypassed < sum(calls)

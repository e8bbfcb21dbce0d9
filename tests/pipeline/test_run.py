"""Whole runs on tiny models: what is written, what is kept, and what is refused."""

import json
import weakref

import pytest
import torch
from safetensors.torch import load_file, save_file

import ptq
from ptq.export.compressed_tensors import CompressedTensors
from ptq.export.output_folder import staged_output
from ptq.methods.rounding import EMPTY_HESSIAN
from ptq.pipeline import loop
from tests.tiny import contents, gap, logits, save_tiny, some_tokens, stock, tensors_in, tiny_model


@pytest.mark.slow
def test_better_methods_lose_less(llama, tmp_path, quick):
    settings = quick | {"samples": 128, "validate": True, "bits": 3}
    runs = {
        "rtn": {"method": "rtn"},
        "awq": {"method": "awq"},
        "classic": {"method": "gptq", "track": False},
        "auto": {},
    }
    kl = {
        name: ptq.quantize(
            llama, tmp_path / name, **more, **settings | {"eval_dataset": quick["dataset"] + ",column=text"}
        )
        for name, more in runs.items()
    }
    kl = {name: result["validation"]["kl"] for name, result in kl.items()}
    assert kl["auto"] < kl["classic"] < kl["awq"] < kl["rtn"]


def test_a_run_repeats_to_the_byte_and_loses_nothing(tmp_path, quick):
    source = save_tiny(tmp_path / "in", dtype=torch.bfloat16)
    extra = {"unused.weight": torch.randn(3)}
    save_file(load_file(source / "model.safetensors") | extra, source / "model.safetensors")
    (source / "additional_chat_templates").mkdir()
    (source / "additional_chat_templates" / "tools.jinja").write_text("tools")
    before = contents(source)
    for name in ("a", "b"):
        ptq.quantize(source, tmp_path / name, **quick | {"dataset": "self"})
    written = contents(tmp_path / "a")
    assert written == contents(tmp_path / "b")
    assert contents(source) == before
    assert all(written[path] == data for path, data in before.items() if path.stem not in ("model", "config"))
    old, new = tensors_in(source), tensors_in(tmp_path / "a")
    assert all(key in new or f"{key}_packed" in new for key in old)
    assert torch.equal(old["unused.weight"], new["unused.weight"])
    assert {tensor.dtype for tensor in new.values()} == {torch.bfloat16, torch.int32, torch.int64, torch.float32}


def test_blocks_are_released_as_the_run_goes(tmp_path, quick, monkeypatch):
    seen, alive, solve = [], [], loop.solve_block

    def counting(job, config):
        seen.append(weakref.ref(job.block.mlp.down_proj.weight))
        alive.append(sum(reference() is not None for reference in seen))
        assert all(parameter.is_meta for block in job.stream.blocks for parameter in block.parameters())
        return solve(job, config)

    monkeypatch.setattr(loop, "solve_block", counting)
    ptq.quantize(save_tiny(tmp_path / "in", num_hidden_layers=5), tmp_path / "out", **quick)
    assert alive == [1] * 5


def test_sharded_and_pickled_sources_give_the_same_tensors(llama, tmp_path, quick):
    model = tiny_model()
    model.save_pretrained(tmp_path / "sharded", max_shard_size="200KB")
    model.config.save_pretrained(tmp_path / "pickled")
    torch.save(model.state_dict(), tmp_path / "pickled" / "pytorch_model.bin")
    results = []
    for index, source in enumerate((llama, tmp_path / "sharded", tmp_path / "pickled")):
        ptq.quantize(source, tmp_path / str(index), method="rtn", validate=False)
        results.append(tensors_in(tmp_path / str(index)))
    torch.testing.assert_close(results[1:], results[:1] * 2, rtol=0, atol=0)


def test_a_loaded_model_stays_packed_and_generates_as_stock_does(llama, tmp_path, quick):
    pytest.importorskip("compressed_tensors")
    ptq.quantize(llama, tmp_path, **quick)
    model, prompt = ptq.load(tmp_path, device="cpu"), torch.tensor([[1, 7, 9]])
    assert sum(tensor.nbytes for tensor in model.model.layers[0].mlp.state_dict().values()) < 3 * 128 * 256 * 0.6
    assert torch.equal(model.generate(prompt, max_new_tokens=8), stock(tmp_path).generate(prompt, max_new_tokens=8))
    with pytest.raises(ptq.PtqError, match="Copy its folder"):
        model.save_pretrained(tmp_path / "again")


def test_an_output_is_replaced_only_on_request_and_only_when_the_new_one_is_whole(llama, tmp_path, quick, monkeypatch):
    ptq.quantize(llama, tmp_path, method="rtn", **quick)
    before = tensors_in(tmp_path)
    with pytest.raises(ptq.PtqError, match="--overwrite"):
        ptq.quantize(llama, tmp_path, **quick)
    with pytest.raises(ptq.PtqError, match="never changes"):
        ptq.quantize(llama, llama, overwrite=True, **quick)
    with staged_output(tmp_path / "busy", overwrite=False), pytest.raises(ptq.PtqError, match="Another run"):
        ptq.quantize(llama, tmp_path / "busy", **quick)
    with monkeypatch.context() as patch:
        patch.setattr(CompressedTensors, "write", lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            ptq.quantize(llama, tmp_path, method="rtn", bits=8, overwrite=True, **quick)
    torch.testing.assert_close(tensors_in(tmp_path), before)
    ptq.quantize(llama, tmp_path, method="fp8", overwrite=True, **quick)
    assert not any("packed" in key for key in tensors_in(tmp_path))


def test_dead_channels_stay_finite_and_an_empty_hessian_is_reported(tmp_path, quick):
    model = tiny_model()
    first, second = model.model.layers
    first.mlp.gate_proj.weight[:, :32] = first.mlp.up_proj.weight[:, :32] = first.post_attention_layernorm.weight[
        40
    ] = 0
    second.post_attention_layernorm.weight.zero_()
    source = save_tiny(tmp_path / "in", model=model)
    for method in ("awq", "auto"):
        result = ptq.quantize(source, tmp_path / method, method=method, bits=8, group_size=32, **quick)
        assert gap(logits(ptq.load(tmp_path / method, device="cpu")), logits(model)) < 0.05
    assert result["fallbacks"][EMPTY_HESSIAN] == [f"model.layers.1.mlp.{part}_proj" for part in ("gate", "up", "down")]


def test_one_repeated_token_without_damping_is_damped_by_name(llama, tmp_path, quick):
    (tmp_path / "same.jsonl").write_text(str([7] * 8))
    result = ptq.quantize(
        llama, tmp_path / "out", method="gptq", damp=0, **quick | {"dataset": tmp_path / "same.jsonl"}
    )
    assert sum(len(names) for what, names in result["fallbacks"].items() if "singular" in what) == 14
    assert logits(ptq.load(tmp_path / "out", device="cpu")).isfinite().all()


def test_static_ranges_are_those_of_a_plain_forward_pass(tmp_path, quick):
    model, tokens, peaks = tiny_model(num_hidden_layers=4, use_cache=True), some_tokens(4, 32), []
    (tmp_path / "ids.jsonl").write_text("\n".join(map(str, tokens.tolist())))
    settings = {"method": "gptq", "activations": "int8", "static": True, "calibrator": "minmax"}
    ptq.quantize(
        save_tiny(tmp_path / "in", model=model),
        tmp_path / "out",
        **settings,
        **quick | {"dataset": tmp_path / "ids.jsonl"},
    )
    for block in model.model.layers:
        block.self_attn.o_proj.register_forward_pre_hook(lambda _, args: peaks.append(args[0].abs().max().item()))
    model(tokens)
    scales = [tensors_in(tmp_path / "out")[f"model.layers.{i}.self_attn.o_proj.input_scale"].item() for i in range(4)]
    assert [127.5 * scale for scale in scales] == pytest.approx(peaks, rel=0.03)


@pytest.mark.parametrize("settings", [{}, {"method": "awq"}, {"method": "fp8", "static": True}], ids=str)
def test_values_that_are_not_finite_stop_the_run_by_name(settings, tmp_path, quick):
    model = tiny_model()
    model.model.embed_tokens.weight[5] = torch.inf
    with pytest.raises(ptq.PtqError, match=r"input of model.layers.0.self_attn.q_proj is not finite"):
        ptq.quantize(save_tiny(tmp_path / "in", model=model), tmp_path / "out", **settings, **quick)
    assert not (tmp_path / "out" / "config.json").exists()


def test_a_model_that_overflows_float16_works_in_its_own_dtype(tmp_path, quick):
    model = tiny_model(dtype=torch.bfloat16)
    for parameter in model.model.layers[0].mlp.parameters():
        parameter *= 300
    source = save_tiny(tmp_path / "in", model=model)
    assert ptq.quantize(source, tmp_path / "out", **quick | {"validate": True})["validation"]["kl"] < 1
    assert json.loads((tmp_path / "out" / "config.json").read_text())["dtype"] == "bfloat16"
    with pytest.raises(ptq.PtqError, match=r"layers.0.mlp.down_proj is not finite in float16. Use --dtype bfloat16"):
        ptq.quantize(source, tmp_path / "half", dtype="float16", **quick)


@pytest.mark.parametrize(
    "settings",
    [{}, {"method": "gptq", "track": False}, {"method": "awq"}, {"method": "int8"}, {"method": "fp8", "static": True}],
    ids=str,
)
def test_experts_without_tokens(settings, tmp_path, quick):
    source = save_tiny(tmp_path / "in", "qwen3_moe", num_experts=16, num_experts_per_tok=1, num_hidden_layers=1)
    result = ptq.quantize(source, tmp_path / "out", **settings, **quick | {"samples": 1, "seq_len": 4})
    assert result["layers"] == 4 + 16 * 3
    if settings.get("method") == "fp8":  # which needs ranges alone, and every expert must still have one
        scales = [x for key, x in tensors_in(tmp_path / "out").items() if key.endswith("input_scale")]
        assert len(scales) == result["layers"]
        assert all(0 < scale < 1 for scale in scales)
    else:
        assert sum(result["expert_tokens"]["model.layers.0.mlp.experts"]) == 4
    assert "model.layers.0.mlp.gate.weight" in tensors_in(tmp_path / "out")
    assert gap(logits(ptq.load(tmp_path / "out", device="cpu")), logits(stock(source))) < 0.7


def damaged(change):
    def prepare(folder):
        change(save_tiny(folder))
        return folder

    return prepare


def index_that_points_outside(folder):
    (folder / "model.safetensors").rename(folder.parent / "b")
    (folder / "model.safetensors.index.json").write_text('{"weight_map": {"a": "../b"}}')


def edit_config(**changes):
    def edit(folder):
        (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | changes))

    return damaged(edit)


@pytest.mark.parametrize(
    ("prepare", "message"),
    [
        (
            damaged(lambda f: (f / "model.safetensors").write_bytes((f / "model.safetensors").read_bytes()[:9999])),
            "truncated",
        ),
        (damaged(lambda f: (f / "model.safetensors").unlink()), "has no weights"),
        (damaged(lambda f: (f / "config.json").write_text("{")), "not valid JSON"),
        (damaged(lambda f: [path.unlink() for path in f.glob("tokenizer*")]), "tokenizer"),
        (damaged(index_that_points_outside), "outside"),
        (edit_config(num_hidden_layers=3), "no tensor for model.layers.2"),
        (edit_config(intermediate_size=128), "does not match its config"),
        (edit_config(model_type="unheard_of"), "Upgrade transformers"),
        (edit_config(quantization_config={"quant_method": "gptq"}), "already quantized"),
    ],
)
def test_a_bad_source_is_refused_by_its_cause(prepare, message, tmp_path, quick):
    with pytest.raises(ptq.PtqError, match=message):
        ptq.quantize(prepare(tmp_path / "in"), tmp_path / "out", **quick)
    assert not (tmp_path / "out").exists()


@pytest.mark.gpu
def test_a_gpu_finds_the_same_folds_and_repeats_to_the_byte(tmp_path, quick):
    source = save_tiny(tmp_path / "in", dtype=torch.bfloat16)
    for name in ("a", "b"):
        result = ptq.quantize(source, tmp_path / name, **quick | {"device": "cuda", "seq_len": 256})
    assert not [what for what in result["fallbacks"] if "nothing ahead" in what or "differentiated" in what]
    assert contents(tmp_path / "a") == contents(tmp_path / "b")

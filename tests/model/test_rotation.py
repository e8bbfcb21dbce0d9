from concurrent.futures import ThreadPoolExecutor, wait

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AttentionInterface, AutoConfig, AutoModelForSequenceClassification

import ptq
from ptq.methods.learned_rotation import learn_rotations, unit_vectors
from ptq.model.activation_store import ActivationStore
from ptq.model.loader import load_whole_model
from ptq.model.opening import open_source
from ptq.model.skeleton import build_skeleton, with_untied_head
from ptq.model.stacked_experts import with_experts_split
from ptq.pipeline import loop
from ptq.pipeline.rotation_learning import with_learned_rotation
from ptq.pipeline.work import Work
from ptq.planning.plan import make_plan
from ptq.probing.rotation_search import NotRotatableError, find_rotation
from ptq.sources.model_ref import ModelRef
from ptq.sources.rotated import COLUMNS, STREAM, Rotate, RotatedSource, apply_steps_, rotate
from ptq.util.torch_modes import exact_matmuls, float32_matmul_precision
from tests.tiny import BASE, FAMILIES, gap, logits, save_tiny, stock, tensors_in, tiny_model

CPU = torch.device("cpu")
WITH_VALUES = ("llama", "mistral", "qwen2", "qwen3", "gemma", "phi3", "granite", "mixtral", "qwen2_moe", "qwen3_moe")
ROTATABLE = (*WITH_VALUES, "glm4_moe", "deepseek_v3", "qwen3_next", "gpt_oss", "granitemoe", "llama4_text")


def untied(folder):
    return with_untied_head(with_experts_split(build_skeleton(open_source(ModelRef(folder)))))


def rotation_of(folder):
    return find_rotation(untied(folder))


def rotated_model(folder):
    return load_whole_model(build_skeleton(RotatedSource(untied(folder).source, rotation_of(folder), CPU)), CPU)


@pytest.mark.parametrize("size", [1, 2, 7, 96, 576])
def test_the_matrix_is_orthogonal_and_has_no_large_entry(size):
    matrix = rotate(torch.eye(size))
    torch.testing.assert_close(matrix @ matrix.T, torch.eye(size), atol=1e-5, rtol=0)
    assert matrix.abs().max() <= (2 / size) ** 0.5 + 1e-6


@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_keeps_its_logits_or_is_left_alone(family, tmp_path):
    source = save_tiny(tmp_path, family)
    if family not in ROTATABLE:
        with pytest.raises(NotRotatableError):
            rotation_of(source)
        return
    rotated, original = rotated_model(source), stock(source)
    assert gap(logits(rotated), logits(original)) < 1e-4
    assert gap(rotated.get_input_embeddings().weight, original.get_input_embeddings().weight) > 1
    sizes = {step.size for steps in rotation_of(source).values() for step in steps if isinstance(step, Rotate)}
    assert family not in WITH_VALUES or sizes == {128, 32}


def test_a_classifiers_head_is_rotated_too(tmp_path):
    model = AutoModelForSequenceClassification.from_config(AutoConfig.for_model("llama", **BASE)).eval()
    model.model.norm.weight.uniform_(0.5, 2)
    assert gap(logits(rotated_model(save_tiny(tmp_path, model=model))), logits(model)) < 1e-4


@pytest.mark.parametrize(
    ("family", "settings", "is_rotated"),
    [
        ("llama", {}, True),
        ("llama", {"method": "int8", "static": True}, True),
        ("llama", {"rotate": False}, False),
        ("llama", {"method": "gptq"}, False),
        ("llama", {"weights": "nvfp4", "activations": "nvfp4"}, False),
        ("llama", {"weights": "ternary"}, False),
        ("qwen3", {}, False),  # whose head is tied
    ],
    ids=str,
)
def test_it_is_a_default_only_where_it_helps_and_is_free(family, settings, is_rotated, tmp_path, quick):
    plan = ptq.quantize(save_tiny(tmp_path / "in", family), tmp_path / "out", dry_run=True, **quick | settings)
    assert ("rotation" in plan["method"]) == is_rotated


def test_forcing_it_unties_the_head_and_stock_transformers_agrees(tmp_path, quick):
    source = save_tiny(tmp_path / "in", "qwen3")
    settings = quick | {"rotate": True, "bits": 8, "validate": True}
    plan = ptq.quantize(source, tmp_path / "out", dry_run=True, **settings)
    result = ptq.quantize(source, tmp_path / "out", **settings)
    assert "unties the head, a second matrix of 0.1 MB" in str(result["notes"])
    assert result["tensor_bytes"] == plan["tensor_bytes"]
    assert 0 < result["validation"]["kl"] < 1e-3
    assert gap(logits(stock(tmp_path / "out")), logits(stock(source))) < 0.03
    assert "speculative drafts" in (tmp_path / "out" / "README.md").read_text()
    ptq.quantize(source, tmp_path / "again", tmp_path / "out" / "ptq.json")
    assert tensors_in(tmp_path / "again").keys() == tensors_in(tmp_path / "out").keys()
    assert all(x.equal(tensors_in(tmp_path / "out")[key]) for key, x in tensors_in(tmp_path / "again").items())


def test_an_unused_layer_on_the_stream_rules_it_out(tmp_path, quick):
    source = save_tiny(tmp_path / "in")
    tensors = load_file(source / "model.safetensors") | {"mtp.fc.weight": torch.ones(128, 256)}
    save_file({key: x.clone() for key, x in tensors.items()}, source / "model.safetensors")
    notes = ptq.quantize(source, tmp_path / "out", dry_run=True, **quick)["notes"]
    assert "The model is not rotated, since mtp.fc.weight may read or write the residual stream too." in notes
    with pytest.raises(ptq.PtqError, match=r"cannot be rotated, since mtp\.fc\.weight"):
        ptq.quantize(source, tmp_path / "out", rotate=True, **quick)


@pytest.mark.parametrize("module", ["mlp.up_proj", "self_attn.v_proj", "post_attention_layernorm"])
def test_a_damaged_weight_is_named_and_not_those_that_it_would_spread_to(module, tmp_path, quick):
    model = tiny_model()
    model.model.layers[1].get_submodule(module).weight.data.view(-1)[3] = torch.nan
    source = save_tiny(tmp_path / "in", model=model)
    with pytest.raises(ptq.PtqError, match=rf"^model\.layers\.1\.{module}\.weight holds inf or NaN"):
        ptq.quantize(source, tmp_path / "out", **quick | {"method": "auto", "rotate": True})


def test_a_calibration_file_rules_it_out(llama, tmp_path, quick):
    text = {key: quick[key] for key in ("dataset", "samples", "seq_len", "device")}
    settings = {"method": "int8", "static": True, "validate": False, "device": "cpu"}
    settings["calibration"] = ptq.calibrate.collect(llama, tmp_path / "ranges.safetensors", **text)["output"]
    assert "rotation" not in ptq.quantize(llama, tmp_path / "out", dry_run=True, **settings)["method"]
    with pytest.raises(ptq.PtqError, match="--calibration describes the original's channels"):
        ptq.quantize(llama, tmp_path / "out", rotate=True, **settings)


def test_it_spreads_the_outliers_that_spoil_static_activations(tmp_path, quick):
    model = tiny_model()
    model.model.embed_tokens.weight[:128, 5] *= 40
    model.model.embed_tokens.weight[128:, 9] *= 40
    source = save_tiny(tmp_path / "in", model=model)
    settings = quick | {"method": "gptq", "activations": "int8", "static": True, "validate": True, "overwrite": True}
    plain, rotated = (ptq.quantize(source, tmp_path / "out", rotate=each, **settings) for each in (False, True))
    assert rotated["validation"]["kl"] < 0.7 * plain["validation"]["kl"]


@pytest.mark.parametrize(("method", "fits"), [("gptq", True), ("awq", False), ("auto", False)])
def test_which_methods_an_adapter_for_the_original_still_fits(method, fits, llama, tmp_path, quick):
    def adapted_logits(model):
        generator = torch.Generator().manual_seed(0)
        for name, layer in model.named_modules():
            if name.endswith("_proj"):
                down = torch.randn(layer.in_features, 4, generator=generator) / 8
                up = torch.randn(4, layer.out_features, generator=generator) / 8
                layer.register_forward_hook(lambda _, args, y, down=down, up=up: y + args[0] @ down @ up)
        return logits(model)

    ptq.quantize(llama, tmp_path, method=method, bits=8, **quick)
    assert (gap(adapted_logits(ptq.load(tmp_path, device="cpu")), adapted_logits(stock(llama))) < 0.03) == fits
    assert ("LoRA" not in (tmp_path / "README.md").read_text()) == fits


def test_learning_finds_light_tails_that_a_random_rotation_hides():
    signs = torch.randint(2, (3, 4000, 16)) * 2.0 - 1
    vectors = unit_vectors(signs @ torch.linalg.qr(torch.randn(3, 16, 16)).Q)
    assert vectors.float().pow(4).mean((1, 2)).min() > 2.5
    matrices = learn_rotations([part.clone for part in vectors.chunk(5, 1)], 120, torch.float32)
    torch.testing.assert_close(matrices @ matrices.mT, torch.eye(16).expand(3, -1, -1), atol=1e-5, rtol=0)
    assert (vectors.float() @ matrices).pow(4).mean((1, 2)).max() < 1.05


def test_a_head_of_zeros_is_not_turned():
    vectors = unit_vectors(torch.zeros(1, 40, 16))
    assert learn_rotations([vectors.clone], 5, torch.float32).equal(torch.eye(16)[None])


@pytest.mark.parametrize("family", ["llama", "phi3"])
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_each_head_learns_light_tails_of_its_own(family, device, tmp_path):
    source = save_tiny(tmp_path, family)
    plan = make_plan(ModelRef(source), ptq.Recipe(device=device), {})
    learned = with_learned_rotation(plan, ActivationStore(), Work(tmp_path, plan.skeleton, plan.device)).skeleton.source
    model = load_whole_model(build_skeleton(learned), CPU)
    assert gap(logits(model), logits(stock(source))) < 1e-4

    def fourth_moments(source):
        layers = load_whole_model(build_skeleton(source), CPU).model.layers
        by_head = torch.stack([layer.self_attn.o_proj.weight for layer in layers]).unflatten(2, (-1, 32))
        return unit_vectors(by_head).float().pow(4).mean((1, 3))

    with_random_heads = learned.with_learned({STREAM: learned.learned[STREAM]})
    assert (fourth_moments(learned) < 0.98 * fourth_moments(with_random_heads)).all()


def test_heads_are_left_alone_if_a_block_takes_the_values_of_another(llama, monkeypatch):
    def attend(module, query, key, value, *args, **kwargs):
        if module.layer_idx == 0:
            first_values[:] = [value]
        return sdpa(module, query, key, value + first_values[0], *args, **kwargs)

    first_values, sdpa = [], AttentionInterface()["sdpa"]
    monkeypatch.setitem(AttentionInterface._global_mapping, "sdpa", attend)
    assert {step.name for steps in rotation_of(llama).values() for step in steps if isinstance(step, Rotate)} == {
        STREAM
    }


@pytest.mark.parametrize("family", ["llama", "qwen3_moe", "deepseek_v3", "gpt_oss"])
def test_a_learned_rotation_keeps_the_logits(family, tmp_path):
    source = save_tiny(tmp_path, family)
    rotation = rotation_of(source)
    steps = [step for steps in rotation.values() for step in steps if isinstance(step, Rotate)]
    matrices = {step.name: torch.linalg.qr(torch.randn(step.matrix_count, step.size, step.size)).Q for step in steps}
    matrix = matrices[STREAM][0]
    learned = RotatedSource(untied(source).source, rotation, CPU, matrices)
    model = load_whole_model(build_skeleton(learned), CPU)
    assert gap(logits(model), logits(stock(source))) < 1e-4
    assert gap(model.model.embed_tokens.weight, rotated_model(source).model.embed_tokens.weight @ matrix) < 1e-5


@pytest.mark.parametrize("is_lost", [False, True])
def test_a_resumed_run_never_mixes_two_rotations(is_lost, llama, tmp_path, quick, monkeypatch):
    def stop_at_the_second(job, config):
        if job.prefix.endswith(".1."):
            raise KeyboardInterrupt
        return solve_block(job, config)

    solve_block, settings = loop.solve_block, quick | {"bits": 6, "dtype": "float32"}
    monkeypatch.setattr(loop, "solve_block", stop_at_the_second)
    with pytest.raises(KeyboardInterrupt):
        ptq.quantize(llama, tmp_path, **settings)
    monkeypatch.setattr(loop, "solve_block", solve_block)
    if is_lost:
        next(tmp_path.glob("*/.rotations.safetensors")).write_bytes(b"damaged")
    monkeypatch.setattr("ptq.methods.learned_rotation.ANGLE", 0.5)  # as another processor would end elsewhere
    assert "a learned rotation" in ptq.quantize(llama, tmp_path, **settings)["method"]
    assert gap(logits(stock(tmp_path)), logits(stock(llama))) < 0.1


def test_a_block_that_is_read_ahead_is_rotated_at_the_runs_precision(monkeypatch):
    """Or else its bytes would depend on whether the main thread happens to be tracing."""
    seen, einsum = [], torch.einsum

    def watched(*arguments):
        seen.append(torch.backends.cuda.matmul.fp32_precision)
        return einsum(*arguments)

    monkeypatch.setattr(torch, "einsum", watched)
    arguments = (torch.randn(1, 8, 8), [Rotate(COLUMNS, 8)], None, {STREAM: torch.eye(8)[None]})
    with float32_matmul_precision("tf32"), ThreadPoolExecutor(1) as reader:
        with exact_matmuls():
            rotated = reader.submit(apply_steps_, *arguments)
            wait([rotated], timeout=0.2)
        rotated.result()
    assert seen == ["tf32"]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_experts_are_rotated_together_as_each_would_be_alone(device, tmp_path, monkeypatch):
    monkeypatch.setattr("ptq.sources.rotated.VALUES_AT_ONCE", 3000)
    skeleton = build_skeleton(open_source(ModelRef(save_tiny(tmp_path, "qwen3_moe", tie_word_embeddings=False))))
    source = RotatedSource(skeleton.source, find_rotation(skeleton), torch.device(device))
    together = source.read(source.headers)
    assert sum(".experts." in key for key in source.rotation) > 8
    for key in source.headers:
        torch.testing.assert_close(together[key], source.read([key])[key])

"""`ptq calibrate`, and quantizing from its file."""

import json

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import ptq
from ptq.data.dataset import open_dataset
from ptq.data.drawing import draw_sequences
from ptq.data.encoding import Encoder
from tests.tiny import gap, save_tiny, stock, tensors_in, tiny_model, tiny_tokenizer

DOWN = "model.layers.1.mlp.down_proj"
NO_TEXT = {"validate": False, "device": "cpu"}


@pytest.fixture(scope="module")
def calibrated(llama, text, tmp_path_factory):
    folder = tmp_path_factory.mktemp("survey")
    data = {"dataset": text, "samples": 8, "seq_len": 32, "device": "cpu"}
    return ptq.calibrate.collect(
        llama, folder / "c.safetensors", method="percentile", percentile=99, plot=folder / "c.svg", **data
    )


@pytest.fixture(scope="module")
def rows(text):
    return torch.stack(draw_sequences(open_dataset(text), Encoder(tiny_tokenizer()), 8, 0, 32, 0)[0])


@pytest.fixture(scope="module")
def down_input(llama, rows):
    model, seen = stock(llama), []
    model.get_submodule(DOWN).register_forward_pre_hook(lambda _, args: seen.append(args[0].detach().flatten(0, 1)))
    model(rows)
    return seen[0]


def test_the_table_describes_a_plain_forward_pass(calibrated, down_input):
    ratios = [layer["snr_db"] for layer in calibrated["layers"]]
    assert len(ratios) == 8
    assert ratios == sorted(ratios)
    (row,) = (layer for layer in calibrated["layers"] if layer["layers"] == [DOWN])
    x, peaks = down_input, down_input.abs().amax(0)
    noise = torch.fake_quantize_per_tensor_affine(x, row["threshold"] / 127.5, 0, -128, 127) - x
    assert (row["min"], row["max"]) == pytest.approx((x.min().item(), x.max().item()), rel=1e-4)
    assert row["clipped"] == pytest.approx(0.01, abs=3e-4)
    assert row["snr_db"] == pytest.approx(20 * (x.norm() / noise.norm()).log10().item(), abs=0.1)
    assert row["outlier_ratio"] == pytest.approx((peaks.max() / peaks.median()).item(), rel=1e-3)
    torch.testing.assert_close(load_file(calibrated["output"])[f"{DOWN}/high"], x.amax(0), atol=1e-4, rtol=1e-4)
    with open(calibrated["output"].replace(".safetensors", ".svg")) as plot:
        assert DOWN in plot.read()


@pytest.mark.parametrize(("calibrator", "quantile"), [(None, 0.99), ("minmax", 1.0)])
def test_the_file_gives_scales_with_no_text(calibrator, quantile, calibrated, down_input, llama, tmp_path):
    result = ptq.quantize(
        llama, tmp_path, method="fp8", static=True, kv_cache="fp8", calibration=calibrated["output"],
        calibrator=calibrator, **NO_TEXT,
    )  # fmt: skip
    tensors = tensors_in(tmp_path)
    assert result["calibration_tokens"] == 0
    assert 448 * tensors[f"{DOWN}.input_scale"].item() == pytest.approx(
        down_input.abs().quantile(quantile).item(), rel=0.01
    )
    assert "model.layers.1.self_attn.k_scale" in tensors


def test_static_scales_describe_the_smoothed_activations(calibrated, rows, down_input, llama, tmp_path):
    settings = {"method": "int8", "static": True, "calibration": calibrated["output"], **NO_TEXT}
    ptq.quantize(llama, tmp_path / "smooth", calibrator="minmax", **settings)
    tensors, weight = tensors_in(tmp_path / "smooth"), tensors_in(llama)[f"{DOWN}.weight"]
    scales = (tensors[f"{DOWN}.weight"] * tensors[f"{DOWN}.weight_scale"]).norm(dim=0) / weight.norm(dim=0)
    assert scales.max() > 1.5 * scales.min()
    peak = (down_input / scales).abs().max().item()
    assert 127.5 * tensors[f"{DOWN}.input_scale"].item() == pytest.approx(peak, rel=0.02)
    ptq.quantize(llama, tmp_path / "rough", calibrator="minmax", **settings | {"method": "rtn", "activations": "int8"})
    models = (ptq.load(tmp_path / name, device="cpu") for name in ("smooth", "rough"))
    smooth, rough = (gap(model(rows).logits, stock(llama)(rows).logits) for model in models)
    assert smooth < rough
    assert any("Nothing is smoothed" in note for note in ptq.quantize(llama, tmp_path / "plain", **settings)["notes"])


def test_other_files_are_refused(calibrated, llama, tmp_path):
    tuned = tiny_model()
    tuned.model.layers[1].mlp.up_proj.weight *= 1.01
    save_file({}, tmp_path / "future", {"ptq-calibration": json.dumps({"version": 2})})
    for model, path, message in (
        (save_tiny(tmp_path / "tuned", model=tuned), calibrated["output"], "measured on other weights"),
        (llama, llama / "model.safetensors", "not a calibration file"),
        (llama, tmp_path / "future", "Upgrade ptq"),
    ):
        with pytest.raises(ptq.PtqError, match=message):
            ptq.quantize(model, tmp_path / "out", method="fp8", static=True, calibration=path, **NO_TEXT)
    with pytest.raises(ptq.PtqError, match="--overwrite"):
        ptq.calibrate.collect(llama, calibrated["output"])


@pytest.mark.parametrize("has_checksum", [True, False])
def test_a_file_of_zeros_is_refused(has_checksum, calibrated, llama, tmp_path):
    with safe_open(calibrated["output"], "pt") as file:
        metadata = {key: value for key, value in file.metadata().items() if has_checksum or "checksum" not in key}
    zeros = {key: torch.zeros_like(value) for key, value in load_file(calibrated["output"]).items()}
    save_file(zeros, tmp_path / "zeros", metadata)
    with pytest.raises(ptq.PtqError, match="is damaged"):
        ptq.quantize(llama, tmp_path / "out", method="fp8", static=True, calibration=tmp_path / "zeros", **NO_TEXT)


def test_the_cache_scale_covers_the_values_after_smoothing(rows, text, tmp_path):
    model = tiny_model()
    model.model.layers[0].self_attn.o_proj.weight[:, 5] *= 30
    source = save_tiny(tmp_path / "in", model=model)
    ptq.calibrate.collect(source, tmp_path / "ranges", dataset=text, samples=8, seq_len=32, device="cpu")
    ptq.quantize(source, tmp_path / "out", method="int8", kv_cache="fp8", calibration=tmp_path / "ranges", **NO_TEXT)
    quantized, peaks = ptq.load(tmp_path / "out", device="cpu"), []
    attention = quantized.model.layers[0].self_attn
    attention.v_proj.register_forward_hook(lambda *call: peaks.append(call[-1].abs().max()))
    quantized(rows)
    assert 448 * attention.v_scale > 0.95 * max(peaks)

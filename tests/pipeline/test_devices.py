import threading
import time

import pytest
import torch

import ptq
from ptq.kernels import compiler, gpu
from ptq.model import loader
from ptq.util.torch_modes import NotDifferentiableError, deterministic_gradients
from tests.pretend_gpu import pretend_gpu
from tests.tiny import logits, save_tiny, tensors_in


def test_the_pretend_gpu_refuses_mixed_devices():
    with pretend_gpu() as device:
        x = torch.ones(2, device=device) * torch.tensor(2.0)
        assert (x + torch.ones(2).to(device)).cpu().numpy().tolist() == [3, 3]
        with pytest.raises(AssertionError, match="two devices"):
            x + torch.ones(2)


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", {"dataset": "self", "symmetric": False}),
        ("llama", {"method": "int8", "static": True, "kv_cache": "fp8"}),
        ("llama", {"method": "rtn", "target_bits": 6, "layers": {"lm_head": {"bits": 8}}}),
        ("llama", {"method": "awq", "weights": "nvfp4", "activations": "nvfp4"}),
        ("llama", {"method": "rtn", "bits": 2, "symmetric": False, "tune": 2}),
        ("mixtral", {"method": "gptq"}),
    ],
    ids=str,
)
@pytest.mark.slow
def test_no_tensor_is_left_on_the_host(family, settings, tmp_path, quick):
    source = save_tiny(tmp_path / "in", family, hidden_size=32, intermediate_size=64)
    with pretend_gpu() as device:
        result = ptq.quantize(source, tmp_path / "out", **quick | settings | {"device": device, "validate": True})
        found = logits(ptq.load(tmp_path / "out", device=device))
    assert result["validation"]["device"] == device
    torch.testing.assert_close(found, logits(ptq.load(tmp_path / "out", device="cpu")))


@pytest.mark.slow
def test_a_slow_disk_changes_nothing(tmp_path, quick, monkeypatch):
    """Any device but the plain CPU has the next block read while it works."""
    source, settings = save_tiny(tmp_path / "in", num_hidden_layers=4), quick | {"device": "cpu:1"}
    fallbacks = ptq.quantize(source, tmp_path / "quick", **settings)["fallbacks"]
    assign, delayed = loader.assign, []

    def slowly(model, name, value):
        if threading.current_thread() is not threading.main_thread():
            delayed.append(name)
            time.sleep(0.05)
        assign(model, name, value)

    monkeypatch.setattr(loader, "assign", slowly)
    assert ptq.quantize(source, tmp_path / "slow", **settings)["fallbacks"] == fallbacks
    assert delayed
    torch.testing.assert_close(tensors_in(tmp_path / "slow"), tensors_in(tmp_path / "quick"), rtol=0, atol=0)


def test_only_a_missing_derivative_counts_as_one():
    values = torch.ones(2, requires_grad=True)
    with pytest.raises(NotDifferentiableError), torch.enable_grad(), deterministic_gradients():
        torch.igamma(values, values).sum().backward()
    with pytest.raises(RuntimeError) as fault, deterministic_gradients():
        values @ torch.ones(3)
    assert not isinstance(fault.value, NotDifferentiableError)


def test_an_unknown_gpu_is_named():
    assert compiler.compiler_obstacle(9, 0) is None
    assert "does not know sm_999" in compiler.compiler_obstacle(99, 9)


@pytest.mark.gpu
def test_without_nvrtc_a_gpu_is_slower_and_says_so(tmp_path, quick, monkeypatch, request):
    source, settings = save_tiny(tmp_path / "in", dtype=torch.bfloat16), quick | {"device": "cuda", "validate": True}
    expected = ptq.quantize(source, tmp_path / "kernels", **settings)
    monkeypatch.setattr(gpu, "compiler_obstacle", lambda *_: "NVRTC is missing.")
    gpu.kernel_obstacle.cache_clear()
    request.addfinalizer(gpu.kernel_obstacle.cache_clear)
    found = ptq.quantize(source, tmp_path / "plain", **settings)
    assert any("slower. NVRTC is missing" in note for note in found["notes"])
    assert (expected["validation"]["backend"], found["validation"]["backend"]) == ("cuda", "reference")
    assert found["validation"]["kl"] == pytest.approx(expected["validation"]["kl"], rel=0.2)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_a_gpu_before_ampere_takes_no_path_that_it_lacks(dtype, tmp_path, monkeypatch):
    addmm = torch.addmm

    def as_on_turing(*arguments, **settings):
        assert "out_dtype" not in settings
        return addmm(*arguments, **settings)

    monkeypatch.setattr(torch, "addmm", as_on_turing)
    for module in ("kernels.gpu", "calibrate.hessian"):
        monkeypatch.setattr(f"ptq.{module}.capability", lambda _: (7, 5))
    monkeypatch.setattr(gpu, "kernel_obstacle", gpu.kernel_obstacle.__wrapped__)
    monkeypatch.setattr("ptq.runtime.runnable.kernel_obstacle", gpu.kernel_obstacle)
    result = ptq.quantize(save_tiny(tmp_path / "in", dtype=dtype), tmp_path / "out", samples=8, seq_len=32)
    assert (result["validation"]["backend"], result["validation"]["device"]) == ("reference", "cuda:0")
    assert result["validation"]["kl"] < 0.1

import pytest
import torch

import ptq
from tests.pretend_gpu import pretend_gpu
from tests.tiny import logits, save_tiny


def test_the_pretend_gpu_refuses_mixed_devices():
    with pretend_gpu() as gpu:
        x = torch.ones(2, device=gpu) * torch.tensor(2.0)
        assert (x + torch.ones(2).to(gpu)).cpu().numpy().tolist() == [3, 3]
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
    with pretend_gpu() as gpu:
        result = ptq.quantize(source, tmp_path / "out", **quick | settings | {"device": gpu, "validate": True})
        found = logits(ptq.load(tmp_path / "out", device=gpu))
    assert result["validation"]["device"] == gpu
    torch.testing.assert_close(found, logits(ptq.load(tmp_path / "out", device="cpu")))

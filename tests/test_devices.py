import pytest
import torch

import ptq
from tests.pretend_card import pretend_card
from tests.tiny import logits, save_tiny


def test_the_pretend_card_refuses_mixed_devices():
    with pretend_card() as card:
        x = torch.ones(2, device=card) * torch.tensor(2.0)
        assert (x + torch.ones(2).to(card)).cpu().numpy().tolist() == [3, 3]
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
def test_no_tensor_is_left_on_the_host(family, settings, tmp_path, quick):
    source = save_tiny(tmp_path / "in", family, hidden_size=32, intermediate_size=64)
    with pretend_card() as card:
        result = ptq.quantize(source, tmp_path / "out", **quick | settings | {"device": card, "validate": True})
        found = logits(ptq.load(tmp_path / "out", device=card))
    assert result["validation"]["device"] == card
    torch.testing.assert_close(found, logits(ptq.load(tmp_path / "out", device="cpu")))

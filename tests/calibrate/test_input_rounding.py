import pytest

import ptq
from ptq.pipeline import block
from tests.tiny import save_tiny, tiny_model


@pytest.mark.slow
def test_tracking_gains_from_seeing_the_activations_rounded(tmp_path, quick, monkeypatch):
    model = tiny_model()
    embeddings = model.model.embed_tokens.weight
    embeddings.copy_(embeddings[:, :8] @ embeddings[:8] * 100)  # channels that tell of one another, as real ones do
    source = save_tiny(tmp_path / "in", model=model)
    scheme = {"weights": "nvfp4", "activations": "nvfp4"}
    settings = quick | scheme | {"method": "gptq", "samples": 128, "validate": True, "overwrite": True}
    seeing = ptq.quantize(source, tmp_path / "out", **settings)["validation"]["kl"]
    monkeypatch.setattr(block, "input_rounding", lambda *_: None)
    assert seeing < 0.8 * ptq.quantize(source, tmp_path / "out", **settings)["validation"]["kl"]

"""A fixed sample of benchmarks/sweep.py: types that each needed something of their own."""

import pytest
from sweep import sweep_one

SAMPLE = (
    "deepseek_v4",
    "gemma3n_text",
    "granitemoehybrid",
    "llama4_text",
    "mamba",
    "mistral4",
    "qwen3_vl_moe",
    "zamba2",
)


@pytest.mark.slow
@pytest.mark.parametrize("model_type", SAMPLE)
def test_every_claim_holds(model_type):
    outcome = sweep_one(model_type, with_traceback=True)
    assert outcome.kind == "right", outcome.detail

"""A fixed sample of the sweeps in benchmarks/: types that each needed something of their own."""

import pytest
import task_sweep
from sweep import sweep_one

SAMPLE = (
    "dbrx",
    "deepseek_v4",
    "gemma3n_text",
    "granitemoehybrid",
    "inkling2_loop_text",
    "jetmoe",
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


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model_type", "kind"),
    [
        ("albert", "refused"),
        ("big_bird", "refused"),
        ("pvt_v2", "refused"),
        *((name, "right") for name in ("dinov2", "imagegpt", "marian", "nomic_bert", "pegasus_x")),
    ],
)
def test_every_claim_holds_outside_decoders(model_type, kind):
    outcome = task_sweep.sweep_one(model_type, with_traceback=True)
    assert outcome.kind == kind, outcome.detail

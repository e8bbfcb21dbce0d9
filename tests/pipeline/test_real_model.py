"""Random weights have no outliers, so only a trained model shows what the solver is worth."""

from pathlib import Path

import pytest

import ptq

MODEL = "HuggingFaceTB/SmolLM2-135M"
REVISION = "93efa2f097d58c2a74874c7e644dbc9b0cee75a2"
KL_BOUND = 0.0
TEXT = Path(__file__).with_name("prose.txt")
FIRST_SIX_BLOCKS = r"re:model\.layers\.([6-9]|\d\d)$"


@pytest.mark.slow
def test_the_default_method_holds_its_kl(tmp_path):
    settings = {"dataset": TEXT, "samples": 16, "seq_len": 128, "device": "cpu", "dtype": "float32"}
    result = ptq.quantize(MODEL, tmp_path, revision=REVISION, bits=3, ignore=[FIRST_SIX_BLOCKS], **settings)
    assert result["validation"]["kl"] < KL_BOUND

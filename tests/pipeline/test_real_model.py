"""Random weights have no outliers, so only a trained model shows what the solver is worth."""

from pydoc_data.topics import topics

import pytest

import ptq

MODEL = "HuggingFaceTB/SmolLM2-135M"
REVISION = "93efa2f097d58c2a74874c7e644dbc9b0cee75a2"
KL_BOUND = 0.021  # the default method gives 0.015 to 0.017, and classic GPTQ 0.027
ALL_BUT_FOUR_BLOCKS = r"re:model\.layers\.([4-9]|\d\d)$"


@pytest.mark.slow
def test_the_default_method_holds_its_kl(tmp_path):
    settings = {"dataset": list(topics.values()), "samples": 96, "seq_len": 128, "device": "cpu", "dtype": "float32"}
    result = ptq.quantize(MODEL, tmp_path, revision=REVISION, bits=3, ignore=[ALL_BUT_FOUR_BLOCKS], **settings)
    assert result["validation"]["kl"] < KL_BOUND

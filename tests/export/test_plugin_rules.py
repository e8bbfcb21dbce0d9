"""What the plan says of ptq's plugin. tests/vllm_plugin checks the same cases under vLLM's code."""

import pytest

import ptq
from tests.tiny import save_tiny


def plan_of(model, tmp_path, **settings):
    return ptq.quantize(model, tmp_path / "out", dry_run=True, device="cpu", **settings)


def vllm_flags(plan):
    return [command["words"][3:] for command in plan["commands"] if command["words"][0] == "vllm"]


@pytest.mark.parametrize(
    ("family", "settings", "flags"),
    [
        ("llama", {}, [[], ["--quantization", "ptq"]]),
        ("llama", {"method": "int8"}, [[]]),
        ("llama", {"weights": "nvfp4"}, [[]]),
        ("gpt_oss", {}, [[]]),
        ("llama", {"format": "exl3", "context": 128}, [["--max-model-len", "128"]]),
        ("gemma2", {"format": "exl3"}, []),
        ("gemma2", {"format": "exl3", "ignore": "lm_head"}, [[]]),
        ("phi3", {"format": "exl3"}, []),
        ("llama4_text", {"format": "exl3"}, []),
    ],
)
def test_the_commands_are_those_that_apply(family, settings, flags, tmp_path):
    assert vllm_flags(plan_of(save_tiny(tmp_path / "in", family), tmp_path, **settings)) == flags


def test_experts_need_a_run_of_channels_for_each_gpu(tmp_path):
    model = save_tiny(tmp_path / "in", "qwen3_moe", moe_intermediate_size=160)
    assert plan_of(model, tmp_path, format="exl3", tensor_parallel=2)["tensor_parallel"] == [1, 2]
    with pytest.raises(ptq.PtqError, match="160 channels are stored in runs of 128, too few for 4 GPUs"):
        plan_of(model, tmp_path, format="exl3", tensor_parallel=4)

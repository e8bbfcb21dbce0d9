"""What transformers loads, ptq loads."""

import json

import pytest
import torch
from click.testing import CliRunner
from transformers import CONFIG_MAPPING, AutoConfig, AutoModelForCausalLM
from transformers.activations import SiLUActivation

import ptq
from ptq.cli import main
from tests.tiny import save_tiny, stock, tiny_tokenizer

SMALL = {"vocab_size": 256, "hidden_size": 64, "num_attention_heads": 4, "num_key_value_heads": 2}
SMALL |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "max_position_embeddings": 256}
EXPERTS = {"head_dim": 16, "moe_intermediate_size": 64}
UNUSUAL = {
    "zaya": EXPERTS | {"num_hidden_layers": 4, "num_experts": 4},  # on which a probe for folds fails
    "zamba2": {  # whose hybrid blocks share one transformer
        "num_hidden_layers": 4,
        "layers_block_type": ["mamba", "hybrid"] * 2,
        "intermediate_size": 128,
        "n_mamba_heads": 2,
        "mamba_d_state": 16,
        "chunk_size": 8,
    },
    "dots3_note_text": EXPERTS  # whose sliding layers have fewer heads
    | {"num_hidden_layers": 3, "intermediate_size": 128, "n_routed_experts": 4, "num_experts_per_tok": 2}
    | {"num_key_value_heads": 4, "swa_num_attention_heads": 2, "swa_num_key_value_heads": 2}
    | {"index_n_heads": 2, "shared_experts_intermediate_size": 64, "head_dim": 256}
    | dict.fromkeys(("q_lora_rank", "kv_lora_rank", "swa_q_lora_rank", "swa_kv_lora_rank"), 64),
}


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize("family", UNUSUAL)
@pytest.mark.slow
def test_an_unusual_architecture_is_solved_and_tuned(family, tmp_path, quick):
    if family not in CONFIG_MAPPING:
        pytest.skip("this transformers lacks the architecture")
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **SMALL | UNUSUAL[family]))
    source = save_tiny(tmp_path / "in", model=model)
    result = ptq.quantize(source, tmp_path / "out", bits=8, tune=2, **quick | {"seq_len": 24, "validate": True})
    assert result["validation"]["kl"] < 0.001


def test_a_template_that_only_the_processor_has_is_used(tmp_path):
    source = save_tiny(tmp_path / "in")
    (source / "chat_template.json").write_text(json.dumps({"chat_template": "<user> {{ messages[0].content }} w7"}))
    found = CliRunner().invoke(main, ["generate", str(source), "--prompt", "w1", "--tokens", "6"]).stdout
    tokenizer = tiny_tokenizer()
    prompt = torch.tensor([tokenizer("<user> w1 w7", add_special_tokens=False).input_ids])
    expected = stock(source).generate(prompt, max_new_tokens=6, do_sample=False)[0, 3:]
    assert found.split() == tokenizer.decode(expected, skip_special_tokens=True).split()


def test_scaled_rope_reaches_beyond_the_stated_positions(tmp_path, text):
    rope = {"rope_type": "yarn", "factor": 4.0, "rope_theta": 500.0}
    source = save_tiny(tmp_path, max_position_embeddings=128, rope_parameters=rope)
    assert ptq.perplexity(source, dataset=text, seq_len=256, windows=1)["seq_len"] == 256
    with pytest.raises(ptq.PtqError, match="512"):
        ptq.perplexity(source, dataset=text, seq_len=513)


def test_plain_weights_under_a_stale_bitsandbytes_config(tmp_path):
    edit_config(save_tiny(tmp_path / "in"), quantization_config={"quant_method": "bitsandbytes", "load_in_4bit": True})
    assert ptq.quantize(tmp_path / "in", tmp_path / "out", method="rtn", validate=False)["layers"] == 14
    assert "bitsandbytes" not in (tmp_path / "out" / "config.json").read_text()


def test_gradients_that_are_not_finite_cost_only_the_weighting(llama, tmp_path, quick, monkeypatch):
    # The root's value is 0, and its gradient is not finite.
    monkeypatch.setattr(SiLUActivation, "forward", lambda _, x: torch.nn.functional.silu(x) + (x - x).sqrt())
    assert any("not finite" in what for what in ptq.quantize(llama, tmp_path, **quick)["fallbacks"])

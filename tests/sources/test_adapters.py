import json
import shutil

import pytest
import torch
from peft import LoraConfig, get_peft_model

import ptq
from ptq.model.opening import open_unquantized
from tests.tiny import gap, logits, save_tiny, stock, tensors_in, tiny_tokenizer


def train_adapter(base, folder, dtype=torch.float32, **settings):
    model = get_peft_model(stock(base, dtype), LoraConfig(**{"r": 4, "target_modules": "all-linear"} | settings))
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.add_(0.03 * torch.randn_like(parameter))
    model.save_pretrained(folder)
    return model.eval()


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", {}),
        ("llama", {"use_rslora": True, "rank_pattern": {"v_proj": 2}, "alpha_pattern": {"layers.1.*up_proj": 32}}),
        ("llama", {"use_dora": True, "bias": "all"}),
        ("llama", {"target_modules": ["embed_tokens", "q_proj"], "modules_to_save": ["lm_head", "norm"]}),
        ("qwen3", {"target_modules": ["embed_tokens"]}),  # which is tied to a head that must not change
        ("gpt2", {"fan_in_fan_out": True, "use_dora": True}),
    ],
    ids=str,
)
def test_the_merged_model_is_the_one_that_was_trained(family, settings, tmp_path):
    trained = train_adapter(save_tiny(tmp_path / "base", family), tmp_path / "adapter", **settings)
    assert gap(logits(stock(tmp_path / "base")), logits(trained)) > 0.01
    assert gap(logits(ptq.load(tmp_path / "adapter", device="cpu")), logits(trained)) < 1e-4


@pytest.mark.parametrize("beside", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_it_gives_the_tensors_of_its_saved_merge(beside, dtype, tmp_path, quick):
    base = save_tiny(tmp_path / "base", dtype=dtype)
    save_tiny(tmp_path / "merged", model=train_adapter(base, tmp_path / "adapter", dtype).merge_and_unload())
    if beside:
        shutil.copytree(base, tmp_path / "adapter", dirs_exist_ok=True)
        shutil.rmtree(base)
    for name in ("merged", "adapter"):
        ptq.quantize(tmp_path / name, tmp_path / f"{name}-out", **quick)
    expected, found = (tensors_in(tmp_path / f"{name}-out") for name in ("merged", "adapter"))
    assert found.keys() == expected.keys()
    assert all(found[key].equal(tensor) for key, tensor in expected.items())
    assert not list((tmp_path / "adapter-out").glob("adapter*"))


def test_its_tokenizer_wins_and_neither_folder_is_written_to(llama, tmp_path):
    train_adapter(llama, tmp_path / "adapter")
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template = "{{ messages[0].content }}"
    tokenizer.save_pretrained(tmp_path / "adapter")
    ptq.quantize(tmp_path / "adapter", tmp_path / "out", method="rtn", validate=False)
    assert open_unquantized(tmp_path / "adapter").load_tokenizer().chat_template == tokenizer.chat_template
    assert (tmp_path / "out" / "chat_template.jinja").read_text() == tokenizer.chat_template
    for folder in (llama, tmp_path / "adapter"):
        with pytest.raises(ptq.PtqError, match="never changes"):
            ptq.quantize(tmp_path / "adapter", folder, method="rtn", overwrite=True)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"peft_type": "IA3"}, "of the type IA3"),
        ({"init_lora_weights": "pissa_niter_4"}, "base that pissa_niter_4 changed"),
        ({"layer_replication": [[0, 1]]}, "with layer_replication"),
        ({"base_model_name_or_path": None}, "base cannot be opened"),
        ({"base_model_name_or_path": "narrow"}, r"its base has \["),
        ({"base_model_name_or_path": "shallow"}, r"changes model\.layers\.1"),
    ],
    ids=str,
)
def test_what_cannot_be_merged_is_refused_in_the_plan(change, message, llama, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_tiny(tmp_path / "narrow", intermediate_size=128)
    save_tiny(tmp_path / "shallow", num_hidden_layers=1)
    train_adapter(llama, tmp_path / "adapter")
    path = tmp_path / "adapter" / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(ptq.PtqError, match=message):
        ptq.quantize(tmp_path / "adapter", tmp_path / "out", dry_run=True)

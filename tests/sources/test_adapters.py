import json
import shutil

import pytest
import torch
import yaml
from peft import LoraConfig, get_peft_model

import ptq
from ptq.model.opening import open_unquantized
from ptq.sources.model_ref import ModelRef
from tests.tiny import gap, logits, save_tiny, stock, tensors_in, tiny_tokenizer


def train_adapter(base, folder, dtype=torch.float32, vocabulary=None, **settings):
    model = stock(base, dtype)
    model.resize_token_embeddings(vocabulary)
    model = get_peft_model(model, LoraConfig(**{"r": 4, "target_modules": "all-linear"} | settings))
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
        ("llama", {"trainable_token_indices": [7, 200]}),
        ("qwen3", {"trainable_token_indices": list(range(5, 100))}),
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
        ptq.quantize(tmp_path / name, tmp_path / f"{name}-out", effort="low", **quick)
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
    assert open_unquantized(ModelRef(tmp_path / "adapter")).load_tokenizer().chat_template == tokenizer.chat_template
    assert (tmp_path / "out" / "chat_template.jinja").read_text() == tokenizer.chat_template
    for folder in (llama, tmp_path / "adapter"):
        with pytest.raises(ptq.PtqError, match="never changes"):
            ptq.quantize(tmp_path / "adapter", folder, method="rtn", overwrite=True)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"peft_type": "IA3"}, "of the type IA3"),
        ({"init_lora_weights": "pissa_niter_4"}, "base that pissa_niter_4 changed"),
        ({"init_lora_weights": "astra"}, "base that astra changed"),
        ({"a_setting_of_a_later_peft": True}, "with a_setting_of_a_later_peft"),
        ({"alpha_pattern": {"*.q_proj": 3}}, "must map regular expressions"),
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


def test_one_that_was_never_trained_is_refused(llama, tmp_path):
    get_peft_model(stock(llama), LoraConfig(target_modules="all-linear")).save_pretrained(tmp_path)
    with pytest.raises(ptq.PtqError, match="changes nothing"):
        ptq.load(tmp_path)


@pytest.mark.parametrize("family", ["llama", "qwen3"])
@pytest.mark.parametrize("settings", [{"modules_to_save": ["embed_tokens", "lm_head"]}, {}], ids=str)
def test_added_tokens_reach_stock_transformers(family, settings, tmp_path):
    trained = train_adapter(save_tiny(tmp_path / "base", family), tmp_path / "adapter", vocabulary=258, **settings)
    tokenizer = tiny_tokenizer()
    tokenizer.add_tokens(["<tool>", "</tool>"])
    tokenizer.save_pretrained(tmp_path / "adapter")
    ptq.quantize(tmp_path / "adapter", tmp_path / "out", method="rtn", bits=8, validate=False)
    tokens = torch.tensor([tokenizer("w1 <tool> w2 </tool>").input_ids])
    assert tokens.max() == 257
    assert gap(stock(tmp_path / "out")(tokens).logits, trained(tokens).logits) < 0.05


def test_a_4_bit_base_is_replaced_by_the_one_that_is_named(llama, tmp_path):
    trained = train_adapter(llama, tmp_path / "adapter")
    ptq.quantize(llama, tmp_path / "4-bit", method="rtn", validate=False)
    path = tmp_path / "adapter" / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"base_model_name_or_path": str(tmp_path / "4-bit")}))
    with pytest.raises(ptq.PtqError, match="--base"):
        ptq.quantize(tmp_path / "adapter", tmp_path / "out", dry_run=True)
    assert gap(logits(ptq.load(tmp_path / "adapter", base=llama, device="cpu")), logits(trained)) < 1e-4
    with pytest.raises(ptq.PtqError, match="--base"):
        ptq.quantize(llama, tmp_path / "out", base=llama, dry_run=True)


@pytest.mark.parametrize("licences", [("apache-2.0", "cc-by-nc-4.0"), ("cc-by-nc-4.0", "mit")], ids=str)
def test_the_stricter_licence_is_the_cards_and_both_texts_stay(licences, tmp_path):
    train_adapter(save_tiny(tmp_path / "base"), tmp_path / "adapter")
    for name, licence in zip(("base", "adapter"), licences, strict=True):
        (tmp_path / name / "README.md").write_text(f"---\nlicense: {licence}\n---\n")
        (tmp_path / name / "LICENSE").write_text(licence)
    ptq.quantize(tmp_path / "adapter", tmp_path / "out", method="rtn", validate=False)
    assert yaml.safe_load((tmp_path / "out" / "README.md").read_text().split("---\n")[1])["license"] == "cc-by-nc-4.0"
    assert tuple((tmp_path / "out" / name).read_text() for name in ("base-LICENSE", "LICENSE")) == licences

import pytest

import ptq
from ptq.commands.whole_model import generate
from ptq.sources.model_ref import ModelRef
from tests.data.test_draw import write_lines
from tests.tiny import save_tiny, tiny_tokenizer


@pytest.mark.parametrize("dataset", ["a file", "self"])
@pytest.mark.slow
def test_held_out_text_depends_only_on_the_source_and_the_seed(dataset, llama, text, tmp_path):
    def original_perplexity(**settings):
        common = {"dataset": "self" if dataset == "self" else text, "seq_len": 128, "device": "cpu"}
        return ptq.quantize(llama, tmp_path, overwrite=True, **common, **settings)["validation"]["reference_perplexity"]

    expected = original_perplexity(method="rtn")
    assert original_perplexity(method="awq", samples=2) == expected
    assert original_perplexity(method="awq", samples=6) == expected
    assert original_perplexity(method="rtn", seed=1) != expected


def test_a_template_token_that_the_model_lacks_is_named(tmp_path, quick):
    source = save_tiny(tmp_path / "in")
    tokenizer = tiny_tokenizer()
    tokenizer.add_tokens(["<turn>"])
    tokenizer.chat_template = "{% for turn in messages %}<turn> {{ turn.content }} {% endfor %}"
    tokenizer.save_pretrained(source)
    chats = write_lines(tmp_path / "a.jsonl", [{"prompt": "w1", "completion": "w2"}])
    for dataset in ("self", chats):
        with pytest.raises(ptq.PtqError, match="outside the model's embeddings"):
            ptq.quantize(source, tmp_path / "out", **quick | {"dataset": dataset})
    with pytest.raises(ptq.PtqError, match="outside the model's embeddings"):
        generate(ModelRef(source), "w1", print)

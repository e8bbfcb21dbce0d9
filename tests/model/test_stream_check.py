"""A model that does more than run its blocks in turn cannot be streamed, and must not be scored as if it could."""

import pytest
from transformers.models.llama.modeling_llama import LlamaModel

import ptq


def repeat_a_block(model):
    model.config.num_hidden_layers = 3
    return [model.layers[0], *model.layers]


def add_an_earlier_output(model):
    first, last = model.layers

    def second(hidden_states, **arguments):
        return last(hidden_states, **arguments) + hidden_states

    return [first, second]


@pytest.mark.parametrize(
    ("rearrange", "cause"), [(repeat_a_block, "each block once"), (add_an_earlier_output, "mixes the outputs")]
)
def test_a_model_that_streaming_would_change_is_refused(rearrange, cause, llama, tmp_path, quick, monkeypatch):
    forward = LlamaModel.forward

    def rearranged(self, *args, **kwargs):
        depth = self.config.num_hidden_layers
        vars(self)["layers"] = rearrange(self)
        try:
            return forward(self, *args, **kwargs)
        finally:
            del vars(self)["layers"]
            self.config.num_hidden_layers = depth

    monkeypatch.setattr(LlamaModel, "forward", rearranged)
    with pytest.raises(ptq.PtqError, match=cause):
        ptq.perplexity(llama, dataset=quick["dataset"])
    with pytest.raises(ptq.PtqError, match=cause):
        ptq.quantize(llama, tmp_path, **quick)
    assert ptq.quantize(llama, tmp_path, method="rtn", validate=False)["layers"] == 14

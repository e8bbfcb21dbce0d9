from unittest import mock

import pytest
import torch

import ptq
from ptq.calibrate.copy_text import with_copy_text
from ptq.pipeline import loop


def test_the_text_stays_and_what_is_added_repeats_itself():
    text = list(torch.randint(5000, (12, 300)))
    mixed = with_copy_text(text, 5000, seed=0)
    added = [each for each in mixed if not any(each is own for own in text)]
    assert (len(mixed), len(added)) == (14, 2)
    for sequence in added:
        pairs = list(zip(sequence.tolist(), sequence.tolist()[1:], strict=False))
        assert 0.25 < 1 - len(set(pairs)) / len(pairs) < 0.55
        assert len(sequence) == 300
        assert sequence.max() < 5000
    assert all(map(torch.equal, mixed, with_copy_text(text, 5000, seed=0)))


@pytest.mark.parametrize("length", [1, 17, 40])
def test_a_token_that_opens_every_sequence_opens_the_added_ones(length):
    text = torch.randint(5000, (6, length))
    text[:, 0] = 4321
    assert {(int(each[0]), len(each)) for each in with_copy_text(list(text), 5000, seed=0)} == {(4321, length)}


@pytest.mark.parametrize(
    ("settings", "is_added"),
    [
        ({"bits": 3}, True),
        ({"target_bits": 2.8}, True),
        ({"bits": 4}, False),
        ({"bits": 3, "method": "gptq"}, False),
        ({"bits": 3, "kv_cache": "fp8"}, False),
    ],
    ids=str,
)
def test_only_the_default_method_adds_it_and_only_to_few_bits(settings, is_added, llama, quick, tmp_path):
    with mock.patch.object(loop, "with_copy_text", wraps=with_copy_text) as spy:
        ptq.quantize(llama, tmp_path, **quick | settings)
    assert spy.called == is_added

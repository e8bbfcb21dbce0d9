"""A record reaches the model as a server would send it, or the user is asked."""

import json
import uuid

import pytest

from ptq import PtqError
from ptq.data.dataset import open_dataset
from ptq.data.drawing import evaluation_windows
from ptq.data.encoding import Encoder
from tests.data.test_draw import TEMPLATE, rows_of, write_lines
from tests.data.test_reading import records
from tests.tiny import WORDS, tiny_tokenizer

ASK = {"role": "user", "content": "w1 w2"}
ANSWER = {"role": "assistant", "content": "w3"}
WORSE = {"role": "assistant", "content": "w9"}
PARTS_TEMPLATE = TEMPLATE.replace("{{ turn.content }}", "{% for part in turn.content %}{{ part.text }}{% endfor %}")
PROMPTING = "{% if add_generation_prompt %}<assistant>{% endif %}"
SENTENCES = ["It rained all day.", "Nobody came to the door.", "The tea went cold again."]


def with_template(template=TEMPLATE):
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template = template
    return tokenizer


def ids(text):
    return tiny_tokenizer()(text, add_special_tokens=False).input_ids


@pytest.mark.parametrize(
    "record",
    [
        {"id": "a1", "request": {"messages": [ASK, ANSWER]}},
        {"id": "a1", "request": {"messages": [ASK]}, "response": {"choices": [{"message": ANSWER}]}},
        {"custom_id": "a1", "body": {"messages": [ASK]}, "response": {"body": {"choices": [{"message": ANSWER}]}}},
        {"conversation_id": "a1", "conversation": [ASK, ANSWER]},
        {"note": "a remark of several words", "dialogue": [ASK, ANSWER]},
        {"source": "forum", "chosen": [ASK, ANSWER], "rejected": [ASK, WORSE]},
        {"prompt": "w1 w2", "chosen": "w3", "rejected": "w9"},
        {"prompt": "w1 w2", "chosen": [ASK, ANSWER], "rejected": [ASK, WORSE]},
        {"prompt": [ASK], "chosen": [ANSWER], "rejected": [WORSE]},
        {"instruction": "w1", "input": "w2", "output": "w3"},
        {"instruction": "w1 w2", "input": "", "output": "w3"},
        {"prompt": "w1 w2", "completion": "w3"},
        {"id": 7, "messages": json.dumps([ASK, ANSWER])},
    ],
    ids=lambda record: "+".join(record),
)
def test_every_shape_of_exchange_is_the_same_chat(record, tmp_path, capsys):
    source = write_lines(tmp_path / "a.jsonl", [record])
    assert rows_of(source, with_template())[0] == [ids("<s> <user> w1 w2 </s> <assistant> w3 </s>")]
    assert "through the template, such as user: 'w1" in capsys.readouterr().err


def test_without_a_template_an_exchange_is_plain_text(tmp_path):
    source = write_lines(tmp_path / "a.jsonl", [{"prompt": "w1 w2", "completion": "w3"}])
    assert rows_of(source)[0] == [ids("<s> w1 w2 w3")]


def test_a_request_that_awaits_its_answer_ends_with_the_prompt_for_one(tmp_path):
    source = write_lines(tmp_path / "a.jsonl", [{"request": {"messages": [ASK]}}])
    assert rows_of(source, with_template(TEMPLATE + PROMPTING))[0] == [ids("<s> <user> w1 w2 </s> <assistant>")]


@pytest.mark.parametrize("template", [TEMPLATE, PARTS_TEMPLATE], ids=["strings", "parts"])
@pytest.mark.parametrize("content", ["w1 w2", [{"type": "text", "text": "w1 w2"}]], ids=["string", "parts"])
def test_content_takes_the_form_that_the_template_reads(template, content, tmp_path):
    source = write_lines(tmp_path / "a.jsonl", [{"messages": [ASK | {"content": content}]}])
    assert rows_of(source, with_template(template))[0] == [ids("<s> <user> w1 w2 </s>")]


def test_a_chat_that_the_template_refuses_is_named_by_its_line(tmp_path):
    strict = "{% if messages[0].role != 'user' %}{{ raise_exception('begin with a user') }}{% endif %}" + TEMPLATE
    source = write_lines(tmp_path / "a.jsonl", [{"messages": [ASK]}, {"messages": [ANSWER]}])
    with pytest.raises(PtqError, match=r"Line 2 .*begin with a user"):
        rows_of(source, with_template(strict))


@pytest.mark.parametrize(
    "values",
    [
        [str(uuid.UUID(int=7**number)) for number in range(30)],
        ["positive", "very negative"] * 15,
        [f"2024-01-{day:02} 10:00:00" for day in range(1, 30)],
    ],
    ids=["ids", "labels", "times"],
)
def test_a_lone_column_is_not_taken_unless_it_is_prose(values, tmp_path):
    source = write_lines(tmp_path / "a.jsonl", [{"field": value, "score": 1} for value in values])
    with pytest.raises(PtqError, match=r"no column of prose.*field, score"):
        records(source)
    assert records(f"{source},column=field") == values


@pytest.mark.parametrize("texts", [SENTENCES, ["今日は一日中雨が降っていた。", "誰も訪ねて来なかった。"]])
def test_prose_is_found_among_ids_and_is_announced(texts, tmp_path, capsys):
    rows = [{"uid": f"a{number}", "kind": "post", "Body": text} for number, text in enumerate(texts)]
    source = write_lines(tmp_path / "a.jsonl", rows)
    assert records(source) == texts
    rows_of(source)
    assert f"Reading the column body of {source} as text, such as {texts[0]!r}" in capsys.readouterr().err


def test_a_value_in_the_first_row_does_not_make_it_the_header(tmp_path):
    lines = [
        f"{number},{kind},{text}"
        for number, kind, text in zip("123", ["text", "image", "text"], SENTENCES, strict=True)
    ]
    (tmp_path / "a.csv").write_text("\n".join(["id,type,body", *lines]))
    assert records(tmp_path / "a.csv") == SENTENCES


def test_a_table_without_a_header_never_loses_its_first_row(tmp_path):
    (tmp_path / "a.csv").write_text("\n".join(SENTENCES))
    with pytest.raises(PtqError, match="header=none"):
        records(tmp_path / "a.csv")
    assert records(f"{tmp_path / 'a.csv'},header=none") == SENTENCES


def test_one_chat_with_many_tools_is_a_chat(tmp_path):
    tools = [{"type": "function", "function": {"name": f"tool{number}"}} for number in range(40)]
    (tmp_path / "a.json").write_text(json.dumps({"tools": tools, "messages": [ASK, ANSWER]}, indent=1))
    (chat,) = records(tmp_path / "a.json")
    assert (chat.messages, chat.tools) == ([ASK, ANSWER], tools)


def test_the_splits_of_a_json_file(tmp_path):
    (tmp_path / "a.json").write_text(json.dumps({"name": "set", "train": SENTENCES[:2], "test": SENTENCES[2:]}))
    assert records(tmp_path / "a.json") == SENTENCES[:2]
    assert records(f"{tmp_path / 'a.json'},split=test") == SENTENCES[2:]


@pytest.mark.parametrize("name", ["a.txt", "records.jsonl", "one-record.jsonl"])
def test_only_what_is_used_is_tokenized(name, tmp_path, monkeypatch):
    lines = [" ".join(WORDS[(start + step) % 251] for step in range(100)) + f" {start}" for start in range(5000)]
    if name == "a.txt":
        (tmp_path / name).write_text("\n".join(lines))
    else:
        write_lines(tmp_path / name, lines if name == "records.jsonl" else ["\n".join(lines)])
    tokenizer = tiny_tokenizer()
    tokenize, sizes = type(tokenizer).__call__, []

    def counting(self, text, **options):
        sizes.append(len(text))
        return tokenize(self, text, **options)

    monkeypatch.setattr(type(tokenizer), "__call__", counting)
    assert len(evaluation_windows(open_dataset(tmp_path / name), Encoder(tokenizer), 64, 1)) == 1
    assert [len(part) for part in rows_of(str(tmp_path / name), tokenizer, samples=4, held_out=2)] == [4, 2]
    assert sum(sizes) < (tmp_path / name).stat().st_size / 20

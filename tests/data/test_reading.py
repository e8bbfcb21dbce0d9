"""One set of records, in every form that people save it in."""

import csv
import gzip
import io
import json
import random

import pytest

from ptq import PtqError
from ptq.data import file_rows
from ptq.data.chats import Chat
from ptq.data.dataset import open_dataset
from ptq.data.drawing import draw_sequences
from ptq.data.encoding import Encoder
from ptq.data.reading import read_records
from tests.tiny import tiny_tokenizer

TEXTS = ['He said "no", twice; then left.', "Two\nlines, with é and 字", "a\tb | c", "[1] cites {this}"]
ROWS = [{"id": index, "Text": text} for index, text in enumerate(TEXTS)]
CHAT = [{"role": "user", "content": "w1"}, {"role": "assistant", "content": "w2", "tool_calls": [{"name": "w3"}]}]
TOOLS = [{"name": "w3"}]


def records(source, size=None):
    return [found.record for found in read_records(open_dataset(str(source)), "train", size)]


def as_table(rows, delimiter=","):
    csv.writer(out := io.StringIO(), delimiter=delimiter, lineterminator="\n").writerows(rows)
    return out.getvalue()


CELLS = [["id", " TEXT "], *(list(row.values()) for row in ROWS)]
FORMS = {
    "lines.jsonl": "\n\n".join(map(json.dumps, ROWS)),
    "lines.json": "\n".join(map(json.dumps, ROWS)),
    "list.json": json.dumps(ROWS, indent=2, ensure_ascii=False),
    "list.jsonl": json.dumps(ROWS),
    "indented.json": "\n".join(json.dumps(row, indent=2) for row in ROWS),
    "tagged.json": "\n".join(json.dumps({"body": text, "tags": ["a" * 99]}) for text in TEXTS),
    "texts.json": json.dumps(TEXTS),
    "wrapped.json": json.dumps({"version": "1", "data": ROWS}),
    "columns.json": json.dumps({"text": TEXTS}),
    "commas.csv": as_table(CELLS),
    "semicolons.CSV": as_table(CELLS, ";"),
    "tabs.tsv": as_table(CELLS, "\t"),
    "one-column.csv": as_table(row[1:] for row in CELLS),
    "titled.csv": as_table([["Export, of Monday", ""], [], *CELLS[:3], ["", ""], *CELLS[3:], []], ";"),
    "unusual-name.csv": as_table([["id", "body"], *CELLS[1:]], ";"),
}


@pytest.mark.parametrize("name", FORMS)
def test_every_form_gives_the_same_records(name, tmp_path):
    for encoding, newline in (("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n"), ("utf-32", "\r")):
        (tmp_path / name).write_text(FORMS[name], encoding, newline=newline)
        (tmp_path / f"{name}.gz").write_bytes(gzip.compress((tmp_path / name).read_bytes()))
        assert records(tmp_path / name) == records(tmp_path / f"{name}.gz") == TEXTS


def test_commas_in_a_text_are_not_taken_for_the_delimiter(tmp_path):
    (tmp_path / "a.csv").write_text("id;body\n1;\n2;one, two, three, four\n3;five\n")
    assert records(tmp_path / "a.csv") == ["", "one, two, three, four", "five"]


@pytest.mark.parametrize(
    ("content", "options"),
    [
        ("id,text\n1,café\n2,thé\n".encode("cp1252"), ",encoding=cp1252"),
        ("id:text\n1:café\n2:thé\n".encode(), ",delimiter=:"),
        ("id,text\n1,café\n2,thé\n".encode(), ",delimiter=,,column=text"),
        ("text;from Monday\nid;body\n1;café\n2;thé\n".encode(), ",header=2,delimiter=semicolon,column=body"),
        ("1\tcafé\n2\tthé\n".encode(), ",header=none,column=2"),
    ],
)
def test_options_settle_what_a_file_leaves_open(content, options, tmp_path):
    (tmp_path / "a.csv").write_bytes(content)
    assert records(f"{tmp_path / 'a.csv'}{options}") == ["café", "thé"]


@pytest.mark.parametrize(
    ("name", "option", "message"),
    [
        ("a.csv", "encoding=klingon", "not known"),
        ("a.csv", "header=first", "counted from 1"),
        ("a.csv", "delimiter=ab", "one character"),
        ("a.txt", "delimiter=tab", "no delimiter or header"),
    ],
)
def test_a_bad_option_is_named(name, option, message, tmp_path):
    (tmp_path / name).write_text("text\nw1\n")
    with pytest.raises(PtqError, match=message):
        records(f"{tmp_path / name},{option}")


def test_spaces_after_delimiters_and_capitals_in_roles(tmp_path):
    (tmp_path / "a.csv").write_text('id, text\n1, "one, two"\n2, three\n')
    assert records(tmp_path / "a.csv") == ["one, two", "three"]
    turns = [{"role": "User ", "content": "Hi"}], [{"from": "Human", "value": "Hi"}]
    (tmp_path / "a.json").write_text(json.dumps(turns))
    assert records(tmp_path / "a.json") == [Chat([{"role": "user", "content": "Hi"}])] * 2


def test_a_list_of_turns_is_one_conversation(tmp_path):
    (tmp_path / "a.json").write_text(json.dumps(CHAT, sort_keys=True) + json.dumps([CHAT, CHAT]))
    assert records(tmp_path / "a.json") == [Chat(CHAT)] * 3


def test_parquet_and_saved_datasets(tmp_path):
    datasets = pytest.importorskip("datasets")
    texts, chats = datasets.Dataset.from_list(ROWS), datasets.Dataset.from_list([{"messages": CHAT, "tools": TOOLS}])
    texts.to_parquet(tmp_path / "a.parquet")
    texts.save_to_disk(tmp_path / "one", num_shards=2)
    datasets.DatasetDict(train=texts, chat=chats).save_to_disk(tmp_path / "both")
    assert records(tmp_path / "a.parquet") == records(tmp_path / "one") == records(tmp_path / "both") == TEXTS
    assert records(f"{tmp_path / 'both'},split=chat") == [Chat(CHAT, TOOLS)]
    with pytest.raises(PtqError, match=r"no split 'dev'.*chat, train"):
        records(f"{tmp_path / 'both'},split=dev")
    (tmp_path / "a.parquet").write_bytes((tmp_path / "a.parquet").read_bytes()[:-9])
    with pytest.raises(PtqError, match="truncated or damaged"):
        records(tmp_path / "a.parquet")


def test_a_folder_says_what_it_skips(tmp_path, capsys):
    for name in ("a.csv", "README.md", "logo.png"):
        (tmp_path / name).write_text(FORMS["commas.csv"], "utf-8")
    assert records(tmp_path) == TEXTS
    assert "README.md, logo.png" in capsys.readouterr().err


@pytest.mark.parametrize("seed", range(5))
def test_any_text_survives_every_format(seed, tmp_path):
    generator = random.Random(seed)
    texts = ["".join(generator.choices('ab \n"\\,;[]{}é😀', k=generator.randint(1, 3000))) + "x" for _ in range(30)]
    rows = [{"n": [1.5e-7, None, False], "text": text} for text in texts]
    files = {"a.json": json.dumps(rows), "a.jsonl": "\n".join(map(json.dumps, rows)), "a.txt": "".join(texts)}
    for name, content in (files | {"a.csv": as_table([["text"], *([text] for text in texts)])}).items():
        (tmp_path / name).write_text(content, "utf-8")
        found = records(tmp_path / name, 3)
        assert "".join(found) == content if name == "a.txt" else found == texts


@pytest.mark.parametrize("name", ["list.json", "lines.jsonl", "commas.csv", "plain.txt"])
def test_a_file_is_streamed(name, tmp_path):
    start, row = {"list.json": ("[", '"w1",'), "commas.csv": ("text\n", "w1\n")}.get(name, ("", '"w1"\n'))
    (tmp_path / name).write_bytes((start + row * 10**5).encode() + b"\xff")
    stream = read_records(open_dataset(str(tmp_path / name)), "train", 64)
    assert "w1" in next(stream).record
    with pytest.raises(PtqError, match="not utf-8"):
        list(stream)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", b'{"text": "' + b"a" * 200_000, "Line 1 of .* longer than 100,000"),
        ("a.csv", b'text\n"' + b"a\n" * 99_000, "longer than 100,000"),
        ("a.jsonl", b"[" * 50_000, "nested too deeply"),
        ("a.jsonl", b'[{"role": "user", "content": ' + b"[" * 99 + b"]" * 99 + b"}]", "nested more than 64"),
        ("a.json", b'[\n{"text": "a"},\n{"text": "b"}', "Record 3 of .* is not JSON"),
        ("a.jsonl", b'{"messages": [{"content": "a"}]}\n' * 2, "without `role`"),
        ("a.jsonl", b"[1, 99999999999999999999]", "too large"),
        ("a.jsonl.gz", gzip.compress(b'{"text": "w1"}\n' * 999, mtime=0)[:-20], "damaged gzip"),
        ("a.txt", "café".encode("cp1252"), ",encoding=cp1252"),
        ("a.csv", b"id,text\n1,one, two\n", "Line 2 of .* 3 fields under a header of 2"),
        ("a.csv", b'id,text\n1,"one\n2,two\n', "quotation marks"),
        ("a.csv", b"question,answer\nwhy,because\n", "one of: question, answer"),
        ("a.csv", b"Export\nid;body\n1;one two three\n", "header=LINE"),
        ("a.csv", b"id,type,body\na,text,one two three\n", "header=LINE"),
        ("a.jsonl", b'{\n"text": "a"\n}', "name the file .json"),
        ("a.jsonl", b'[{"role": "assistant", "tool_calls": [{"function": {"arguments": "{a"}}]}]', "no JSON object"),
        ("a.xlsx", b"PK", "does not read"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_a_bad_file_is_named(name, content, message, tmp_path, monkeypatch):
    monkeypatch.setattr(file_rows, "MAX_RECORD_CHARACTERS", 100_000)
    (tmp_path / name).write_bytes(content)
    with pytest.raises(PtqError, match=message):
        records(tmp_path / name)


def test_padding_is_dropped_and_real_end_tokens_are_kept(tmp_path):
    rows = [([2, 2, 7, 8, 2], [0, 0, 1, 1, 1]), ([7, 8, 2, 2, 2], [1, 1, 1, 0, 0])]
    (tmp_path / "a.json").write_text(json.dumps([{"input_ids": ids, "attention_mask": mask} for ids, mask in rows]))
    (tmp_path / "a.csv").write_text(as_table([["input_ids", "attention_mask"], *rows]))
    assert records(tmp_path / "a.json") == records(tmp_path / "a.csv") == [[7, 8, 2]] * 2


def test_tools_and_template_options_reach_the_template(tmp_path):
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template = (
        "<s> {% for tool in tools or [] %}{{ tool.name }} {% endfor %}"
        "{% for turn in messages %}<{{ turn.role }}> {{ 'w9' if enable_thinking }} {{ turn.content }} {% endfor %}"
    )
    expected = tokenizer.apply_chat_template(CHAT, tools=TOOLS, enable_thinking=True)["input_ids"]
    assert (expected.count(1), expected.count(14), expected.count(8)) == (1, 2, 1)
    (tmp_path / "a.json").write_text(json.dumps({"messages": CHAT, "tools": json.dumps(TOOLS)}))
    encoder = Encoder(tokenizer, {"enable_thinking": True})
    assert draw_sequences(open_dataset(tmp_path / "a.json"), encoder, 1, 0, 99, 0)[0][0].tolist() == expected
    with pytest.raises(PtqError, match="no variable 'thinks'"):
        Encoder(tokenizer, {"thinks": True})

"""ptq's reader of a GGUF file's header, beside the gguf package's."""

import random
import struct

import gguf
import pytest

import ptq
from ptq.commands.inspect import inspect
from ptq.export.gguf.reader import read_header
from ptq.sources.model_ref import ModelRef
from tests.export.gguf.models import save_model, write_unquantized


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    folder = tmp_path_factory.mktemp("header")
    return write_unquantized(save_model(folder / "in", "phi3", num_hidden_layers=1), folder / "a.gguf")


def test_it_reads_what_the_package_does(path):
    metadata, tensors = read_header(memoryview(path.read_bytes()))
    reader = gguf.GGUFReader(path)
    fields = {key: field.contents() for key, field in reader.fields.items() if not key.startswith("GGUF.")}
    assert {key: entry.value for key, entry in metadata.items()} == fields
    found = {name: (tensor.start, tensor.nbytes) for name, tensor in tensors.items()}
    assert found == {tensor.name: (tensor.data_offset, tensor.n_bytes) for tensor in reader.tensors}


def test_a_flipped_bit_is_refused_or_leaves_every_tensor_within_the_file(path):
    content, generator, refused = bytearray(path.read_bytes()), random.Random(0), 0
    header_bytes = gguf.GGUFReader(path).data_offset
    for _ in range(400):
        position, bit = generator.randrange(header_bytes), 1 << generator.randrange(8)
        content[position] ^= bit
        try:
            _, tensors = read_header(memoryview(content))
            assert all(tensor.start + tensor.nbytes <= len(content) for tensor in tensors.values())
        except ValueError:
            refused += 1
        content[position] ^= bit
    assert 100 < refused < 400


@pytest.mark.parametrize(
    ("after", "skip", "written", "message"),
    [
        (b"tokenizer.ggml.scores", 8, struct.pack("<Q", 2**33), "states a length"),
        (b"general.name", 12, b"\xff", "utf-8"),
        (b"blk.0.ffn_down.weight", 4, bytes(8), "has the shape"),
    ],
    ids=["length", "text", "dimension"],
)
def test_inspect_names_the_damage(after, skip, written, message, path, tmp_path):
    content = bytearray(path.read_bytes())
    start = content.index(after) + len(after) + skip
    content[start : start + len(written)] = written
    (tmp_path / "a.gguf").write_bytes(content)
    with pytest.raises(ptq.PtqError, match=message):
        inspect(ModelRef(tmp_path / "a.gguf"))

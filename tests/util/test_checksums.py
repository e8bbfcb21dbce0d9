import hashlib
import time

import pytest
import torch

from ptq.util import checksums
from ptq.util.checksums import background_writer, cached_checksum, checksummed_write
from ptq.util.files import write_tensors


def test_a_checksum_follows_a_shard_that_is_written_again(tmp_path):
    paths = [tmp_path / f"{number}.safetensors" for number in range(5)]
    with background_writer(3) as write:
        for path in paths:
            write(path, {"x": torch.randn(64)})
    write_tensors(paths[0], {"x": torch.randn(64)})
    for path in paths:
        assert cached_checksum(path) == hashlib.sha256(path.read_bytes()).hexdigest()


def test_a_growing_file_is_not_read_again_for_its_checksum(tmp_path, monkeypatch):
    monkeypatch.delattr(checksums, "checksum")
    pieces = [b"head", bytes(checksums.CHUNK_BYTES + 1), b"tail"]
    with checksummed_write(tmp_path / "file") as temporary, temporary.open("wb", buffering=0) as file:
        for piece in pieces:
            time.sleep(3 * checksums.POLL_SECONDS)  # so that the reader finds an end which is not the last
            file.write(piece)
    assert cached_checksum(tmp_path / "file") == hashlib.sha256(b"".join(pieces)).hexdigest()


def test_a_growing_file_that_fails_leaves_nothing(tmp_path):
    with pytest.raises(KeyboardInterrupt), checksummed_write(tmp_path / "file"):
        raise KeyboardInterrupt
    assert not list(tmp_path.iterdir())


def test_a_failed_write_is_raised_and_spares_the_others(tmp_path):
    def write_both():
        with background_writer(3) as write:
            write(tmp_path / "missing" / "first", {"x": torch.ones(1)})
            write(tmp_path / "second", {"x": torch.ones(1)})

    with pytest.raises(FileNotFoundError):
        write_both()
    assert [path.name for path in tmp_path.iterdir()] == ["second"]

import hashlib

import pytest
import torch

from ptq.util.files import background_writer, cached_checksum, write_tensors


def test_a_checksum_follows_a_shard_that_is_written_again(tmp_path):
    paths = [tmp_path / f"{number}.safetensors" for number in range(5)]
    with background_writer(3) as write:
        for path in paths:
            write(path, {"x": torch.randn(64)})
    write_tensors(paths[0], {"x": torch.randn(64)})
    for path in paths:
        assert cached_checksum(path) == hashlib.sha256(path.read_bytes()).hexdigest()


def test_a_failed_write_is_raised_and_spares_the_others(tmp_path):
    def write_both():
        with background_writer(3) as write:
            write(tmp_path / "missing" / "first", {"x": torch.ones(1)})
            write(tmp_path / "second", {"x": torch.ones(1)})

    with pytest.raises(FileNotFoundError):
        write_both()
    assert [path.name for path in tmp_path.iterdir()] == ["second"]

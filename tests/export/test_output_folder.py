"""A run never costs the user a file."""

import pytest

import ptq
from ptq.commands.calibrate import collect
from tests.tiny import contents, save_tiny


def link_to(source, links):
    links.mkdir()
    for path in source.iterdir():
        (links / path.name).symlink_to(path)
    return links


@pytest.mark.parametrize("output", ["model", "first", "alias"])
def test_a_source_that_is_reached_through_links_is_spared(output, tmp_path):
    before = contents(save_tiny(tmp_path / "model"))
    links = link_to(link_to(tmp_path / "model", tmp_path / "first"), tmp_path / "second")
    (tmp_path / "alias").symlink_to(tmp_path / "model")
    with pytest.raises(ptq.PtqError, match="never changes a source"):
        ptq.quantize(links, tmp_path / output, method="rtn", validate=False, overwrite=True)
    assert contents(links) == before


@pytest.mark.parametrize("output", ["model/model.safetensors", "text.txt"])
def test_a_calibration_file_replaces_no_input(output, tmp_path):
    links = link_to(save_tiny(tmp_path / "model"), tmp_path / "links")
    (tmp_path / "text.txt").write_text("w1 w2 w3")
    before = contents(tmp_path)
    with pytest.raises(ptq.PtqError, match="never changes"):
        collect(links, tmp_path / output, dataset=str(tmp_path / "text.txt"), overwrite=True)
    assert contents(tmp_path) == before

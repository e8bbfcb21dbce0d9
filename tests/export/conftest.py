import json

import pytest
from click.testing import CliRunner

import ptq
from ptq.cli import main
from tests.tiny import save_tiny


@pytest.fixture
def checkpoint(tmp_path, quick):
    """Makes a compressed-tensors checkpoint of a tiny model."""

    def make(family="llama", overrides=None, **settings):
        source = save_tiny(tmp_path / "in", family, **overrides or {})
        ptq.quantize(source, tmp_path / "checkpoint", **{"method": "rtn"} | quick | settings)
        return tmp_path / "checkpoint"

    return make


@pytest.fixture
def export(tmp_path):
    """Runs `ptq export`, and returns its folder. A refusal is raised."""

    def run(source, format, *flags):
        folder = tmp_path / format
        result = CliRunner().invoke(
            main, ["export", str(source), "--format", format, "-o", str(folder), "--json", *flags]
        )
        if result.exit_code == 1 and isinstance(result.exception, SystemExit):
            raise ptq.PtqError(result.stderr)
        if result.exception:
            raise result.exception
        assert json.loads(result.stdout)["format"] == format
        return folder

    return run

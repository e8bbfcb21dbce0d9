"""Programs that were written against a release still run."""

import json
import re
from pathlib import Path

from tests.released import surface

HERE = Path(__file__).parent
RETIRED = re.compile("self.text|defaults_version")  # CHANGELOG.md has the upgrade step


def released(kind):
    names = {name for path in HERE.glob("v*/surface.json") for name in json.loads(path.read_text())[kind]}
    return {name for name in names if not RETIRED.search(name)}


def test_every_flag_and_python_name_remains():
    assert released("flags") - surface.flags() == set()
    assert released("python") - surface.python_names() == set()


def test_every_json_key_remains(tmp_path):
    assert released("json") - surface.json_keys(HERE / "v1" / "source", HERE / "v1" / "text.jsonl", tmp_path) == set()

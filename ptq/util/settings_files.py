"""YAML and JSON for settings, where a key that is given twice is a mistake. No torch here."""

import json
import re
from collections.abc import Iterable
from typing import Any

import yaml

from ptq.util.errors import PtqError

MERGE_TAG = "tag:yaml.org,2002:merge"
# YAML 1.2 reads 1e-2 as a number. PyYAML follows 1.1, which wants a point.
EXPONENT_FORM = re.compile(r"^[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+$")


def without_repeats(pairs: Iterable[tuple[Any, Any]]) -> dict[Any, Any]:
    mapping = {}
    for key, value in pairs:
        if key in mapping:
            raise PtqError(f"{key} is given twice. Keep one of them.")
        mapping[key] = value
    return mapping


class _Loader(yaml.SafeLoader):
    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node = super().compose_mapping_node(anchor)
        own_keys = [key for key, _ in node.value if isinstance(key, yaml.ScalarNode) and key.tag != MERGE_TAG]
        without_repeats((key.value, None) for key in own_keys)
        return node


_Loader.add_implicit_resolver("tag:yaml.org,2002:float", EXPONENT_FORM, list("-+.0123456789"))


def load_yaml(content: bytes) -> Any:
    return yaml.load(content, _Loader)


def load_json(content: bytes) -> Any:
    return json.loads(content, object_pairs_hook=without_repeats)

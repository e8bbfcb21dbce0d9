"""A run's record as it is published: without the author's folders and text. The card and the report are made of it."""

import os
import re
from collections.abc import Iterable, Mapping
from typing import Any

from ptq.calibrate.data.location import dataset_path
from ptq.util.privacy import WITHHELD, map_texts, public_path, redact

PATH_SETTINGS = ("base", "calibration", "gguf_template")
DATASET_SETTINGS = ("dataset", "datasets", "eval_dataset")
RECIPES = ("recipe", "requested")


def _values(recipes: Iterable[Mapping[str, Any]], settings: Iterable[str]) -> list[str]:
    values = [recipe[setting] for recipe in recipes for setting in settings]
    return [each for value in values for each in (value if isinstance(value, tuple | list) else [value]) if each]


def _public_paths(paths: Iterable[str]) -> dict[str, str]:
    """Of those that change. Two that end alike are told apart by a number."""
    public: dict[str, str] = {}
    for path in dict.fromkeys(paths):
        name = public_path(path)
        if name != path and path.strip("./"):
            is_taken = name in public.values()
            public[path] = name.replace("/", f"/{len(public)}/", 1) if is_taken else name
    return public


def without_folders(content: Any, paths: Iterable[str]) -> Any:
    """Any JSON value, with these paths replaced wherever a sentence names them."""
    public = _public_paths(paths)
    longest_first = "|".join(map(re.escape, sorted(public, key=len, reverse=True)))
    if public:
        pattern = re.compile(rf"(?<![\w./])(?:{longest_first})(?![\w-])")
        content = map_texts(content, lambda text: pattern.sub(lambda match: public[match[0]], text))
    return map_texts(content, redact)


def _without_chat_text(options: Mapping[str, Any], withheld: dict[str, str]) -> dict[str, Any]:
    def stand_in(text: str) -> str:
        name = next((name for name, known in withheld.items() if known == text), f"{WITHHELD}/text-{len(withheld)}")
        withheld[name] = text
        return name

    return map_texts(dict(options), stand_in)


def public_record(record: Mapping[str, Any], models: Iterable[str]) -> tuple[dict[str, Any], dict[str, str]]:
    """Also returns what the stand-ins in its recipes stand for. `models` are the names of the model and its base."""
    recipes = [record[key] for key in RECIPES]
    datasets = _values(recipes, DATASET_SETTINGS)
    files = _values(recipes, PATH_SETTINGS)
    paths = [*map(dataset_path, datasets), *files, *models]
    public = without_folders(record, paths)
    withheld: dict[str, str] = {}
    for key in RECIPES:
        public[key]["chat_options"] = _without_chat_text(record[key]["chat_options"], withheld)
    for typed in (*datasets, *files):
        if (name := without_folders(typed, paths)) != typed:
            withheld[name] = os.path.abspath(os.path.expanduser(typed))
    return public, withheld

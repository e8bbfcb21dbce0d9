"""Which of a model's other files belong to it: only what a runtime or a licence needs.

A fine-tune's folder also holds training data, scripts and logs, and a result is made to be published.
"""

import json
import re
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from transformers.dynamic_module_utils import get_relative_imports

from ptq.formats.file_names import is_read_by_runtimes, is_terms
from ptq.sources.weight_files import WEIGHT_FILES, WEIGHT_SUFFIXES
from ptq.util.files import WORK_FOLDER, escapes_folder
from ptq.util.messages import PtqError

MODULE_FILES = ("config.json", *WEIGHT_FILES)
CUSTOM_GENERATE = "custom_generate/generate.py"
CLASS_REFERENCE = re.compile(rb'"(?:[\w./-]+--)?(\w+)\.\w+"')  # "FILE.CLASS", as in an auto_map
QUOTED_FILE = re.compile(rb"""["']([\w-]+\.[\w.]+)["']""")


@dataclass(frozen=True)
class Assets:
    """A model's files other than its config and weights."""

    copied: dict[str, Path]  # by relative name: the tokenizer, templates, settings, licence and code
    skipped: list[str]  # all else, with a folder as one name


def module_folders(folder: Path) -> list[str]:
    """Those of a sentence-transformers model, such as 1_Pooling. Their configs and weights belong to it."""
    path = folder / "modules.json"
    if not path.exists():
        return []
    try:
        names = [module["path"] for module in json.loads(path.read_bytes()) if module["path"]]
        return [name for name in names if not escapes_folder(name)]
    except (ValueError, TypeError, KeyError) as error:
        raise PtqError(f"{path} should list modules, each with a path. Download it again.") from error


def _own_code(folder: Path, configs: list[str]) -> set[str]:
    """The Python files that the configs name, what those import, and the data files that they name."""
    modules = [module for name in configs for module in CLASS_REFERENCE.findall((folder / name).read_bytes())]
    waiting = [CUSTOM_GENERATE, *(f"{module.decode()}.py" for module in modules)]
    found = set()
    while waiting:
        name = waiting.pop()
        if name in found or escapes_folder(name) or not (folder / name).is_file():
            continue
        found.add(name)
        if name.endswith(".py"):
            imported = [module.replace(".", "/") for module in get_relative_imports(folder / name)]
            waiting += [Path(name).parent.joinpath(f"{module}.py").as_posix() for module in imported]
            named = map(bytes.decode, QUOTED_FILE.findall((folder / name).read_bytes()))
            waiting += [file for file in named if not file.endswith((".py", *WEIGHT_SUFFIXES))]
    return found


def find_assets(folder: Path, own: Collection[str]) -> Assets:
    """`own` are the config and the weights, which are neither copied nor left out."""
    visible = [path for path in folder.iterdir() if not path.name.startswith(".")]
    paths = [*visible, *folder.glob("additional_chat_templates/*")]
    present = [path.relative_to(folder).as_posix() for path in paths if path.is_file()]
    names = {name for name in present if is_read_by_runtimes(name) or is_terms(name)}
    configs = [name for name in present if name in (*names, *own) and name.endswith(("config.json", "modules.json"))]
    names |= _own_code(folder, configs)
    in_modules = [f"{module}/{file}" for module in module_folders(folder) for file in MODULE_FILES]
    names |= {name for name in in_modules if (folder / name).is_file()}
    names -= set(own)

    used = {name.partition("/")[0] for name in (*names, *own)}
    others = [path for path in visible if path.name not in used and not (path / WORK_FOLDER).exists()]
    skipped = [f"{path.name}/" if path.is_dir() else path.name for path in others]
    return Assets({name: folder / name for name in sorted(names)}, sorted(skipped))

"""What a GGUF file says of its model in general: its name, size, licence and origin."""

import math
import tempfile
from pathlib import Path

import gguf
import yaml

from ptq.export.gguf.placement import Layout, Metadata
from ptq.sources.source import Source
from ptq.sources.terms import card_metadata
from ptq.util.files import write_json

HUB = "https://huggingface.co"


def write_public_card(source: Source, folder: Path) -> None:
    """The gguf package reads a folder, so it gets one with only what may be published."""
    generation_config = source.load_generation_config()
    (folder / "README.md").write_text(f"---\n{yaml.safe_dump(card_metadata(source)[0])}---\n", "utf-8")
    write_json(folder / "generation_config.json", generation_config.to_diff_dict() if generation_config else {})


def _size_label(layout: Layout) -> tuple[int, str]:
    """Also the number of weights."""
    total = sum(math.prod(each.shape) for each in layout.tensors.values())
    stacks = [each.shape for each in layout.placements if "_exps." in each.name and len(each.shape) > 1]
    shared = total - sum(map(math.prod, stacks))
    of_one_expert = sum(math.prod(shape[1:]) for shape in stacks)
    return total, gguf.size_label(total, shared, of_one_expert, stacks[0][0] if stacks else 0)


def general_metadata(source: Source, layout: Layout) -> Metadata:
    total, size_label = _size_label(layout)
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary, source.origin.title.rpartition("/")[2] or "model")
        folder.mkdir()
        write_public_card(source, folder)
        found = gguf.Metadata.load(model_path=folder, total_params=total)
        found.name = found.name or folder.name
    found.size_label = found.size_label or size_label
    if source.origin.revision:
        found.source_repo_url = f"{HUB}/{source.name}"
    writer = gguf.GGUFWriter(None, layout.architecture)
    writer.add_type(gguf.GGUFType.MODEL)
    found.set_gguf_meta_model(writer)
    return {key: value for key, value in writer.kv_data[0].items() if key != "general.architecture"}

"""A format is one file, and one line of the registry."""

import ast
from pathlib import Path

import ptq
from ptq.formats.registry import FORMATS, Format
from tests.tiny import gap, logits, stock

PACKAGE = Path(ptq.__file__).parent


def test_a_new_format_is_planned_written_validated_and_described(llama, quick, tmp_path, monkeypatch):
    monkeypatch.setitem(FORMATS, "toy", Format("tests.export.toy_format:Toy"))
    monkeypatch.chdir(tmp_path)
    settings = quick | {"method": "gptq", "validate": True}
    plan = ptq.quantize(llama, format="toy", dry_run=True, **settings)
    result = ptq.quantize(llama, format="toy", **settings)
    packed = ptq.quantize(llama, **settings)
    assert (result["output"], result["tensor_bytes"]) == (f"{llama.name}-W4A16-TOY", plan["tensor_bytes"])
    assert abs(result["validation"]["kl"] / packed["validation"]["kl"] - 1) < 0.01
    assert gap(logits(stock(result["output"])), logits(ptq.load(packed["output"], device="cpu"))) < 0.01
    assert "play THIS_MODEL" in Path(result["output"], "README.md").read_text()


def names_a_format(node):
    """Methods and GGUF's scales share some of the formats' names, so the other side must be a format or a name."""
    values = {each.value for each in ast.walk(node) if isinstance(each, ast.Constant)}
    return not values.isdisjoint(FORMATS) and ast.unparse(node.left).rpartition(".")[2] in ("format", "name")


def test_no_code_branches_on_a_formats_name():
    assert names_a_format(ast.parse('recipe.format == "mlx"', mode="eval").body)
    for path in PACKAGE.rglob("*.py"):
        comparisons = [node for node in ast.walk(ast.parse(path.read_text("utf-8"))) if isinstance(node, ast.Compare)]
        assert [ast.unparse(node) for node in comparisons if names_a_format(node)] == [], path


def test_each_module_has_a_name_of_its_own():
    names = [path.name for path in PACKAGE.rglob("*.py") if path.name != "__init__.py"]
    assert len(names) == len(set(names))

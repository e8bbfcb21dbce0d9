"""What a program can depend on: flags, public names with their parameters, and JSON keys."""

import inspect
import json

import click
from click.testing import CliRunner

import ptq
from ptq.cli import main

# Objects whose keys are data, such as layer names, and no part of the interface.
KEYED_BY_DATA = {"layers_by_type", "worst_layers", "fallbacks", "expert_tokens", "schemes", "layers", "files"}


def flags(command=main, path="ptq"):
    """One entry for each flag or argument, and one for each of its choices."""
    found = set()
    for parameter in command.params:
        for name in (*parameter.opts, *parameter.secondary_opts):
            found.add(f"{path} {name}")
            if isinstance(parameter.type, click.Choice):
                found.update(f"{path} {name}={choice}" for choice in parameter.type.choices)
    for name, subcommand in getattr(command, "commands", {}).items():
        found |= flags(subcommand, f"{path} {name}")
    return found


def python_names():
    """One entry for each way to pass each parameter."""
    functions = {
        "ptq.quantize": ptq.quantize,
        "ptq.load": ptq.load,
        "ptq.perplexity": ptq.perplexity,
        "ptq.compare": ptq.compare,
        "ptq.calibrate.collect": ptq.calibrate.collect,
        "ptq.Recipe": ptq.Recipe,
        "ptq.Recipe.from_yaml": ptq.Recipe.from_yaml,
    }
    found = {f"ptq.{name}" for name in ptq.__all__ if getattr(ptq, name)}
    for name, function in functions.items():
        for position, parameter in enumerate(inspect.signature(function).parameters.values()):
            optional = "" if parameter.default is parameter.empty else "=..."
            found.add(f"{name}({parameter.name}{optional})")
            if parameter.kind is parameter.POSITIONAL_OR_KEYWORD:
                found.add(f"{name}({parameter.name} at {position})")
    return found


def _keys(value, path):
    found = {path}
    if isinstance(value, list):
        found.add(f"{path}[]")
        for item in value:
            found |= _keys(item, f"{path}[]")
    elif isinstance(value, dict):
        is_data = path.rpartition(".")[2] in KEYED_BY_DATA
        for key, item in value.items():
            found |= _keys(item, f"{path}.{'*' if is_data else key}")
    return found


def json_keys(model, text, scratch):
    """Runs each command with --json."""
    output = scratch / "out"
    data = ["--dataset", text, "--seq-len", 16, "--device", "cpu"]
    quantize = ["quantize", model, "-o", output, "--method", "awq", "--samples", 4, *data]
    commands = {
        "quantize --dry-run": [*quantize, "--dry-run"],
        "quantize": quantize,
        "calibrate": ["calibrate", model, "-o", scratch / "ranges.safetensors", "--samples", 4, *data],
        "inspect": ["inspect", output],
        "eval perplexity": ["eval", "perplexity", output, "--reference", model, "--windows", 2, *data],
        "compare": ["compare", output, model, "--reference", model, "--windows", 2, *data],
        "export": ["export", output, "--format", "gptq", "-o", scratch / "exported"],
        "generate": ["generate", output, "--prompt", "w1", "--tokens", 2, "--device", "cpu"],
        "bench": ["bench", output, "--prompt-tokens", 4, "--tokens", 2, "--device", "cpu"],
    }
    found = set()
    for name, arguments in commands.items():
        result = CliRunner().invoke(main, [*map(str, arguments), "--json"], catch_exceptions=False)
        found |= _keys(json.loads(result.stdout), name)
    return found | _keys(json.loads((output / "ptq.json").read_text()), "ptq.json")

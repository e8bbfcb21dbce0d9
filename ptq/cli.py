"""The command line: parse, call, print. torch is imported only once a command runs."""

import errno
import gc
import io
import json
import os
import pkgutil
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import click
from click.core import ParameterSource

from ptq import cli_options as flags
from ptq.cli_options import GroupedCommand, StrictCommand, flag, integer, number, option, several
from ptq.commands.early_checks import check_datasets, check_models, check_run
from ptq.formats.registry import FORMATS
from ptq.recipe import CALIBRATORS, Recipe, bundled_recipes, with_overrides
from ptq.report import phrases, terminal
from ptq.sources.model_ref import ModelRef
from ptq.util.messages import PtqError, first_line, is_main_process
from ptq.util.numbers import counted
from ptq.version import __version__

DISK_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
OUT_OF_MEMORY_SIGNS = ("out of memory", "can't allocate memory")
SHOWN_INPUTS = 20
NOT_SETTINGS = ("dry_run", "overwrite", "trust_remote_code", "revision")
QUANTIZE_EXAMPLES = """\b
Examples:
  ptq quantize MODEL --dry-run               the size, memory and time, and what can load the result
  ptq quantize MODEL                         4 bits, for vLLM or transformers
  ptq quantize MODEL --dataset chats.jsonl   calibrated on your own text
  ptq quantize MODEL --method fp8            FP8, for throughput
  ptq quantize MODEL --weights q4_k_m        a GGUF file, for llama.cpp or Ollama
  ptq quantize MODEL --format mlx --asym     for mlx-lm; --format onnx for onnxruntime-genai
  ptq quantize MODEL --target-size 5GB       as accurate as that size allows
  ptq quantize MODEL --target-kl 0.05        as small as that loss allows
  ptq quantize MODEL --weights q8_0,q4_k_m   several files under one card"""


def _short_message(error: Exception) -> str | None:
    """None for a fault of ptq's own, which deserves its traceback."""
    if isinstance(error, PtqError):
        return str(error)
    if isinstance(error, OSError) and error.errno not in (None, errno.EPIPE):
        remedy = "Free some space, then repeat the command to go on." if error.errno in DISK_FULL else "Check the path."
        return f"{error.strerror}: {error.filename or 'the output'}. {remedy}"
    torch_ran_out = isinstance(error, RuntimeError) and any(sign in str(error) for sign in OUT_OF_MEMORY_SIGNS)
    if torch_ran_out or isinstance(error, MemoryError):
        return (
            f"Out of memory ({first_line(error, 80)}). Free the device, lower --seq-len, or give "
            "`ptq quantize` a --max-memory below what is free."
        )
    return None


class Main(click.Group):
    """Turns what a user can fix into a short message."""

    command_class = StrictCommand

    def invoke(self, ctx: click.Context) -> Any:
        os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
        if isinstance(sys.stdout, io.TextIOWrapper):  # on Windows, a file's encoding may lack a model's characters
            sys.stdout.reconfigure(errors="backslashreplace")
        if not sys.stderr.isatty():
            os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
        try:
            return super().invoke(ctx)
        except KeyboardInterrupt:
            click.echo("\nInterrupted.", err=True)
            ctx.exit(130)
        except Exception as error:
            if short_message := _short_message(error):
                raise click.ClickException(short_message) from error
            raise


def command(name: str) -> Callable[..., dict[str, Any]]:
    """Import MODULE:FUNCTION of `commands/`. Searching what torch makes on import for garbage takes over a second."""
    gc.disable()
    try:
        return pkgutil.resolve_name(f"ptq.commands.{name}")
    finally:
        gc.freeze()
        gc.enable()


def typed(options: dict[str, Any], *models: str) -> dict[str, Any]:
    """Only the flags that were typed, so that the rest can come from a recipe or a default."""
    check_models([*models, options.get("reference")])
    source = click.get_current_context().get_parameter_source
    given = {name: value for name, value in options.items() if source(name) is ParameterSource.COMMANDLINE}
    if datasets := given.pop("dataset", None):
        check_datasets(datasets)
        given |= {"datasets": list(datasets)} if len(datasets) > 1 else {"dataset": datasets[0]}
    return given


def with_ref(model: str, options: dict[str, Any]) -> dict[str, Any]:
    """For the commands that take a ModelRef."""
    given = typed(options, model)
    about_model = {name: given.pop(name) for name in ("revision", "trust_remote_code", "base") if name in given}
    return given | {"ref": ModelRef(model, **about_model)}


def show(result: dict[str, Any], as_json: bool, as_text: Callable[[dict[str, Any]], str]) -> None:
    click.echo(json.dumps(result, indent=2) if as_json else as_text(result))


@click.group(cls=Main, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(__version__, prog_name="ptq")
def main() -> None:
    """Quantize a Hugging Face model, and measure what it lost.

    MODEL is a Hub id or a folder, of a model or a LoRA adapter. To start: ptq quantize HuggingFaceTB/SmolLM2-135M
    """


@main.command(cls=GroupedCommand, epilog=QUANTIZE_EXAMPLES)
@click.argument("model")
@flags.quantize
def quantize(model: str, output: str | None, config: str | None, as_json: bool, **options: Any) -> None:
    """Quantize MODEL and validate the result."""
    given = typed(options, model)
    recipe = Recipe.from_yaml(config) if config else Recipe()
    settings = {name: value for name, value in given.items() if name not in NOT_SETTINGS}
    check_run(with_overrides(recipe, settings), output if is_main_process() else None, options["overwrite"])
    result = command("quantize:quantize")(model, output, recipe, **given)
    if not is_main_process():
        return
    if "variants" in result:
        show(result, as_json, terminal.ladder_text)
    else:
        show(result, as_json, terminal.dry_run_text if options["dry_run"] else partial(terminal.quantize_text, model))
    if not result.get("passed", True):
        raise PtqError(phrases.failure_line(result))


@main.command()
@click.argument("checkpoint")
@option("--format", "The files to write.", required=True, type=click.Choice(list(FORMATS)[1:]))
@option("-o --output", "The folder to write.", "./CHECKPOINT-FORMAT", metavar="DIR")
@option("--dtype", "What an onnx-qdq graph computes in.", type=click.Choice(["float16", "float32"]))
@flag("--overwrite", "Replace a result in the output folder.")
@flags.revision
@flags.trust
@flags.as_json
def export(checkpoint: str, as_json: bool, **options: Any) -> None:
    """Repack a compressed-tensors CHECKPOINT for another runtime, with no change of any code."""
    given = with_ref(checkpoint, options)
    show(command("export:export")(**given), as_json, terminal.export_text)


@main.command()
@click.argument("model")
@option("-o --output", "The file to write.", "./MODEL-calibration.safetensors", metavar="FILE")
@option("--method", "How each range is chosen.", "mse; minmax outside decoders", type=click.Choice(CALIBRATORS))
@number("--percentile", "For --method percentile.", "99.99")
@option("--activations", "The type to choose ranges for.", "int8", type=click.Choice(["int8", "fp8"]))
@option("--plot", "Draw the worst layers' histograms, with all four calibrators' thresholds.", metavar="IMAGE")
@integer("--top", "Layers to list; 0 for all.", str(SHOWN_INPUTS), least=0)
@flags.calibration_dataset
@flags.calibration_text
@flag("--overwrite", "Replace the output file.")
@flags.common
def calibrate(model: str, top: int | None, as_json: bool, **options: Any) -> None:
    """Measure the range of every layer's input, for `ptq quantize --calibration`."""
    given = typed(options, model)
    as_text = partial(terminal.calibrate_text, top=SHOWN_INPUTS if top is None else top)
    show(command("calibrate:collect")(model, **given), as_json, as_text)


@main.command()
@click.argument("model")
@flags.revision
@flags.trust
@flags.as_json
def inspect(model: str, as_json: bool, **options: Any) -> None:
    """Summarize a compressed-tensors checkpoint or a GGUF file, and check it for damage."""
    given = with_ref(model, options)
    result = command("inspect:inspect")(**given)
    show(result, as_json, terminal.inspect_text)
    if result["damage"]:
        faults = counted(len(result["damage"]), "fault")
        raise PtqError(f"{model} has {faults}. Copy it again, or quantize its original again.")


@main.command()
@click.argument("model")
@option("--prompt", "Sent as a user's message, if the model has a chat template.", required=True, metavar="TEXT")
@flag("--raw", "Continue the prompt as it is, without the chat template.")
@integer("--tokens", "The most tokens to generate.", "128", least=1)
@flags.backend
@flags.common
def generate(model: str, as_json: bool, **options: Any) -> None:
    """Stream MODEL's greedy answer to a prompt, and say how fast it came."""

    def print_as_it_comes(text: str) -> None:
        if not as_json:
            click.echo(text, nl=False)

    given = with_ref(model, options)
    result = command("whole_model:generate")(emit=print_as_it_comes, **given)
    show(result, as_json, lambda _: "")  # the text is out already, and lacks only a line end
    click.echo(terminal.generate_text(result), err=True)


@main.command()
@click.argument("model")
@option("--reference", "Also measure this model, such as the original.", metavar="MODEL")
@integer("--prompt-tokens", "Length of the random prompt.", "512", least=1)
@integer("--tokens", "Number of tokens to decode.", "64", least=1)
@flag("--compile compiled", "Decode with the model's own code, under torch.compile.")
@flags.backend
@flags.common
def bench(model: str, as_json: bool, **options: Any) -> None:
    """Measure prefill and decoding speed at batch 1, and memory."""
    given = with_ref(model, options)
    show(command("whole_model:bench")(**given), as_json, terminal.bench_text)


@main.command()
def recipes() -> None:
    """List the recipes that `ptq quantize --config` takes by name."""
    click.echo(terminal.recipes_text({name: path.read_text("utf-8") for name, path in bundled_recipes().items()}))


@main.command()
@click.argument("candidates", nargs=-1, required=True)
@option("--reference", "The original.", required=True, metavar="MODEL")
@option("--report", "Write a page of KL against size, and of where each differs.", metavar="FILE.html")
@several("--prompt prompts", "TEXT", "Answer this in the report.")
@flags.scored_text
@integer("--windows", "Of each dataset.", "16,384 tokens' worth; 131,072 on a GPU")
@flags.tasks(required=False)
@flags.template
@flags.backend
@flags.device
@flags.trust
@flags.base
@flags.as_json
def compare(candidates: tuple[str, ...], as_json: bool, **options: Any) -> None:
    """Rank CANDIDATES, any tool's checkpoints or GGUF files, by how near they stay to the original."""
    given = typed(options, *candidates)
    show(command("compare:compare")(candidates, **given), as_json, terminal.compare_text)


@main.group(name="eval", cls=Main)
def evaluate() -> None:
    """Score a model, quantized or not."""


@evaluate.command()
@click.argument("model")
@flags.scored_text
@integer("--windows", "Score only each dataset's first N windows.", "all")
@option("--reference", "Also score this model, and give the KL from it. A GGUF file needs it.", metavar="MODEL")
@flags.template
@flags.backend
@flags.common
def perplexity(model: str, as_json: bool, **options: Any) -> None:
    """Measure perplexity as the papers do: the text is tokenized whole, in windows that do not overlap."""
    given = typed(options, model)
    show(command("evaluate:perplexity")(model, **given), as_json, terminal.perplexity_text)


@evaluate.command()
@click.argument("model")
@flags.tasks(required=True)
@option("--reference", "Also score this model, and give the recovery and the flipped answers.", metavar="MODEL")
@flags.template
@flags.backend
@flags.common
def tasks(model: str, as_json: bool, **options: Any) -> None:
    """Score tasks with lm-evaluation-harness."""
    given = with_ref(model, options)
    show(command("evaluate:evaluate_tasks")(**given), as_json, terminal.tasks_text)

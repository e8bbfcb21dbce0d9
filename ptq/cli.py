"""The command line: parse, call, print. torch is imported only once a command runs."""

import errno
import gc
import json
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import click
from click.core import ParameterSource

from ptq import cli_options as flags
from ptq.cli_options import GroupedCommand, StrictCommand, integer, option, under
from ptq.commands.early_checks import check_datasets, check_models, check_run
from ptq.recipe import CALIBRATORS, CHOICES, Recipe, bundled_recipes, with_overrides
from ptq.report import terminal
from ptq.util.errors import PtqError, first_line
from ptq.util.progress import is_main_process
from ptq.util.text import counted
from ptq.version import __version__

DISK_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
OUT_OF_MEMORY_SIGNS = ("out of memory", "can't allocate memory")
NOT_SETTINGS = ("dry_run", "overwrite", "trust_remote_code", "revision")
QUANTIZE_EXAMPLES = """\b
Examples:
  ptq quantize MODEL --dry-run               the size, memory and time, and what can load the result
  ptq quantize MODEL                         4 bits, for vLLM or transformers
  ptq quantize MODEL --dataset chats.jsonl   calibrated on your own text
  ptq quantize MODEL --method fp8            FP8, for throughput
  ptq quantize MODEL --weights q4_k_m        a GGUF file, for llama.cpp or Ollama
  ptq quantize MODEL --format mlx --asym     for mlx-lm; --format onnx for onnxruntime-genai
  ptq quantize MODEL --target-size 5GB       as accurate as that size allows"""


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


@contextmanager
def _importing() -> Iterator[None]:
    """What torch and transformers make on import lives to the end. Searching it for garbage takes over a second."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def typed(options: dict[str, Any]) -> dict[str, Any]:
    """Only the flags that were typed, so that the rest can come from a recipe or a default."""
    source = click.get_current_context().get_parameter_source
    given = {name: value for name, value in options.items() if source(name) is ParameterSource.COMMANDLINE}
    if datasets := given.pop("dataset", None):
        check_datasets(datasets)
        given |= {"datasets": list(datasets)} if len(datasets) > 1 else {"dataset": datasets[0]}
    return given


def show(result: dict[str, Any], as_json: bool, as_text: Callable[[dict[str, Any]], str]) -> None:
    click.echo(json.dumps(result, indent=2) if as_json else as_text(result))


@click.group(cls=Main, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(__version__, prog_name="ptq")
def main() -> None:
    """Quantize a language model, and measure what it lost.

    MODEL is a Hub id or a folder, of a model or a LoRA adapter. To start: ptq quantize HuggingFaceTB/SmolLM2-135M
    """


@main.command(cls=GroupedCommand, epilog=QUANTIZE_EXAMPLES)
@click.argument("model")
@under("Main options", flags.main_options)
@under("What is stored", flags.scheme_options)
@under("Calibration text", flags.text_options)
@under("The solver", flags.solver_options)
@under("Running and validating", flags.run_options)
@flags.common_options
def quantize(model: str, output: str | None, config: str | None, as_json: bool, **options: Any) -> None:
    """Quantize MODEL and validate the result."""
    given = typed(options)
    recipe = Recipe.from_yaml(config) if config else Recipe()
    settings = {name: value for name, value in given.items() if name not in NOT_SETTINGS}
    check_models([model])
    check_run(with_overrides(recipe, settings), output if is_main_process() else None, options["overwrite"])
    with _importing():
        from ptq.commands.quantize import quantize

    result = quantize(model, output, recipe, **given)
    if not is_main_process():
        return
    show(result, as_json, terminal.dry_run_text if options["dry_run"] else partial(terminal.quantize_text, model))
    if not result.get("passed", True):
        kl = result["validation"]["kl"]
        raise PtqError(f"The KL of {kl:.4f} is over --max-kl. The files are kept; try more bits.")


@main.command()
@click.argument("checkpoint")
@option("--format", required=True, type=click.Choice(CHOICES["format"][1:]), help="The files to write.")
@option("-o", "--output", metavar="DIR", help="The folder to write.", default_text="CHECKPOINT-FORMAT, here")
@option("--dtype", type=click.Choice(["float16", "float32"]), help="What an onnx-qdq graph computes in.")
@option("--overwrite", is_flag=True, help="Replace a checkpoint in the output folder.")
@flags.source_options
@flags.json_option
def export(checkpoint: str, as_json: bool, **options: Any) -> None:
    """Repack a compressed-tensors CHECKPOINT for another runtime, with no change of any code."""
    check_models([checkpoint])
    with _importing():
        from ptq.commands.export import export

    show(export(checkpoint, **typed(options)), as_json, terminal.export_text)


@main.command()
@click.argument("model")
@option("-o", "--output", metavar="FILE", help="The file to write.", default_text="MODEL-calibration.safetensors")
@option("--method", type=click.Choice(CALIBRATORS), help="How each range is chosen.", default_text="mse")
@option("--percentile", type=float, metavar="P", help="For --method percentile.", default_text="99.99")
@option("--activations", type=click.Choice(["int8", "fp8"]), help="The type to choose ranges for.", default_text="int8")
@option("--plot", metavar="IMAGE", help="Draw the worst layers' histograms, with all four calibrators' thresholds.")
@integer("--top", type=click.IntRange(0), default=20, show_default=True, help="Layers to list; 0 for all.")
@flags.text_options
@option("--overwrite", is_flag=True, help="Replace the output file.")
@flags.common_options
def calibrate(model: str, top: int, as_json: bool, **options: Any) -> None:
    """Measure the range of every layer's input, for `ptq quantize --calibration`."""
    given = typed(options)
    check_models([model])
    with _importing():
        from ptq.commands.calibrate import collect

    show(collect(model, **given), as_json, lambda result: terminal.calibrate_text(result, top))


@main.command()
@click.argument("model")
@flags.source_options
@flags.json_option
def inspect(model: str, trust_remote_code: bool, revision: str | None, as_json: bool) -> None:
    """Summarize a compressed-tensors checkpoint or a GGUF file, and check it for damage."""
    check_models([model])
    with _importing():
        from ptq.commands.inspect import inspect

    result = inspect(model, trust_remote_code, revision)
    show(result, as_json, terminal.inspect_text)
    if result["damage"]:
        faults = counted(len(result["damage"]), "fault")
        raise PtqError(f"{model} has {faults}. Copy it again, or quantize its original again.")


@main.command()
@click.argument("model")
@option("--prompt", required=True, metavar="TEXT", help="Sent as a user's message, if the model has a chat template.")
@option("--raw", is_flag=True, help="Continue the prompt as it is, without the chat template.")
@integer("--tokens", type=click.IntRange(1), help="The most tokens to generate.", default_text="128")
@flags.backend_option
@flags.common_options
def generate(model: str, prompt: str, as_json: bool, **options: Any) -> None:
    """Stream MODEL's greedy answer to a prompt, and say how fast it came."""
    check_models([model])
    with _importing():
        from ptq.commands.generate import generate

    def print_as_it_comes(text: str) -> None:
        if not as_json:
            click.echo(text, nl=False)

    result = generate(model, prompt, print_as_it_comes, **typed(options))
    show(result, as_json, lambda _: "")  # the text is out already, and lacks only a line end
    click.echo(terminal.generate_text(result), err=True)


@main.command()
@click.argument("model")
@option("--reference", metavar="MODEL", help="Also measure this model, such as the original.")
@integer("--prompt-tokens", type=click.IntRange(1), help="Length of the random prompt.", default_text="512")
@integer("--tokens", type=click.IntRange(1), help="Number of tokens to decode.", default_text="64")
@option("--compile", "compiled", is_flag=True, help="Decode with the model's own code, under torch.compile.")
@flags.backend_option
@flags.common_options
def bench(model: str, as_json: bool, **options: Any) -> None:
    """Measure prefill and decoding speed at batch 1, and memory."""
    check_models([model, options["reference"]])
    with _importing():
        from ptq.commands.bench import bench

    show(bench(model, **typed(options)), as_json, terminal.bench_text)


@main.command()
def recipes() -> None:
    """List the recipes that `ptq quantize --config` takes by name."""
    click.echo(terminal.recipes_text({name: path.read_text("utf-8") for name, path in bundled_recipes().items()}))


@main.command(cls=GroupedCommand)
@click.argument("candidates", nargs=-1, required=True)
@under(
    "Main options",
    option("--reference", required=True, metavar="MODEL", help="The original."),
    option("--report", metavar="FILE.html", help="Write a page of KL against size, and of where each differs."),
    option("--prompt", "prompts", multiple=True, metavar="TEXT", help="Answer this in the report. May be repeated."),
)
@under(
    "Text",
    flags.scored_text_options,
    integer("--windows", help="Of each dataset.", default_text="16,384 tokens' worth; 131,072 on a GPU"),
)
@under("Tasks", flags.task_options(required=False))
@flags.template_option
@flags.backend_option
@flags.device_options
@flags.trust_option
@flags.base_option
@flags.json_option
def compare(candidates: tuple[str, ...], reference: str, as_json: bool, **options: Any) -> None:
    """Rank CANDIDATES, any tool's checkpoints or GGUF files, by how near they stay to the original."""
    given = typed(options)
    check_models([*candidates, reference])
    with _importing():
        from ptq.commands.compare import compare

    show(compare(candidates, reference, **given), as_json, terminal.compare_text)


@main.group(name="eval", cls=Main)
def evaluate() -> None:
    """Score a model, quantized or not."""


@evaluate.command()
@click.argument("model")
@flags.scored_text_options
@integer("--windows", help="Score only each dataset's first N windows.", default_text="all")
@option(
    "--reference",
    metavar="MODEL",
    help="Also score this model, and give the KL divergence from it. A GGUF file needs it.",
)
@flags.template_option
@flags.backend_option
@flags.common_options
def perplexity(model: str, as_json: bool, **options: Any) -> None:
    """Measure perplexity as the papers do: the text is tokenized whole, in windows that do not overlap."""
    given = typed(options)
    check_models([model, options["reference"]])
    with _importing():
        from ptq.commands.perplexity import perplexity

    show(perplexity(model, **given), as_json, terminal.perplexity_text)


@evaluate.command(name="tasks")
@click.argument("model")
@flags.task_options(required=True)
@option("--reference", metavar="MODEL", help="Also score this model, and give the recovery and the flipped answers.")
@flags.template_option
@flags.backend_option
@flags.common_options
def evaluate_tasks(model: str, as_json: bool, **options: Any) -> None:
    """Score tasks with lm-evaluation-harness."""
    check_models([model, options["reference"]])
    with _importing():
        from ptq.commands.tasks import evaluate_tasks

    show(evaluate_tasks(model, **typed(options)), as_json, terminal.tasks_text)

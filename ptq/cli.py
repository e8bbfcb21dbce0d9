"""The command line: parse, call, print. torch is imported only once a command runs."""

import errno
import json
import os
import sys
from collections.abc import Callable
from typing import Any

import click
import yaml
from click.core import ParameterSource

from ptq.formats.gguf_types import GGUF_MIXES
from ptq.formats.scheme import ELEMENTS
from ptq.recipe import CALIBRATORS, CHOICES, Recipe
from ptq.report import terminal
from ptq.util.errors import PtqError, first_line
from ptq.util.progress import is_main_process
from ptq.util.settings_files import without_repeats
from ptq.util.text import counted
from ptq.version import __version__

Command = Callable[..., None]
Decorator = Callable[[Command], Command]

DISK_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
OUT_OF_MEMORY_SIGNS = ("out of memory", "can't allocate memory")
DATASET_HELP = (
    "A file, a folder or a Hub dataset. Options may follow, as in data.csv,column=body: "
    "config, split, column, delimiter, header, encoding."
)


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


def option(*names: str, help: str, default_text: str | None = None, **more: Any) -> Decorator:
    """Defaults live in the recipe and the commands, so here they are only text."""
    if default_text:
        help += f"  [default: {default_text}]"
    return click.option(*names, help=help, **more)


def choice(flag: str, **more: Any) -> Decorator:
    setting = flag.removeprefix("--").replace("-", "_")
    return option(flag, type=click.Choice(CHOICES[setting]), **more)


def integer(flag: str, type: Any = int, metavar: str = "N", **more: Any) -> Decorator:
    return option(flag, type=type, metavar=metavar, **more)


def together(*decorators: Decorator) -> Decorator:
    def apply(command: Command) -> Command:
        for decorator in reversed(decorators):
            command = decorator(command)
        return command

    return apply


def _only_one(_context: click.Context, _parameter: click.Parameter, datasets: tuple[str, ...]) -> str | None:
    if len(datasets) > 1:
        raise click.BadParameter("it takes one dataset. To use several files, put them in one folder and pass that.")
    return datasets[0] if datasets else None


def dataset_option(flag: str, **more: Any) -> Decorator:
    return option(flag, metavar="DATASET", multiple=True, callback=_only_one, **more)


def _parse_chat_options(_context: click.Context, _parameter: click.Parameter, pairs: tuple[str, ...]) -> dict[str, Any]:
    options = []
    for pair in pairs:
        try:
            name, value = pair.split("=", 1)
            options.append((name, yaml.safe_load(value)))
        except (ValueError, yaml.YAMLError) as error:
            raise click.BadParameter("write NAME=VALUE, such as enable_thinking=false.") from error
    return without_repeats(options)


json_option = option("--json", "as_json", is_flag=True, help="Print the result as one JSON object.")
source_options = together(
    option("--revision", metavar="REVISION", help="A branch, tag or commit of MODEL on the Hub.", default_text="main"),
    option("--trust-remote-code", is_flag=True, help="Run Python code that comes with the model."),
)
template_option = option(
    "--gguf-template",
    metavar="FILE",
    help="An unquantized GGUF of the original, if ptq does not know its architecture.",
)
backend_option = option(
    "--backend",
    type=click.Choice(["auto", "cuda", "reference"]),
    help="Run quantized layers on ptq's CUDA kernels, or in plain torch.",
    default_text="cuda on a GPU",
)
common_options = together(
    option("--device", metavar="DEVICE", help="cpu, cuda or cuda:N.", default_text="a GPU if there is one"),
    choice("--dtype", help="The dtype to compute in.", default_text="auto"),
    source_options,
    json_option,
)
text_options = together(
    dataset_option("--dataset", help=f"Calibration text. {DATASET_HELP}", default_text="self, the model's own text"),
    integer("--samples", help="Number of calibration sequences.", default_text="scaled to the model"),
    integer("--seq-len", help="Tokens per calibration sequence.", default_text="512"),
    integer("--seed", help="Random seed for choosing the text.", default_text="0"),
    option(
        "--chat-option",
        "chat_options",
        multiple=True,
        metavar="NAME=VALUE",
        callback=_parse_chat_options,
        help="Set a variable of the chat template, such as enable_thinking=false.",
    ),
)
scheme_options = together(
    integer("--bits", help="Bit width of integer weights; short for --weights intN.", default_text="4"),
    option(
        "--weights",
        type=click.Choice(CHOICES["weights"], case_sensitive=False),
        metavar="TYPE",
        help=f"The weights' type: {', '.join(ELEMENTS)}. Or a GGUF mix for llama.cpp: {', '.join(GGUF_MIXES)}.",
    ),
    choice("--format", help="The files to write.", default_text="gguf for a GGUF mix, else compressed-tensors"),
    template_option,
    choice("--embeddings", help="Quantize the embeddings too, and with them a tied head.", default_text="no"),
    choice("--granularity", help="What one weight scale covers.", default_text="group; block for fp8"),
    integer("--group-size", help="Weights per scale, or the side of a block.", default_text="128, 64 or 32, as fits"),
    choice(
        "--block-scales", help="FP8 blocks' scales. DeepGEMM keeps only powers of two.", default_text="power-of-two"
    ),
    option("--sym/--asym", "symmetric", help="Without or with zero points.", default_text="sym"),
    choice("--activations", help="Quantize the layers' inputs too, to this type.", default_text="none"),
    option(
        "--static/--dynamic",
        help="Store a calibrated activation scale for each layer, or compute scales at run time.",
        default_text="dynamic",
    ),
    choice("--kv-cache", help="Store calibrated scales for a KV cache of this type."),
    option(
        "--ignore",
        multiple=True,
        metavar="PATTERN",
        help="Leave layers unquantized, such as mlp, layers.0, *_proj or re:REGEX. May be repeated.",
    ),
    option(
        "--target-bits",
        type=float,
        metavar="X",
        help="Choose each layer's bit width, to average at most X bits per weight with the scales.",
    ),
    option("--target-size", metavar="SIZE", help="Choose each layer's bit width, to fit weight files of, say, 5GB."),
)
solver_options = together(
    option(
        "--rotate/--no-rotate",
        help="Fuse rotations into the weights, to spread their outliers. A tied head becomes a second matrix.",
        default_text="where it helps and costs no bytes",
    ),
    choice(
        "--self-text",
        help="varied cuts and joins the model's own samples, so that some start in mid-document and some are long.",
        default_text="varied",
    ),
    choice(
        "--calibrator",
        help="How ranges are chosen: those of static activations if there are any, else those of the weights.",
        default_text="mse",
    ),
    choice("--kv-calibrator", help="How the KV cache's ranges are chosen.", default_text="--calibrator, or minmax"),
    option("--percentile", type=float, metavar="P", help="For the percentile calibrator.", default_text="99.99"),
    option("--calibration", metavar="FILE", help="Take ranges from a file of `ptq calibrate`, in place of text."),
    option(
        "--track/--no-track",
        help="GPTQ also corrects the errors of earlier layers. --no-track is classic GPTQ.",
        default_text="track",
    ),
    option(
        "--act-order/--no-act-order",
        help="GPTQ rounds the columns with the largest inputs first.",
        default_text="act-order",
    ),
    option(
        "--damp",
        type=float,
        metavar="X",
        help="GPTQ's damping, as a share of the Hessian's mean diagonal.",
        default_text="0.08",
    ),
    integer("--tune", metavar="STEPS", help="Finish with gradient descent on scales and norms. --effort max does."),
)
run_options = together(
    option("--dry-run", is_flag=True, help="Print the plan, and read no weights."),
    integer("--tensor-parallel", help="Warn if the result cannot be split over N GPUs."),
    option("--max-memory", metavar="SIZE", help="Use at most this much of the device's memory, such as 24GiB."),
    option("--validate/--no-validate", help="Reload the result and compare it with the original.", default_text="on"),
    dataset_option("--eval-dataset", help="Text to validate on.", default_text="held out of --dataset"),
    option("--max-kl", type=float, metavar="X", help="Fail if the KL divergence is higher. The files are kept."),
    option("--overwrite", is_flag=True, help="Replace a checkpoint, or another unfinished run, in the output folder."),
)


def typed(options: dict[str, Any]) -> dict[str, Any]:
    """Only the flags that were typed, so that the rest can come from a recipe or a default."""
    source = click.get_current_context().get_parameter_source
    return {name: value for name, value in options.items() if source(name) is ParameterSource.COMMANDLINE}


def show(result: dict[str, Any], as_json: bool, as_text: Callable[[dict[str, Any]], str]) -> None:
    click.echo(json.dumps(result, indent=2) if as_json else as_text(result))


@click.group(cls=Main, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(__version__, prog_name="ptq")
def main() -> None:
    """Quantize a language model, and measure what it lost.

    MODEL is a Hugging Face Hub id or a folder. To start: ptq quantize HuggingFaceTB/SmolLM2-135M
    """


@main.command()
@click.argument("model")
@option("-o", "--output", metavar="DIR", help="The folder to write.", default_text="such as MODEL-W4A16, here")
@choice(
    "--method",
    help="auto combines AWQ, GPTQ and refinement; rtn rounds to nearest; fp8 and int8 are W8A8 presets.",
    default_text="auto",
)
@choice(
    "--effort",
    help="low takes less text and fewer steps. max takes a million tokens and tunes. --dry-run prints their times.",
    default_text="default",
)
@option("--config", metavar="RECIPE", help="A YAML file, a bundled recipe's name, or a ptq.json. Flags override it.")
@scheme_options
@text_options
@solver_options
@run_options
@common_options
def quantize(model: str, output: str | None, config: str | None, as_json: bool, **options: Any) -> None:
    """Quantize MODEL and validate the result."""
    recipe = Recipe.from_yaml(config) if config else None
    from ptq.commands.quantize import quantize

    result = quantize(model, output, recipe, **typed(options))
    if not is_main_process():
        return
    show(result, as_json, terminal.dry_run_text if options["dry_run"] else terminal.quantize_text)
    if not result.get("passed", True):
        kl = result["validation"]["kl"]
        raise PtqError(f"The KL of {kl:.4f} is over --max-kl. The files are kept; try more bits or smaller groups.")


@main.command()
@click.argument("model")
@option("-o", "--output", metavar="FILE", help="The file to write.", default_text="MODEL-calibration.safetensors")
@option("--method", type=click.Choice(CALIBRATORS), help="How each range is chosen.", default_text="mse")
@option("--percentile", type=float, metavar="P", help="For --method percentile.", default_text="99.99")
@option("--activations", type=click.Choice(["int8", "fp8"]), help="The type to choose ranges for.", default_text="int8")
@option("--plot", metavar="IMAGE", help="Draw the worst layers' histograms, with all four calibrators' thresholds.")
@integer("--top", type=click.IntRange(0), default=20, show_default=True, help="Layers to list; 0 for all.")
@text_options
@option("--overwrite", is_flag=True, help="Replace the output file.")
@common_options
def calibrate(model: str, top: int, as_json: bool, **options: Any) -> None:
    """Measure the range of every layer's input, for `ptq quantize --calibration`."""
    from ptq.commands.calibrate import collect

    show(collect(model, **typed(options)), as_json, lambda result: terminal.calibrate_text(result, top))


@main.command()
@click.argument("model")
@source_options
@json_option
def inspect(model: str, trust_remote_code: bool, revision: str | None, as_json: bool) -> None:
    """Summarize a compressed-tensors checkpoint or a GGUF file, and check it for damage."""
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
@backend_option
@common_options
def generate(model: str, prompt: str, as_json: bool, **options: Any) -> None:
    """Stream MODEL's greedy answer to a prompt, and say how fast it came."""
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
@option("--compile", "compiled", is_flag=True, help="Decode under torch.compile, with CUDA graphs on a GPU.")
@backend_option
@common_options
def bench(model: str, as_json: bool, **options: Any) -> None:
    """Measure prefill and decoding speed at batch 1, and memory."""
    from ptq.commands.bench import bench

    show(bench(model, **typed(options)), as_json, terminal.bench_text)


@main.group(name="eval")
def evaluate() -> None:
    """Score a model, quantized or not."""


@evaluate.command()
@click.argument("model")
@dataset_option("--dataset", help=f"Text to score. {DATASET_HELP}", default_text="WikiText-2's test split")
@integer("--seq-len", help="Tokens per window.", default_text="2048, or the model's limit")
@integer("--windows", help="Score only the first N windows.", default_text="all")
@option("--bos", is_flag=True, help="Open every window with the BOS token, as Gemma needs. The papers do not.")
@option(
    "--reference",
    metavar="MODEL",
    help="Also score this model, and give the KL divergence from it. A GGUF file needs it.",
)
@template_option
@backend_option
@common_options
def perplexity(model: str, as_json: bool, **options: Any) -> None:
    """Measure perplexity as the papers do: the text is tokenized whole, in windows that do not overlap."""
    from ptq.commands.perplexity import perplexity

    show(perplexity(model, **typed(options)), as_json, terminal.perplexity_text)

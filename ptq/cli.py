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

import ptq
from ptq import display
from ptq.errors import PtqError, first_line
from ptq.progress import speaks
from ptq.recipe import CHOICES, Recipe

Command = Callable[..., None]
SOURCE_HELP = "A file, a folder or a Hub dataset, with any of ,config=C ,split=S ,column=K"

JSON = click.option("--json", "as_json", is_flag=True, help="Print the result as one JSON object.")
TRUST = click.option("--trust-remote-code", is_flag=True, help="Run code that comes with the model.")
BACKEND = click.option(
    "--backend", type=click.Choice(["auto", "cuda", "reference"]), help="ptq's kernels, or plain torch."
)


class Main(click.Group):
    """Turns what a user can mend into a short message."""

    def invoke(self, ctx: click.Context) -> Any:
        os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
        if not sys.stderr.isatty():
            os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
        try:
            return super().invoke(ctx)
        except PtqError as error:
            raise click.ClickException(str(error)) from error
        except OSError as error:
            if error.errno in (None, errno.EPIPE):
                raise
            is_full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
            remedy = "Free some space, then repeat the command to go on." if is_full else "Check the path."
            raise click.ClickException(f"{error.strerror}: {error.filename or 'the output'}. {remedy}") from error
        except (MemoryError, RuntimeError) as error:
            if not isinstance(error, MemoryError) and not any(
                sign in str(error) for sign in ("out of memory", "can't allocate memory")
            ):
                raise
            raise click.ClickException(
                f"Out of memory ({first_line(error)[:80]}). Free the device, lower --seq-len, or give "
                "`ptq quantize` a --max-memory below what is free."
            ) from error
        except KeyboardInterrupt:
            hint = " Repeat the command to go on from the last finished block." * (ctx.invoked_subcommand == "quantize")
            click.echo(f"\nInterrupted.{hint}", err=True)
            ctx.exit(130)


def choice(flag: str, text: str, **more: Any) -> Callable[[Command], Command]:
    return click.option(flag, type=click.Choice(CHOICES[flag[2:].replace("-", "_")]), help=text, **more)


def chat_options(_: click.Context, __: click.Parameter, pairs: tuple[str, ...]) -> dict[str, Any]:
    try:
        return {name: yaml.safe_load(value) for name, value in (pair.split("=", 1) for pair in pairs)}
    except (ValueError, yaml.YAMLError) as error:
        raise click.BadParameter("write NAME=VALUE, such as enable_thinking=false.") from error


def data_options(command: Command) -> Command:
    for option in (
        click.option(
            "--chat-option",
            "chat_options",
            multiple=True,
            metavar="NAME=VALUE",
            callback=chat_options,
            help="A variable of the chat template, such as enable_thinking=false.",
        ),
        click.option("--seed", type=int, help="Chooses the text.  [default: 0]"),
        click.option("--seq-len", type=int, metavar="N", help="Tokens in a row.  [default: 512]"),
        click.option("--samples", type=int, metavar="N", help="Rows.  [default: 20 tokens per widest input column]"),
        click.option("--dataset", metavar="SOURCE", help=f"{SOURCE_HELP}.  [default: self, the model's own samples]"),
    ):
        command = option(command)
    return command


def common_options(command: Command) -> Command:
    for option in (
        JSON,
        TRUST,
        choice("--dtype", "What to compute in.  [default: auto]"),
        click.option("--device", metavar="DEVICE", help="cpu, cuda or cuda:N.  [default: a GPU if there is one]"),
    ):
        command = option(command)
    return command


def given(options: dict[str, Any]) -> dict[str, Any]:
    """Only the flags that were typed, so that the rest can come from a recipe or a default."""
    source = click.get_current_context().get_parameter_source
    return {name: value for name, value in options.items() if source(name) is ParameterSource.COMMANDLINE}


def show(result: dict[str, Any], as_json: bool, as_text: Callable[[dict[str, Any]], str]) -> None:
    click.echo(json.dumps(result, indent=2) if as_json else as_text(result))


@click.group(cls=Main, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(ptq.__version__, prog_name="ptq")
def main() -> None:
    """Quantize a language model, and measure what it lost.

    MODEL is a Hugging Face Hub id or a folder. To start: ptq quantize HuggingFaceTB/SmolLM2-135M
    """


@main.command()
@click.argument("model")
@click.option("-o", "--output", metavar="DIR", help="Where to write.  [default: like MODEL-W4A16, here]")
@choice("--method", "auto composes AWQ, GPTQ and refinement; fp8 and int8 are W8A8 presets.  [default: auto]")
@click.option("--config", metavar="RECIPE", help="A YAML file, or the name of a bundled recipe. Flags override it.")
@click.option("--bits", type=int, metavar="N", help="Short for --weights intN.  [default: 4]")
@choice("--weights", "The weights' type. fp8 is E4M3.")
@choice("--activations", "The activations' type.")
@click.option("--static/--dynamic", help="Store one calibrated activation scale per layer, or measure as it runs.")
@choice("--kv-cache", "Store calibrated scales for keys and values.")
@choice("--granularity", "What one weight scale covers.")
@click.option("--group-size", type=int, metavar="N", help="Or a block's side.  [default: 128, 64 or 32, as fits]")
@click.option("--sym/--asym", "symmetric", help="Without or with zero points.  [default: sym]")
@click.option("--ignore", multiple=True, metavar="PATTERN", help="Leave layers alone: mlp, layers.0, *_proj, re:REGEX.")
@click.option("--target-bits", type=float, metavar="X", help="Mix widths, to at most X bits per weight with scales.")
@click.option("--target-size", metavar="SIZE", help="Mix widths, so that the weight files take at most, say, 5GB.")
@choice("--calibrator", "Chooses ranges: of static activations if there are any, else of weights.  [default: mse]")
@click.option("--percentile", type=float, metavar="P", help="For --calibrator percentile.  [default: 99.99]")
@click.option("--calibration", metavar="FILE", help="Use a file from `ptq calibrate` in place of text.")
@data_options
@click.option("--track/--no-track", help="GPTQ aims at the original model's outputs.  [default: track]")
@click.option("--act-order/--no-act-order", help="GPTQ rounds the most active columns first.  [default: act-order]")
@click.option("--damp", type=float, metavar="X", help="GPTQ's damping, as a share of the Hessian's mean diagonal.")
@click.option("--tune", type=int, metavar="STEPS", help="Then tune scales and norms on the KL. For 2 and 3 bits.")
@click.option("--dry-run", is_flag=True, help="Print the plan, and read no weights.")
@click.option("--tensor-parallel", type=int, metavar="N", help="Warn if the result cannot be split over N GPUs.")
@click.option("--max-memory", metavar="SIZE", help="Take at most, say, 24GiB of the device. Activations spill.")
@click.option("--validate/--no-validate", help="Reload the result and compare it with the original.  [default: on]")
@click.option("--eval-dataset", metavar="SOURCE", help="Validate on this.  [default: rows held out of --dataset]")
@click.option("--max-kl", type=float, metavar="X", help="Fail if the KL is higher. The files are kept.")
@click.option(
    "--overwrite", is_flag=True, help="Replace a checkpoint, or a different unfinished run, in the output folder."
)
@common_options
def quantize(model: str, output: str | None, config: str | None, as_json: bool, **options: Any) -> None:
    """Quantize MODEL and validate the result."""
    result = ptq.quantize(model, output, Recipe.from_yaml(config) if config else None, **given(options))
    if not speaks():
        return
    show(result, as_json, display.plan if options["dry_run"] else display.quantization)
    if not result.get("passed", True):
        kl = result["validation"]["kl"]
        raise PtqError(f"The KL of {kl:.4f} is over --max-kl. The files are kept; try more bits or smaller groups.")


@main.command()
@click.argument("model")
@click.option("--method", type=click.Choice(CHOICES["calibrator"]), help="The calibrator.  [default: mse]")
@click.option("-o", "--output", metavar="FILE", help="Where to write.  [default: MODEL-calibration.safetensors]")
@click.option("--percentile", type=float, metavar="P", help="For --method percentile.  [default: 99.99]")
@click.option("--activations", type=click.Choice(["int8", "fp8"]), help="The grid to report on.  [default: int8]")
@click.option("--plot", metavar="IMAGE", help="Draw the worst layers' histograms, with all four thresholds.")
@click.option("--top", type=click.IntRange(0), default=20, show_default=True, help="Layers to list; 0 for all.")
@data_options
@click.option("--overwrite", is_flag=True, help="Replace the output file.")
@common_options
def calibrate(model: str, top: int, as_json: bool, **options: Any) -> None:
    """Measure the range of every layer's input, for `ptq quantize --calibration`."""
    result = ptq.calibrate.collect(model, **given(options))
    show(result, as_json, lambda result: display.calibration(result, top or None))


@main.command()
@click.argument("model")
@TRUST
@JSON
def inspect(model: str, trust_remote_code: bool, as_json: bool) -> None:
    """Summarize a compressed-tensors checkpoint, and check it for damage."""
    from ptq.evaluate import inspection

    result = inspection.inspect(model, trust_remote_code)
    show(result, as_json, display.inspection)
    if result["damage"]:
        raise PtqError(f"{model} has {len(result['damage'])} faults. Copy it again, or quantize its original again.")


@main.command()
@click.argument("model")
@click.option("--prompt", required=True, metavar="TEXT", help="A user's turn, if the model has a chat template.")
@click.option("--raw", is_flag=True, help="Continue the prompt as it is, without the template.")
@click.option("--tokens", type=click.IntRange(1), metavar="N", help="The most to write.  [default: 128]")
@BACKEND
@common_options
def generate(model: str, prompt: str, as_json: bool, **options: Any) -> None:
    """Stream MODEL's most likely answer, and say how fast it came."""
    from ptq.evaluate import generation

    result = generation.generate(
        model, prompt, lambda text: click.echo("" if as_json else text, nl=False), **given(options)
    )
    show(result, as_json, lambda _: "")
    click.echo(display.generation(result), err=True)


@main.command()
@click.argument("model")
@click.option("--reference", metavar="MODEL", help="Also measure this model, such as the original.")
@click.option("--prompt-tokens", type=click.IntRange(1), metavar="N", help="To read.  [default: 512]")
@click.option("--tokens", type=click.IntRange(1), metavar="N", help="To decode.  [default: 64]")
@click.option("--compile", "compiled", is_flag=True, help="Decode under torch.compile, with CUDA graphs on a card.")
@BACKEND
@common_options
def bench(model: str, as_json: bool, **options: Any) -> None:
    """Measure prefill and decoding speed at batch 1, and memory."""
    from ptq.evaluate.bench import bench

    show(bench(model, **given(options)), as_json, display.bench)


@main.group(name="eval")
def evaluate() -> None:
    """Score a model, quantized or not."""


@evaluate.command()
@click.argument("model")
@click.option("--dataset", metavar="SOURCE", help=f"{SOURCE_HELP}.  [default: WikiText-2's test split]")
@click.option("--seq-len", type=int, metavar="N", help="Tokens in a window.  [default: 2048, or the model's limit]")
@click.option("--windows", type=int, metavar="N", help="Score only the first N.  [default: all]")
@click.option("--reference", metavar="MODEL", help="Also score this model, and the KL divergence from it.")
@BACKEND
@common_options
def perplexity(model: str, as_json: bool, **options: Any) -> None:
    """Perplexity as the papers measure it: the text tokenized whole, in windows that do not overlap."""
    show(ptq.perplexity(model, **given(options)), as_json, display.evaluation)

"""The commands' flags. Their defaults live in the recipe and the commands, so here those are only text."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import click
import yaml
from click.shell_completion import CompletionItem

from ptq.formats.gguf_types import GGUF_MIXES
from ptq.formats.scheme import ELEMENTS
from ptq.recipe import CHOICES, bundled_recipes
from ptq.util.settings_files import without_repeats

Command = Callable[..., None]
Decorator = Callable[[Command], Command]
DATASET_HELP = (
    "A file, a folder or a Hub dataset; may be repeated. Options may follow, as in data.csv,column=body: "
    "config, split, column, delimiter, header, encoding."
)
METHOD_HELP = """\b
How the weights are rounded.  [default: auto]
auto  rotation, AWQ, GPTQ and refinement: the most accurate
gptq  makes up for each rounding error in later weights
awq   rescales channels to protect the important ones
rtn   rounds to nearest: needs no text, and loses most
fp8   FP8 weights and activations, for Ada and later
int8  INT8 weights and activations, smoothed, by GPTQ"""


class StrictCommand(click.Command):
    """Refuses an option that is given twice, where click would keep the last."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        _, _, given = self.make_parser(ctx).parse_args(list(args))
        for parameter in given:
            is_single = isinstance(parameter, click.Option) and not (parameter.multiple or parameter.is_flag)
            if is_single and given.count(parameter) > 1 and not ctx.resilient_parsing:
                raise click.UsageError(f"{parameter.opts[-1]} is given twice, and takes one value.", ctx)
        return super().parse_args(ctx, args)


class GroupedCommand(StrictCommand):
    """Lists its options under their headings."""

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        rows = defaultdict(list)
        for parameter in self.get_params(ctx):
            if isinstance(parameter, click.Option) and (row := parameter.get_help_record(ctx)):
                rows[getattr(parameter, "heading", "General")].append(row)
        for heading, own_rows in rows.items():
            with formatter.section(heading):
                formatter.write_dl(own_rows)


def under(heading: str, *decorators: Decorator) -> Decorator:
    def apply(command: Any) -> Command:
        start = len(getattr(command, "__click_params__", ()))
        command = together(*decorators)(command)
        for parameter in command.__click_params__[start:]:
            parameter.heading = heading
        return command

    return apply


def option(*names: str, help: str, default_text: str | None = None, **more: Any) -> Decorator:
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


def datasets_option(**more: Any) -> Decorator:
    return option("--dataset", metavar="DATASET", multiple=True, **more)


def _split_at_commas(_context: click.Context, _parameter: click.Parameter, values: tuple[str, ...]) -> list[str]:
    return [name for value in values for name in value.split(",") if name]


def _complete_recipe(_context: click.Context, _parameter: click.Parameter, typed: str) -> list[CompletionItem]:
    names = [CompletionItem(name) for name in bundled_recipes() if name.startswith(typed)]
    return names or [CompletionItem(typed, type="file")]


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
trust_option = option("--trust-remote-code", is_flag=True, help="Run Python code that comes with the model.")
source_options = together(
    option("--revision", metavar="REVISION", help="A branch, tag or commit of MODEL on the Hub.", default_text="main"),
    trust_option,
)
template_option = option(
    "--gguf-template",
    metavar="FILE",
    help="An unquantized GGUF of the original, if ptq does not know its architecture.",
)
backend_option = option(
    "--backend",
    type=click.Choice(["auto", "cuda", "cpu", "reference"]),
    help="Run quantized layers on ptq's CUDA kernels, on PyTorch's CPU kernels, or in plain torch.",
    default_text="that of the device",
)
text_options = together(
    datasets_option(help=f"Calibration text. {DATASET_HELP}", default_text="self, the model's own text"),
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
    choice(
        "--format",
        metavar="FORMAT",
        help=f"The files to write: {', '.join(CHOICES['format'])}.",
        default_text="the first, or gguf for a GGUF mix",
    ),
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
main_options = together(
    option("-o", "--output", metavar="DIR", help="The folder to write.", default_text="such as MODEL-W4A16, here"),
    choice("--method", help=METHOD_HELP, metavar="METHOD"),
    choice(
        "--effort",
        help="low takes less text and fewer steps. max takes a million tokens and tunes. --dry-run prints their times.",
        default_text="default",
    ),
    option(
        "--config",
        metavar="RECIPE",
        shell_complete=_complete_recipe,
        help="A name from `ptq recipes`, a YAML file, or a ptq.json. Flags override it.",
    ),
    option("--dry-run", is_flag=True, help="Print the plan, and read no weights."),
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
    integer("--tensor-parallel", help="Warn if the result cannot be split over N GPUs."),
    option("--max-memory", metavar="SIZE", help="Use at most this much of the device's memory, such as 24GiB."),
    option("--validate/--no-validate", help="Reload the result and compare it with the original.", default_text="on"),
    option(
        "--eval-dataset",
        metavar="DATASET",
        multiple=True,
        callback=_only_one,
        help="Text to validate on.",
        default_text="held out of --dataset",
    ),
    option("--max-kl", type=float, metavar="X", help="Fail if the KL divergence is higher. The files are kept."),
    option("--overwrite", is_flag=True, help="Replace a checkpoint, or another unfinished run, in the output folder."),
)
bos_option = option(
    "--bos", is_flag=True, help="Open every window with the BOS token, as Gemma needs. The papers do not."
)
scored_text_options = together(
    datasets_option(help=f"Text to score. {DATASET_HELP}", default_text="WikiText-2's test split"),
    integer("--seq-len", help="Tokens per window.", default_text="2048, or the model's limit"),
    bos_option,
)
device_options = together(
    option("--device", metavar="DEVICE", help="cpu, cuda or cuda:N.", default_text="a GPU if there is one"),
    choice("--dtype", help="The dtype to compute in.", default_text="auto"),
)
base_option = option("--base", metavar="MODEL", help="A LoRA adapter's base.", default_text="the one that it names")
common_options = together(device_options, source_options, base_option, json_option)


def task_options(required: bool) -> Decorator:
    return together(
        option(
            "--tasks",
            metavar="NAMES",
            multiple=True,
            required=required,
            callback=_split_at_commas,
            help="lm-evaluation-harness's tasks, or YAML files of your own, with commas between.",
        ),
        integer("--limit", type=click.IntRange(1), help="Ask only each task's first N questions.", default_text="all"),
        integer("--fewshot", type=click.IntRange(0), help="Examples ahead of a question.", default_text="the task's"),
        option("--chat", is_flag=True, help="Put the questions through the chat template."),
    )

"""The commands' flags. Their defaults live in the recipe and the commands, so here those are only text."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import click
import yaml
from click.shell_completion import CompletionItem

from ptq.formats.gguf_types import GGUF_MIXES
from ptq.formats.registry import FORMATS
from ptq.formats.scheme import ELEMENTS
from ptq.recipe import TYPES, WEIGHTS, bundled_recipes
from ptq.util.files import without_repeats

Command = Callable[..., None]
Decorator = Callable[[Command], Command]
DATASET_HELP = "A file, a folder or a Hub dataset, with any options, as in data.csv,column=body."
MAIN = "Options"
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
    """--help lists the main options. --help-all lists the others too, under their headings."""

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        rows = defaultdict(list)
        for parameter in self.get_params(ctx):
            if isinstance(parameter, click.Option) and (row := parameter.get_help_record(ctx)):
                rows[getattr(parameter, "heading", MAIN)].append(row)
        for heading in rows if ctx.meta.get("shows_all") else [MAIN]:
            with formatter.section(heading):
                formatter.write_dl(rows[heading])


class CommaChoice(click.Choice[str]):
    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> str:
        return ",".join([click.Choice.convert(self, each.strip(), param, ctx) for each in value.split(",")])


def _show_all_help(context: click.Context, _parameter: click.Parameter, is_given: bool) -> None:
    if is_given and not context.resilient_parsing:
        context.meta["shows_all"] = True
        click.echo(context.get_help())
        context.exit()


def together(*decorators: Decorator, heading: str | None = None) -> Decorator:
    def apply(command: Any) -> Command:
        start = len(getattr(command, "__click_params__", ()))
        for decorator in reversed(decorators):
            command = decorator(command)
        for parameter in command.__click_params__[start:] if heading else ():
            parameter.heading = heading
        return command

    return apply


def option(names: str, help: str, default: str | None = None, **more: Any) -> Decorator:
    """`names` are as in "-o --output". `default` is only shown."""
    return click.option(*names.split(), help=f"{help}  [default: {default}]" if default else help, **more)


def flag(names: str, help: str) -> Decorator:
    return option(names, help, is_flag=True)


def choice(name: str, help: str, default: str | None = None, **more: Any) -> Decorator:
    return option(name, help, default, type=TYPES[name.removeprefix("--").replace("-", "_")], **more)


def integer(name: str, help: str, default: str | None = None, least: int | None = None) -> Decorator:
    return option(name, help, default, type=int if least is None else click.IntRange(least), metavar="N")


def number(name: str, help: str, default: str | None = None) -> Decorator:
    return option(name, help, default, type=float, metavar="X")


def several(names: str, metavar: str, help: str, default: str | None = None, **more: Any) -> Decorator:
    return option(names, f"{help} May be repeated.", default, metavar=metavar, multiple=True, **more)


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


as_json = flag("--json as_json", "Print the result as one JSON object.")
trust = flag("--trust-remote-code", "Run Python code that comes with the model.")
revision = option("--revision", "A branch, tag or commit of MODEL on the Hub.", "main", metavar="REVISION")
base = option("--base", "A LoRA adapter's base.", "the one that it names", metavar="MODEL")
template = option("--gguf-template", "The original as a GGUF, if ptq does not know its architecture.", metavar="FILE")
backend = option(
    "--backend",
    "Run quantized layers on ptq's CUDA kernels, on PyTorch's CPU kernels, or in plain torch.",
    "that of the device",
    type=click.Choice(["auto", "cuda", "cpu", "reference"]),
)
device = together(
    option("--device", "cpu, cuda or cuda:N.", "a GPU if there is one", metavar="DEVICE"),
    choice("--dtype", "The dtype to compute in.", "auto"),
)
common = together(device, revision, trust, base, as_json)

calibration_dataset = several(
    "--dataset", "DATASET", f"Text, images or sound to calibrate on. {DATASET_HELP}", "a language model's own samples"
)
calibration_text = together(
    integer("--samples", "Number of calibration sequences, images or sounds.", "grows with the model"),
    integer("--seq-len", "Tokens per calibration sequence.", "512"),
    integer("--seed", "Random seed for choosing the text.", "0"),
    several(
        "--chat-option chat_options", "NAME=VALUE", "Set a chat template's variable.", callback=_parse_chat_options
    ),
    heading="Calibration text",
)
scored_text = together(
    several("--dataset", "DATASET", f"Text to score. {DATASET_HELP}", "WikiText-2's test split"),
    integer("--seq-len", "Tokens per window.", "2048, or the model's limit"),
    flag("--bos", "Open every window with the BOS token, as Gemma needs. The papers do not."),
)

_LADDER: dict[str, Any] = {"multiple": True, "callback": lambda _context, _parameter, values: ",".join(values)}
_main = together(
    option("-o --output", "The folder to write.", "./MODEL-W4A16", metavar="DIR"),
    option("--bits", "Bit width of integer weights, or of a trellis.", "4", metavar="N", **_LADDER),
    option(
        "--weights",
        f"The weights' type: {', '.join(ELEMENTS)}. Or a GGUF type for llama.cpp: {', '.join(GGUF_MIXES)}. "
        "Several, here or in --bits, make a ladder.",
        metavar="TYPE",
        type=CommaChoice(WEIGHTS, case_sensitive=False),
        **_LADDER,
    ),
    option("--target-size", "Choose each layer's bit width, to fit weight files of, say, 5GB.", metavar="SIZE"),
    number("--target-kl", "Make the smallest result whose KL divergence is under X."),
    option("--fit", "Make the most accurate result that serves --context tokens in, say, 8GiB.", metavar="SIZE"),
    option(
        "--format",
        f"The files to write: {', '.join(FORMATS)}.",
        "compressed-tensors, or gguf for a GGUF type",
        type=click.Choice(FORMATS),
        metavar="FORMAT",
    ),
    choice("--method", METHOD_HELP, metavar="METHOD"),
    choice("--effort", "Trade time for accuracy. --dry-run prints the time of each.", "default"),
    calibration_dataset,
    option(
        "--config",
        "A name from `ptq recipes`, a YAML file, or a ptq.json. Flags override it.",
        metavar="RECIPE",
        shell_complete=_complete_recipe,
    ),
    flag("--dry-run", "Print the plan, and read no weights."),
    flag("--overwrite", "Replace a result, or another unfinished run, in the output folder."),
    option("--help-all", "Show all options.", is_flag=True, is_eager=True, expose_value=False, callback=_show_all_help),
)
_scheme = together(
    number("--target-bits", "Choose each layer's bit width, to average at most X bits per weight with the scales."),
    choice("--embeddings", "Quantize the embeddings too, and with them a tied head.", "no"),
    choice("--granularity", "What one weight scale covers.", "group; block for fp8"),
    integer("--group-size", "Weights per scale, or the side of a block.", "128, 64 or 32, as fits"),
    choice("--block-scales", "FP8 blocks' scales. DeepGEMM keeps only powers of two.", "power-of-two"),
    option("--sym/--asym symmetric", "Without or with zero points.", "sym"),
    choice("--activations", "Quantize the layers' inputs too, to this type.", "none"),
    option("--static/--dynamic", "Store calibrated activation scales, or compute them at run time.", "dynamic"),
    choice("--kv-cache", "Store calibrated scales for a KV cache of this type."),
    several("--ignore", "PATTERN", "Leave layers unquantized, such as mlp, layers.0, *_proj or re:REGEX."),
    integer("--context", "The tokens that it is to serve at once.", "8192, or the model's limit"),
    option("--name", "The result's name, as in NAME-Q4_K_M.gguf and on its card.", metavar="NAME"),
    option("--max-shard-size", "Write the weights in files of at most this size, such as 5GB.", metavar="SIZE"),
    option("--llama-cpp", "A checkout, whose converter serves towers and unknown models.", "$LLAMA_CPP", metavar="DIR"),
    template,
    heading="What is stored",
)
_solver = together(
    option("--rotate/--no-rotate", "Rotate the weights, to spread their outliers.", "where it helps and is free"),
    choice(
        "--calibrator",
        "How ranges are chosen: of static activations if there are any, else of weights.",
        "mse; minmax for an encoder's activations",
    ),
    choice("--kv-calibrator", "How the KV cache's ranges are chosen.", "--calibrator, or minmax"),
    number("--percentile", "For the percentile calibrator.", "99.99"),
    option("--calibration", "Take ranges from a file of `ptq calibrate`, in place of text.", metavar="FILE"),
    option("--track/--no-track", "GPTQ also corrects earlier layers' errors. --no-track is classic GPTQ.", "track"),
    option("--act-order/--no-act-order", "GPTQ rounds the columns with the largest inputs first.", "act-order"),
    number("--damp", "GPTQ's damping, as a share of the Hessian's mean diagonal.", "chosen for each layer"),
    integer("--tune", "Finish with N steps of gradient descent on scales and norms, as --effort max does."),
    heading="The solver",
)
_running = together(
    integer("--tensor-parallel", "Check that the result can be split over N GPUs."),
    option("--max-memory", "Use at most this much of the device's memory, such as 24GiB.", metavar="SIZE"),
    option("--validate/--no-validate", "Reload the result and compare it with the original.", "on"),
    option("--eval-dataset", "Data to validate on.", "held out of --dataset", metavar="DATASET"),
    number("--max-kl", "Fail if the KL divergence is higher. The files are kept."),
    common,
    heading="Running and validating",
)
quantize = together(_main, _scheme, calibration_text, _solver, _running)


def tasks(required: bool) -> Decorator:
    names_help = "lm-evaluation-harness's tasks, or YAML files of your own, with commas between."
    return together(
        several("--tasks", "NAMES", names_help, required=required, callback=_split_at_commas),
        integer("--limit", "Ask only each task's first N questions.", "all", least=1),
        integer("--fewshot", "Examples ahead of a question.", "the task's", least=0),
        flag("--chat", "Put the questions through the chat template."),
    )

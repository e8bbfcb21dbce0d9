"""Is what ptq validates what vLLM serves? Scores checkpoints in both on the same tokens, and tests the plan's promise.

    python benchmarks/vllm_check.py --dataset wiki.txt --checkpoints out/*
    python benchmarks/vllm_check.py --dataset wiki.txt --model HuggingFaceTB/SmolLM2-135M --runs config=w4a16 bits=3
    python benchmarks/vllm_check.py --model moe --runs method=fp8 method=int8,static=true

A run is settings of `ptq quantize`. A model may be a tiny stand-in, which gets random tokens. A model with a
multi-token-prediction layer is served with it. The exit status is 1 if any promise was false.
What the plan rules out must fail to load: it may not run and give other figures.
"""

import argparse
import json
import multiprocessing
import subprocess
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import torch
import yaml
from shapes import saved_ids
from stand_ins import STAND_INS, saved_stand_in
from transformers import AutoTokenizer

import ptq
from ptq.data.dataset import open_dataset
from ptq.data.drawing import evaluation_windows
from ptq.data.encoding import Encoder

TOLERANCE = 0.015  # of the perplexity
MIN_CORRELATION = 0.975  # of the tokens' losses
SCORER = Path(__file__).with_name("vllm_score.py")


def quantize(run: str, arguments: argparse.Namespace) -> Path:
    settings = {name: yaml.safe_load(value) for name, value in (pair.split("=") for pair in run.split(","))}
    output = arguments.folder / f"{Path(arguments.model).name}-{run}".replace("/", "_")
    if arguments.calibration:
        settings["dataset"] = arguments.calibration
    if not (output / "config.json").exists():
        ptq.quantize(arguments.model, output, settings.pop("config", None), validate=False, **settings)
    return output


def serve_flags(checkpoint: Path) -> list[str]:
    """Those of the command that ptq prints, after `vllm serve FOLDER`."""
    commands = json.loads((checkpoint / "ptq.json").read_text())["result"]["commands"]
    return next((command["words"][3:] for command in commands if command["words"][0] == "vllm"), [])


def score_in_vllm(checkpoint: Path, rows: list[list[int]], arguments: argparse.Namespace) -> dict[str, Any]:
    llm_arguments = json.loads(arguments.llm_arguments)
    if json.loads((checkpoint / "config.json").read_text()).get("mtp_num_hidden_layers"):
        llm_arguments["speculative_config"] = {"method": "mtp", "num_speculative_tokens": 1}
    if "vision_config" in json.loads((checkpoint / "config.json").read_text()):
        llm_arguments["language_model_only"] = True
    flags = serve_flags(checkpoint)
    if flags and not arguments.no_flags:
        llm_arguments |= {
            name[2:].replace("-", "_"): value for name, value in zip(flags[::2], flags[1::2], strict=True)
        }
    request, answer, log = (arguments.folder / f"{checkpoint.name}.{part}" for part in ("request", "answer", "log"))
    request.write_text(json.dumps({"checkpoint": str(checkpoint), "rows": rows, "llm_arguments": llm_arguments}))
    answer.unlink(missing_ok=True)
    with log.open("w") as output:
        status = subprocess.run([arguments.vllm_python, SCORER, request, answer], stdout=output, stderr=output)
    if not answer.exists():
        return {"error": f"exit status {status.returncode}; see {log}"}
    return json.loads(answer.read_text())


@torch.no_grad()
def own_losses(checkpoint: Path, rows: list[torch.Tensor]) -> torch.Tensor:
    model = ptq.load(checkpoint)
    losses = []
    for row in rows:
        logits = model(input_ids=row[None].to(model.device)).logits[0, :-1].float()
        losses.append(torch.nn.functional.cross_entropy(logits, row[1:].to(model.device), reduction="none").cpu())
    return torch.cat(losses)


def check(case: str | Path, arguments: argparse.Namespace) -> tuple[list[str], bool]:
    """A row of the table, and whether the promise was true. A case is a run or a checkpoint."""
    try:
        checkpoint = case if isinstance(case, Path) else quantize(case, arguments)
    except ptq.PtqError as error:
        return [str(case), f"refused: {error}", "", "", "", "", "", ""], True
    result = json.loads((checkpoint / "ptq.json").read_text())["result"]
    obstacle = result["runtimes"]["vllm"]
    may_be_better = any("activations unrounded" in condition for condition in result.get("conditions", ()))
    own = ptq.perplexity(checkpoint, dataset=arguments.dataset, seq_len=arguments.seq_len, windows=arguments.windows)
    encoder = Encoder(AutoTokenizer.from_pretrained(checkpoint))
    windows = evaluation_windows(open_dataset(arguments.dataset), encoder, arguments.seq_len, arguments.windows)
    rows = [window.tokens for window in windows]
    served = score_in_vllm(checkpoint, [row.tolist() for row in rows], arguments)

    if "error" in served:
        agrees = False
        outcome = [served["error"][:160], "", "", ""]
    else:
        losses = torch.tensor(served["losses"])
        perplexity = losses.mean().exp().item()
        gap = perplexity / own["perplexity"] - 1
        # A random model has about the same perplexity under wrong weights, but not the same loss at each token.
        ours = own_losses(checkpoint, rows)
        correlation = torch.stack([losses, ours]).corrcoef()[0, 1].item()
        # Rounded activations amplify any difference in the last bit, so a gap may be chance. More windows tell.
        spread = (losses - ours).view(len(rows), -1).mean(1).std().item() / len(rows) ** 0.5
        agrees = gap <= TOLERANCE and (may_be_better or gap >= -TOLERANCE) and correlation >= MIN_CORRELATION
        outcome = [
            ", ".join(served["kernels"]),
            f"{perplexity:.3f}",
            f"{gap:+.2%} ± {spread:.2%}",
            f"{correlation:.4f}",
        ]
    needs_flags = arguments.no_flags and serve_flags(checkpoint)
    may_refuse = obstacle or needs_flags
    was_true = bool(may_refuse) if "error" in served else agrees and not obstacle
    promise = f"no: {obstacle}" if obstacle else " ".join(["serves", *serve_flags(checkpoint)])
    return [checkpoint.name, promise, f"{own['perplexity']:.3f}", *outcome, "true" if was_true else "FALSE"], was_true


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--checkpoints", nargs="+", type=Path, default=[], help="folders that ptq wrote")
    parser.add_argument("--model", help=f"a model to quantize, or a stand-in: {', '.join(STAND_INS)}")
    parser.add_argument("--runs", nargs="+", default=[])
    parser.add_argument("--calibration", help="text for the runs; by default the model's own")
    parser.add_argument("--dataset", help="text to score")
    parser.add_argument("--seq-len", type=int, default=1000)
    parser.add_argument("--windows", type=int, default=8)
    parser.add_argument("--folder", type=Path, help="where checkpoints and vLLM's logs are kept")
    parser.add_argument("--jobs", type=int, default=1, help="cases at once; lower vLLM's share of memory to suit")
    parser.add_argument("--vllm-python", default=sys.executable, help="the Python that has vLLM")
    parser.add_argument("--llm-arguments", default="{}", help="JSON, for vllm.LLM")
    parser.add_argument("--no-flags", action="store_true", help="leave out the flags that ptq's serve command has")
    arguments = parser.parse_args()
    if bool(arguments.runs) != bool(arguments.model) or not (arguments.runs or arguments.checkpoints):
        parser.error("give --checkpoints, or --model with --runs")
    if not arguments.dataset and arguments.model not in STAND_INS:
        parser.error("give --dataset")
    return arguments


def main() -> None:
    arguments = parse_arguments()
    arguments.folder = arguments.folder or Path(tempfile.mkdtemp(prefix="vllm-check-"))
    arguments.folder.mkdir(parents=True, exist_ok=True)
    if arguments.model in STAND_INS:
        arguments.model = saved_stand_in(arguments.folder, arguments.model)
        arguments.dataset = arguments.calibration = str(saved_ids(arguments.folder, 32, arguments.seq_len))
    print(
        "| Checkpoint | The plan says | ptq | vLLM's kernel | vLLM | Gap | Correlation | Promise |\n" + "|---" * 8 + "|"
    )
    all_true = True
    with ProcessPoolExecutor(arguments.jobs, multiprocessing.get_context("spawn")) as pool:
        for cells, was_true in pool.map(partial(check, arguments=arguments), arguments.checkpoints + arguments.runs):
            print(f"| {' | '.join(cells)} |", flush=True)
            all_true &= was_true
    sys.exit(not all_true)


if __name__ == "__main__":
    main()

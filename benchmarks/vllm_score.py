"""Score token rows in vLLM, for vllm_check.py. It needs vLLM alone, so it can run in vLLM's own environment.

usage: python vllm_score.py REQUEST.json ANSWER.json
"""

import json
import os
import sys
from collections import Counter
from pathlib import Path
from typing import Any

KERNEL_ENDINGS = ("Kernel", "Experts", "ExpertsFp8", "ExpertsFp4")
SEARCH_DEPTH = 4


def kernel_names(holder: object, depth: int = 0) -> set[str]:
    """vLLM keeps a layer's kernel a few attributes deep, under names that differ from scheme to scheme."""
    name = type(holder).__name__
    if depth > SEARCH_DEPTH or not type(holder).__module__.startswith("vllm") or name.endswith("Config"):
        return set()
    inner = {found for part in getattr(holder, "__dict__", {}).values() for found in kernel_names(part, depth + 1)}
    if not inner and (name.endswith(KERNEL_ENDINGS) or "Experts" in name):
        return {name}
    return inner


def kernels_of(model: Any) -> list[str]:
    counts: Counter[str] = Counter()
    for module in model.modules():
        if type(module).__module__.startswith("ptq.kernels"):
            counts[type(module).__name__] += 1
        for attribute in ("scheme", "quant_method"):
            counts.update(kernel_names(getattr(module, attribute, None)))
    return [name for name, _ in counts.most_common()]


def score(checkpoint: str, rows: list[list[int]], llm_arguments: dict[str, Any]) -> dict[str, Any]:
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"  # so that the model's layers can be looked at
    import vllm

    length = max(map(len, rows)) + 8  # vLLM wants room to write a little
    arguments = {"enforce_eager": True, "skip_tokenizer_init": True, "max_model_len": length} | llm_arguments
    llm = vllm.LLM(checkpoint, enable_prefix_caching=False, generation_config="vllm", **arguments)
    # More than one new token, so that a draft model runs too if there is one.
    settings = vllm.SamplingParams(max_tokens=4, temperature=0, prompt_logprobs=0, detokenize=False)
    outputs = llm.generate([{"prompt_token_ids": row} for row in rows], settings, use_tqdm=False)
    losses = []
    for row, output in zip(rows, outputs, strict=True):
        losses += [-choices[token].logprob for token, choices in zip(row[1:], output.prompt_logprobs[1:], strict=True)]
    return {"losses": losses, "kernels": llm.apply_model(kernels_of)[0]}


def main() -> None:
    request_path, answer_path = map(Path, sys.argv[1:])
    try:
        answer = score(**json.loads(request_path.read_text()))
    except Exception as error:  # that a checkpoint does not load is a result
        sys.excepthook(*sys.exc_info())
        answer = {"error": f"{type(error).__name__}: {' '.join(str(error).split())}"}
    answer_path.write_text(json.dumps(answer))
    sys.stderr.flush()
    os._exit(0)  # shutting the engine down takes longer than the scoring


if __name__ == "__main__":
    main()

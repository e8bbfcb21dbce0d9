"""Tokens a second in vLLM, for several batch sizes, by the protocol of `ptq bench`. It needs vLLM alone.

usage: python vllm_speed.py CHECKPOINT [JSON, for vllm.LLM]
"""

import json
import os
import statistics
import sys
import time
from typing import Any

from vllm_score import kernels_of

PROMPT_TOKENS = 512
TOKENS = 64
ROUNDS = 5
BATCHES = (1, 16, 64)


def seconds_for(llm: Any, batch: int, tokens: int) -> float:
    import vllm

    settings = vllm.SamplingParams(max_tokens=tokens, temperature=0, ignore_eos=True, detokenize=False)
    times = []
    for _ in range(ROUNDS):
        started = time.monotonic()
        llm.generate([{"prompt_token_ids": list(range(PROMPT_TOKENS))}] * batch, settings, use_tqdm=False)
        times.append(time.monotonic() - started)
    return statistics.median(times)


def load(checkpoint: str, llm_arguments: dict[str, Any]) -> Any:
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"  # so that the model's layers can be looked at
    import vllm

    arguments = {"skip_tokenizer_init": True, "max_model_len": 2 * PROMPT_TOKENS, "enable_prefix_caching": False}
    # All prompts go in one step, so that every later step decodes the whole batch.
    arguments |= {"max_num_seqs": max(BATCHES), "max_num_batched_tokens": max(BATCHES) * PROMPT_TOKENS}
    return vllm.LLM(checkpoint, **arguments | llm_arguments)


def report(llm: Any) -> None:
    kernels = ", ".join(llm.apply_model(kernels_of)[0])
    for batch in BATCHES:
        prefill = seconds_for(llm, batch, 1)
        decoding = seconds_for(llm, batch, 1 + TOKENS) - prefill
        speeds = f"decoding {batch * TOKENS / decoding:.0f} | prefill {batch * PROMPT_TOKENS / prefill:.0f}"
        print(f"| {kernels} | batch {batch} | {speeds} |", flush=True)


if __name__ == "__main__":
    report(load(sys.argv[1], json.loads(sys.argv[2]) if len(sys.argv) > 2 else {}))

"""Logits from real runtimes, for a prompt and then token by token through their KV caches."""

import os

import numpy as np
import torch

from tests.tiny import some_tokens

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
TOKENS = some_tokens(1, 20)
PROMPT = 14


def ptq_logits(model):
    """From the prompt's last token on, like the others."""
    return model(input_ids=TOKENS).logits[0, PROMPT - 1 :]


def steps():
    return [step.tolist() for step in TOKENS[0].split([PROMPT] + [1] * (TOKENS.shape[1] - PROMPT))]


def mlx_logits(folder):
    import mlx.core as mx
    from mlx_lm.models.cache import make_prompt_cache
    from mlx_lm.utils import load_model

    model, _ = load_model(folder)
    cache = make_prompt_cache(model)
    rows = [np.array(model(mx.array([step]), cache=cache)[0, -1].astype(mx.float32)) for step in steps()]
    return torch.tensor(np.stack(rows))


def genai_logits(folder):
    import onnxruntime_genai as genai

    genai.disable_telemetry_events()
    model = genai.Model(str(folder))
    generator = genai.Generator(model, genai.GeneratorParams(model))
    rows = []
    for step in steps():
        generator.append_tokens(np.array(step, np.int32))
        rows.append(np.array(generator.get_output("logits"))[0, -1])
    return torch.tensor(np.stack(rows))


def onnxruntime_logits(folder, optimized=False, batch=1):
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    if not optimized:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(folder / "model.onnx", options)
    past = session.get_inputs()[3:]
    dtype = np.float16 if "float16" in past[0].type else np.float32
    cache = [np.zeros((batch, entry.shape[1], 0, entry.shape[3]), dtype) for entry in past]
    rows = []
    for step in steps():
        seen = cache[0].shape[2]
        feed = {
            "input_ids": np.array([step] * batch),
            "attention_mask": np.ones((batch, seen + len(step)), np.int64),
            "position_ids": np.tile(np.arange(seen, seen + len(step)), (batch, 1)),
        }
        logits, *cache = session.run(None, feed | {entry.name: value for entry, value in zip(past, cache, strict=True)})
        rows.append(logits[-1, -1])
    return torch.tensor(np.stack(rows)).float()

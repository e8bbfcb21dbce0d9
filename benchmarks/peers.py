"""The peers' own entry points, on a loaded model and ready token ids.

They are not dependencies of ptq: pip install llmcompressor auto-round exllamav3
"""

from pathlib import Path
from typing import Any

import torch
from exl3_peer import convert
from torch import Tensor

PEERS = ("llm-compressor-gptq", "llm-compressor-awq", "llm-compressor-awq-gptq", "auto-round", "exllamav3")
DISTILLATION_EPOCHS = 3


def _llm_compressor(
    name: str, model: Any, tokenizer: Any, ids: Tensor, weights: Any, batch: int, distill: float | None
) -> None:
    from datasets import Dataset
    from llmcompressor import oneshot
    from llmcompressor.modifiers.gptq import GPTQModifier
    from llmcompressor.modifiers.qad import QADModifier
    from llmcompressor.modifiers.quantization import QuantizationModifier
    from llmcompressor.modifiers.transform.awq import AWQModifier

    scheme = {
        "config_groups": {"group_0": {"targets": ["Linear"], "weights": weights}},
        "ignore": ["lm_head", "re:.*mlp.gate$"],
    }
    recipe = [AWQModifier()] if "awq" in name else []
    recipe.append(GPTQModifier(**scheme) if "gptq" in name else QuantizationModifier(**scheme))
    if distill and "awq" in name:
        # Distillation puts all steps in one pass over the text, and that ruins AWQ ahead of GPTQ (a KL of 1.0).
        raise ValueError("llm-compressor distills after GPTQ alone: use llm-compressor-gptq.")
    if distill:
        # imatrix_mse drops its statistics once it has chosen, so the ranges that it found are kept.
        can_observe_again = "imatrix_mse" not in str(weights)
        recipe.append(QADModifier(lr=distill, num_epochs=DISTILLATION_EPOCHS, reobserve_weights=can_observe_again))
    oneshot(
        model=model,
        processor=tokenizer,
        dataset=Dataset.from_dict({"input_ids": ids.tolist(), "attention_mask": torch.ones_like(ids).tolist()}),
        recipe=recipe,
        num_calibration_samples=len(ids),
        max_seq_length=ids.shape[1],
        batch_size=batch,
        pipeline="sequential" if distill else "independent",
    )


def run_peer(
    name: str,
    model: Any,
    tokenizer: Any,
    ids: Tensor,
    bits: int = 4,
    group_size: int = 128,
    symmetric: bool = True,
    batch: int = 1,
    weights: str | None = None,
    observer: str | None = None,
    distill: float | None = None,
    iters: int = 200,
    alg_ext: bool = False,
    head_bits: int = 16,
    output: Path | None = None,
) -> None:
    """With `output`, save a form that stock transformers loads.

    For llm-compressor, `weights` is nvfp4 or mxfp4, `observer` its range search (imatrix_mse), and `distill` the
    learning rate of its distillation. For auto-round, `iters` is its steps a block (1,000 in its best recipe), and
    `alg_ext` its SignRoundV2. exllamav3 reads the model's folder, writes EXL3, and takes `head_bits`.
    All else is at the peer's defaults.
    """
    if name == "exllamav3":
        convert(model.name_or_path, ids, bits, head_bits, output)
        return
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    if name == "auto-round":
        from auto_round import AutoRound

        scheme = {"bits": bits, "group_size": group_size, "sym": symmetric}
        data = {"dataset": list(ids[:, None]), "nsamples": len(ids), "seqlen": ids.shape[1]}
        tuning = {"iters": iters, "enable_alg_ext": alg_ext, "enable_torch_compile": False}
        # It leaves the rounded weights in the model, so a plain copy of them stands for its packed file.
        model, _ = AutoRound(model, tokenizer, **scheme, **data, **tuning).quantize()
    else:
        from compressed_tensors.quantization import preset_name_to_scheme

        grid: Any = {"num_bits": bits, "group_size": group_size, "symmetric": symmetric, "strategy": "group"}
        grid |= {"observer": observer} if observer else {}
        grid = preset_name_to_scheme(f"{weights}a16", ["Linear"]).weights if weights else grid
        _llm_compressor(name, model, tokenizer, ids, grid, batch, distill)
    if output:
        model.save_pretrained(output)
        tokenizer.save_pretrained(output)

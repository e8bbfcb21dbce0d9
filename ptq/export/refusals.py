"""Entries of config.json that make one runtime refuse a checkpoint, and quote the reason. The others ignore them.

Without these, the runtime would load the checkpoint and compute something other than what ptq validated.
"""

from ptq.formats.compressed_config import REFUSAL


def transformers_refusal(reason: str | None) -> dict[str, str]:
    """It takes the sentence for the name of a weight file."""
    return {"transformers_weights": f"{REFUSAL} stock transformers: {reason}. Use ptq.load."} if reason else {}


def vllm_refusal(reason: str | None) -> dict[str, str]:
    """It takes the sentence for the name of a dtype."""
    return {"head_dtype": f"{REFUSAL} vLLM: {reason}."} if reason else {}

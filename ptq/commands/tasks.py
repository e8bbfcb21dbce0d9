"""`ptq eval tasks`"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ptq.commands.evaluation import open_pair
from ptq.runtime.tasks import TaskRequest, TaskRunner, task_rows
from ptq.sources.source import ModelRef
from ptq.util.devices import choose_device
from ptq.util.dtypes import dtype_name
from ptq.util.torch_settings import without_cudnn_attention


@without_cudnn_attention()
def evaluate_tasks(
    model: str | Path,
    tasks: Sequence[str],
    *,
    reference: str | Path | None = None,
    limit: int | None = None,
    fewshot: int | None = None,
    chat: bool = False,
    backend: str = "auto",
    device: str = "auto",
    dtype: str = "auto",
    trust_remote_code: bool = False,
    revision: str | None = None,
    gguf_template: str | Path | None = None,
    base: str | Path | None = None,
) -> dict[str, Any]:
    """Returns what `ptq eval tasks --json` prints."""
    runner = TaskRunner(TaskRequest(tasks, limit, fewshot, chat))
    chosen_device = choose_device(device)
    ref = ModelRef(model, revision, trust_remote_code, base=base)
    scored, original = open_pair(ref, reference, gguf_template, chosen_device, dtype, backend)
    source = scored.skeleton.source
    tokenizer = source.load_tokenizer()
    scores = runner.run(scored, tokenizer)
    return {
        "model": source.name,
        "tasks": task_rows(scores, runner.run(original, tokenizer) if original else None),
        "backend": scored.backend,
        "device": str(chosen_device),
        "dtype": dtype_name(scored.skeleton.dtype),
    }

"""`ptq eval perplexity`"""

from pathlib import Path
from typing import Any

from ptq.calibrate.data.tokens import evaluation_windows
from ptq.model.architecture import choose_seq_len
from ptq.runtime.runnable import make_runnable
from ptq.runtime.scoring import make_reference, score
from ptq.sources.opening import open_runnable
from ptq.util.devices import choose_device, tokens_per_batch
from ptq.util.errors import PtqError

WIKITEXT = "Salesforce/wikitext,config=wikitext-2-raw-v1,split=test"
PAPERS_SEQ_LEN = 2048


def perplexity(
    model: str | Path,
    *,
    dataset: str = WIKITEXT,
    seq_len: int | None = None,
    windows: int | None = None,
    reference: str | Path | None = None,
    backend: str = "auto",
    device: str = "auto",
    dtype: str = "auto",
    trust_remote_code: bool = False,
) -> dict[str, Any]:
    """Score a checkpoint, quantized or not. Returns what `ptq eval perplexity --json` prints."""
    if dataset == "self":
        raise PtqError("A model's perplexity on its own samples says little. Pass a file or a Hub dataset.")
    if windows is not None and windows < 1:
        raise PtqError(f"--windows must be at least 1, not {windows}.")
    source = open_runnable(model, trust_remote_code)
    scored = make_runnable(source, choose_device(device), dtype, backend)
    original = None if reference is None else make_reference(open_runnable(reference, trust_remote_code), scored)
    seq_len = choose_seq_len(scored.skeleton.model, seq_len, PAPERS_SEQ_LEN)
    tokens = evaluation_windows(str(dataset), source.load_tokenizer(), seq_len, windows)
    return score(scored, original, tokens, tokens_per_batch(scored.device)) | {"dataset": str(dataset)}

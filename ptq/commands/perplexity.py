"""`ptq eval perplexity`"""

from pathlib import Path
from typing import Any

import torch

from ptq.calibrate.data.encoding import Encoder
from ptq.calibrate.data.given_records import give_records
from ptq.calibrate.data.location import locate
from ptq.calibrate.data.windows import evaluation_windows
from ptq.model.architecture import choose_seq_len
from ptq.model.opening import open_runnable, open_unquantized
from ptq.model.skeleton import build_skeleton
from ptq.model.stacked_experts import with_experts_split
from ptq.runtime.runnable import check_writes_text, make_runnable
from ptq.runtime.scoring import make_reference, score
from ptq.sources.opening import find_gguf
from ptq.sources.source import Source
from ptq.util.devices import choose_device, tokens_per_batch
from ptq.util.errors import PtqError
from ptq.util.progress import note

WIKITEXT = "Salesforce/wikitext,config=wikitext-2-raw-v1,split=test"
PAPERS_SEQ_LEN = 2048


def perplexity(
    model: Any,
    *,
    dataset: Any = WIKITEXT,
    seq_len: int | None = None,
    windows: int | None = None,
    reference: Any = None,
    backend: str = "auto",
    device: str = "auto",
    dtype: str = "auto",
    trust_remote_code: bool = False,
    revision: str | None = None,
    bos: bool = False,
    gguf_template: str | Path | None = None,
    tokenizer: Any = None,
) -> dict[str, Any]:
    """Score a checkpoint, quantized or not. Returns what `ptq eval perplexity --json` prints."""
    if given := give_records(dataset):
        dataset = given.name
    if dataset == "self":
        raise PtqError("A model's perplexity on its own samples says little. Pass a file or a Hub dataset.")
    if windows is not None and windows < 1:
        raise PtqError(f"--windows must be at least 1, not {windows}.")
    locate(dataset)
    chosen_device = choose_device(device)
    if gguf_file := find_gguf(model):
        source = _open_gguf(gguf_file, reference, gguf_template, chosen_device, trust_remote_code, revision, tokenizer)
    elif gguf_template:
        raise PtqError(f"--gguf-template is for scoring a GGUF file, and {model} is none. Leave it out.")
    else:
        source = open_runnable(model, trust_remote_code, revision, tokenizer)
    scored = make_runnable(source, chosen_device, dtype, backend)
    original = None if reference is None else make_reference(open_runnable(reference, trust_remote_code), scored)
    for runnable in filter(None, (scored, original)):
        check_writes_text(runnable.skeleton.model)
    seq_len = choose_seq_len(scored.skeleton.model, seq_len, PAPERS_SEQ_LEN)
    encoder = Encoder(source.load_tokenizer())
    tokens = evaluation_windows(str(dataset), encoder, seq_len, windows, _opening(encoder) if bos else None)
    if encoder.opening and not bos and len(tokens) > 1:
        note(
            "This tokenizer opens a text with a BOS token, and by the papers' protocol only the first window has one. "
            "Some models, such as Gemma, score far worse that way. --bos opens every window with it."
        )
    return score(scored, original, tokens, tokens_per_batch(scored.device)) | {"dataset": str(dataset), "bos": bos}


def _open_gguf(
    path: Path,
    reference: Any,
    template: str | Path | None,
    device: torch.device,
    trust_remote_code: bool,
    revision: str | None,
    tokenizer: Any,
) -> Source:
    if reference is None:
        raise PtqError(f"{path} is run in its original's architecture. Name that model with --reference.")
    if revision:
        raise PtqError(f"{path} is a file, and --revision is for models on the Hub. Leave it out.")
    from ptq.export.gguf.source import open_gguf  # which needs an optional package

    original = open_unquantized(reference, trust_remote_code, tokenizer=tokenizer)
    original.fetch()
    return open_gguf(path, with_experts_split(build_skeleton(original)), template, device)


def _opening(encoder: Encoder) -> list[int]:
    if encoder.opening:
        return encoder.opening
    if encoder.tokenizer.bos_token_id is None:
        raise PtqError("This tokenizer has no BOS token. Leave --bos out.")
    return [encoder.tokenizer.bos_token_id]

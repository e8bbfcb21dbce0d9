"""`ptq eval perplexity`"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ptq.calibrate.data.encoding import Encoder
from ptq.commands.evaluation import PAPERS_SEQ_LEN, WIKITEXT, Datasets, check_template_is_used, open_candidate
from ptq.model.architecture import choose_seq_len
from ptq.model.opening import open_runnable
from ptq.runtime.figures import score_texts, summarize_scores
from ptq.runtime.runnable import check_writes_text, make_runnable
from ptq.runtime.scoring import make_reference
from ptq.util.devices import choose_device, tokens_per_batch


def perplexity(
    model: Any,
    *,
    dataset: Any = WIKITEXT,
    datasets: Sequence[Any] | None = None,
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
    to_score = Datasets(dataset, datasets, windows)
    chosen_device = choose_device(device)
    check_template_is_used(gguf_template, [model])
    source = open_candidate(model, reference, gguf_template, chosen_device, trust_remote_code, revision, tokenizer)
    scored = make_runnable(source, chosen_device, dtype, backend)
    original = None if reference is None else make_reference(open_runnable(reference, trust_remote_code), scored)
    for runnable in filter(None, (scored, original)):
        check_writes_text(runnable.skeleton.model)
    seq_len = choose_seq_len(scored.skeleton.model, seq_len, PAPERS_SEQ_LEN)
    texts = to_score.windows(Encoder(source.load_tokenizer()), seq_len, windows, bos)
    (scores,) = score_texts([scored], original, texts, tokens_per_batch(chosen_device))
    return summarize_scores(scored, scores) | {"bos": bos}

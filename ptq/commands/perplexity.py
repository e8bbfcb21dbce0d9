"""`ptq eval perplexity`"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ptq.calibrate.data.encoding import Encoder
from ptq.commands.evaluation import PAPERS_SEQ_LEN, WIKITEXT, Datasets, open_pair
from ptq.model.architecture import choose_seq_len
from ptq.runtime.figures import score_texts, summarize_scores
from ptq.sources.source import ModelRef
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
    base: str | Path | None = None,
) -> dict[str, Any]:
    """Score a checkpoint, quantized or not. Returns what `ptq eval perplexity --json` prints."""
    to_score = Datasets(dataset, datasets, windows)
    chosen_device = choose_device(device)
    ref = ModelRef(model, revision, trust_remote_code, tokenizer, base)
    scored, original = open_pair(ref, reference, gguf_template, chosen_device, dtype, backend)
    seq_len = choose_seq_len(scored.skeleton.model, seq_len, PAPERS_SEQ_LEN)
    texts = to_score.windows(Encoder(scored.skeleton.source.load_tokenizer()), seq_len, windows, bos)
    (scores,) = score_texts([scored], original, texts, tokens_per_batch(chosen_device))
    return summarize_scores(scored, scores) | {"bos": bos}

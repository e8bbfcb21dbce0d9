"""What the commands that score models share: opening any kind of model, and the text."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from ptq.calibrate.data.encoding import Encoder
from ptq.calibrate.data.given_records import GivenRecords, give_records
from ptq.calibrate.data.location import locate
from ptq.calibrate.data.turns import Window
from ptq.calibrate.data.windows import evaluation_windows
from ptq.model.opening import check_base_is_used, open_runnable, open_unquantized
from ptq.model.skeleton import build_skeleton, with_own_head
from ptq.model.stacked_experts import with_experts_split
from ptq.runtime.runnable import Runnable, check_writes_text, make_runnable
from ptq.runtime.scoring import make_reference
from ptq.sources.opening import find_gguf
from ptq.sources.source import ModelRef, Source
from ptq.util.errors import PtqError
from ptq.util.progress import note

WIKITEXT = "Salesforce/wikitext,config=wikitext-2-raw-v1,split=test"
PAPERS_SEQ_LEN = 2048
MAX_WINDOWS = 2**30


def open_candidate(ref: ModelRef, reference: Any, template: Any, device: torch.device) -> Source:
    """A checkpoint, an adapter, an object or a GGUF file."""
    path = find_gguf(ref.model)
    if path is None:
        return open_runnable(ref)
    if reference is None:
        raise PtqError(f"{path} is run in its original's architecture. Name that model as the reference.")
    if ref.revision:
        raise PtqError(f"{path} is a file, and --revision is for models on the Hub. Leave it out.")
    from ptq.export.gguf.source import open_gguf  # which needs an optional package

    original = open_unquantized(replace(ref, model=reference))
    original.fetch()
    return open_gguf(path, with_experts_split(with_own_head(build_skeleton(original))), template, device)


def open_pair(
    ref: ModelRef, reference: Any, template: Any, device: torch.device, dtype: str, backend: str
) -> tuple[Runnable, Runnable | None]:
    """A model to score, and any reference."""
    check_template_is_used(template, [ref.model])
    source = open_candidate(ref, reference, template, device)
    reference_source = None if reference is None else open_runnable(ref.other(reference))
    check_base_is_used(ref, source, reference_source)
    scored = make_runnable(source, device, dtype, backend)
    original = make_reference(reference_source, scored) if reference_source else None
    for runnable in filter(None, (scored, original)):
        check_writes_text(runnable.skeleton.model)
    return scored, original


def check_template_is_used(template: Any, models: Sequence[Any]) -> None:
    if template and not any(map(find_gguf, models)):
        raise PtqError("--gguf-template is for scoring a GGUF file, and none is given. Leave it out.")


class Datasets:
    """The names of the datasets to score. Records that were passed from Python last as long as it does."""

    def __init__(self, dataset: Any, datasets: Sequence[Any] | None, windows: int | None) -> None:
        if datasets is not None and (not isinstance(datasets, list | tuple) or not datasets or dataset is not WIKITEXT):
            raise PtqError("Pass one source as dataset=, or a list of several as datasets=.")
        if windows is not None and not 1 <= windows <= MAX_WINDOWS:
            raise PtqError(f"--windows must be from 1 to {MAX_WINDOWS:,}, not {windows}.")
        self.given: list[GivenRecords] = []
        self.names: list[str] = []
        for each in datasets or [dataset]:
            if given := give_records(each):
                self.given.append(given)
                each = given.name
            if each == "self":
                raise PtqError(
                    "A model's own samples favour whatever was calibrated on them. Pass a file or a Hub dataset."
                )
            locate(each)
            self.names.append(str(each))

    def windows(self, encoder: Encoder, seq_len: int, most: int | None, bos: bool) -> dict[str, list[Window]]:
        opening = _opening(encoder) if bos else None
        texts = {name: evaluation_windows(name, encoder, seq_len, most, opening) for name in self.names}
        if encoder.opening and not bos and any(len(windows) > 1 for windows in texts.values()):
            note(
                "This tokenizer opens a text with a BOS token, and by the papers' protocol only the first window has "
                "one. Some models, such as Gemma, score far worse that way. --bos opens every window with it."
            )
        return texts


def _opening(encoder: Encoder) -> list[int]:
    if encoder.opening:
        return encoder.opening
    if encoder.tokenizer.bos_token_id is None:
        raise PtqError("This tokenizer has no BOS token. Leave --bos out.")
    return [encoder.tokenizer.bos_token_id]

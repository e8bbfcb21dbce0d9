"""From whatever a user has, be it a checkpoint, an adapter or an object, to the Source that it stands for."""

import os
from typing import Any

from ptq.model.keys import parameter_names
from ptq.model.skeleton import build_skeleton, with_untied_head
from ptq.sources.adapter import MERGE_IT, Adapter
from ptq.sources.foreign import ForeignSource, foreign_layout
from ptq.sources.fp8 import Fp8Source, is_fp8
from ptq.sources.memory import MemorySource
from ptq.sources.merged import MergedSource
from ptq.sources.mxfp4 import Mxfp4Source, is_mxfp4
from ptq.sources.opening import open_base_and_adapter
from ptq.sources.source import Source
from ptq.util.errors import PtqError


def _dequantized(source: Source) -> Source:
    if is_fp8(source):
        source = Fp8Source(source)
    elif is_mxfp4(source):
        source = Mxfp4Source(source)
    if getattr(source.load_config(), "quantization_config", None) or foreign_layout(source):
        raise PtqError(f"{source.name} is already quantized, and not to FP8 or MXFP4. Start from the original model.")
    return source


def _merged(base: Source, adapter: Adapter) -> Source:
    skeleton = build_skeleton(base)
    changes = adapter.changes()
    names = parameter_names(skeleton.model, changes)
    if not {*skeleton.tied, *skeleton.tied.values()}.isdisjoint(names.values()):
        skeleton = with_untied_head(skeleton)  # the adapter changes each on its own
    by_key = {}
    for trained_name, change in changes.items():
        name = names.get(trained_name)
        if name not in skeleton.keys:
            raise PtqError(f"{adapter.name} changes {trained_name}, which {base.name} does not store so. {MERGE_IT}")
        key = skeleton.keys[name]
        adapter.check_fits(name, change, skeleton.source.headers[key], name in skeleton.transposed)
        by_key[key] = change
    conv1d = {skeleton.keys[name] for name in skeleton.transposed}
    return MergedSource(skeleton.source, adapter, by_key, conv1d)


def _open(model: Any, trust_remote_code: bool, revision: str | None, tokenizer: Any) -> Source:
    if not isinstance(model, str | os.PathLike):
        if revision:
            raise PtqError("revision is for models on the Hub. Leave it out.")
        return getattr(model, "ptq_source", None) or MemorySource(model, tokenizer, trust_remote_code)
    if tokenizer is not None:
        raise PtqError(f"tokenizer= is for a model in memory, and {model} has its own. Leave it out.")
    source, adapter = open_base_and_adapter(os.fspath(model), trust_remote_code, revision)
    return _merged(_dequantized(source), adapter) if adapter else source


def open_unquantized(
    model: Any, trust_remote_code: bool = False, revision: str | None = None, tokenizer: Any = None
) -> Source:
    """A model to quantize or calibrate."""
    return _dequantized(_open(model, trust_remote_code, revision, tokenizer))


def open_runnable(
    model: Any, trust_remote_code: bool = False, revision: str | None = None, tokenizer: Any = None
) -> Source:
    """A model to run, quantized or not, with its weights fetched."""
    source = _open(model, trust_remote_code, revision, tokenizer)
    source.fetch()
    if foreign_layout(source):
        return ForeignSource(source)
    is_deepseek_layout = (source.config.get("quantization_config") or {}).get("quant_method") == "fp8"
    has_no_kernel_of_ours = (is_deepseek_layout and is_fp8(source)) or is_mxfp4(source)
    return _dequantized(source) if has_no_kernel_of_ours else source

"""Post-training quantization. The names in `__all__` and `ptq.calibrate.collect` are public; all else is private."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from ptq.errors import PtqError
from ptq.recipe import Recipe

if TYPE_CHECKING:
    from ptq.evaluate.perplexity import perplexity
    from ptq.model.runtime import load
    from ptq.pipeline import quantize

__version__ = "0.1.0"
__all__ = ["PtqError", "Recipe", "load", "perplexity", "quantize"]

# Imported on first use, so that `ptq --help` does not wait for torch.
_HOMES = {"load": "ptq.model.runtime", "perplexity": "ptq.evaluate.perplexity", "quantize": "ptq.pipeline"}


def __getattr__(name: str) -> Any:
    if name == "calibrate":
        return import_module("ptq.calibrate")
    if name not in _HOMES:
        raise AttributeError(f"module 'ptq' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)

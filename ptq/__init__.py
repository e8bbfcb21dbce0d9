"""Post-training quantization. The names in `__all__` and `ptq.calibrate.collect` are public; all else is private."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from ptq.recipe import Recipe
from ptq.util.host import share_cores
from ptq.util.messages import PtqError
from ptq.version import __version__ as __version__

if TYPE_CHECKING:
    from ptq.commands.compare import compare
    from ptq.commands.evaluate import perplexity
    from ptq.commands.quantize import quantize
    from ptq.commands.whole_model import load

__all__ = ["PtqError", "Recipe", "compare", "load", "perplexity", "quantize"]

# Imported on first use, so that `ptq --help` does not wait for torch.
_MODULES = {"compare": "compare", "load": "whole_model", "perplexity": "evaluate", "quantize": "quantize"}

share_cores()


def __dir__() -> list[str]:
    return [*__all__, "calibrate", "__version__"]


def __getattr__(name: str) -> Any:
    if name == "calibrate":
        return import_module("ptq.calibrate")
    if name not in _MODULES:
        raise AttributeError(f"module 'ptq' has no attribute {name!r}")
    return getattr(import_module(f"ptq.commands.{_MODULES[name]}"), name)

"""Text to tokens, statistics of activations, and the four calibrators. `collect` is public."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ptq.survey import collect

__all__ = ["collect"]


def __getattr__(name: str) -> Any:
    # `collect` drives the whole model, so it lives above this package, beside the pipeline.
    if name != "collect":
        raise AttributeError(f"module 'ptq.calibrate' has no attribute {name!r}")
    from ptq.survey import collect

    return collect

"""The statistics of a model's activations on calibration text. `collect` is public."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ptq.commands.calibrate import collect

__all__ = ["collect"]


def __getattr__(name: str) -> Any:
    # `collect` is a command, which lives above this package.
    if name != "collect":
        raise AttributeError(f"module 'ptq.calibrate' has no attribute {name!r}")
    from ptq.commands.calibrate import collect

    return collect

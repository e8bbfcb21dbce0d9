"""Launch the kernel that rounds to a codebook. Its plain-torch form is in codebook_reference.py."""

from collections.abc import Callable

from torch import Tensor

from ptq.formats.codebooks import Codebook
from ptq.kernels.launch import Kernel
from ptq.util.numbers import ceil_div

ROWS = 4  # to a block of threads
PANEL = 256  # columns to a launch
TRIALS = 8


def codebook_constants(codebook: Codebook, group_size: int) -> dict[str, int]:
    books, codes, dimensions = codebook.vectors.shape
    return {
        "BOOKS": books,
        "CODES": codes,
        "DIMENSIONS": dimensions,
        "MULTIPLES": len(codebook.multiples),
        "TRIALS": TRIALS,
        "GROUP": group_size,
        "ROWS": ROWS,
        "PANEL": PANEL,
        "SIGNS": codebook.signs != "none",
        "EVEN_SIGNS": codebook.signs == "even",
    }


def panel_rounder(
    weight: Tensor,
    feedback: Tensor | None,
    upper: Tensor | None,
    pivots: Tensor,
    units: Tensor,
    codebook: Codebook,
    outputs: tuple[Tensor, Tensor, Tensor | None],
    keeps: bool = False,
) -> Callable[[slice, Tensor | None], None]:
    """A function that rounds a panel's columns, given what earlier ones pass on. Without `upper`, it rounds all.

    It fills in the `outputs`, which are contiguous: the scales, the codes and the errors. With `keeps`, it leaves
    them alone where no trial beats the weights themselves.
    """
    batch, rows, columns = weight.shape
    constants = codebook_constants(codebook, columns // units.shape[-1])
    blocks = (batch * ceil_div(rows, ROWS), columns // PANEL if upper is None else 1)
    kernel = Kernel("codebook_sweep", tuple(constants.items()), weight.device, blocks, 32 * ROWS)
    given = (weight, feedback, upper, pivots, units, codebook.vectors, codebook.multiples)
    inputs = [None if tensor is None else tensor.contiguous() for tensor in given]

    def round_panel(panel: slice, carried: Tensor | None) -> None:
        kernel((*inputs, *outputs, rows, columns, codebook.rms, codebook.peak, carried, panel.start, keeps))

    return round_panel

"""The codebooks of GGUF's IQ1, IQ2 and IQ3 types. Their vectors come from the gguf package.

In memory such a weight is like any other: an integer for each value, and a scale for each group. Only the choice of
integers is narrower, as each run of four or eight must be a vector of the codebook.
"""

from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from ptq.formats.gguf_types import GGUF_TYPES

SPAN = 8  # weights whose signs are stored together
EVEN_SIGNS = ("iq2_xxs", "iq2_xs", "iq3_xxs")  # they store seven signs of a span
IQ1_STEP = 8  # IQ1's values are -1, 0 and 1, shifted up or down by an eighth. This makes them integers.


class Codebook(NamedTuple):
    vectors: Tensor  # [books, codes, 4 or 8]; a group takes all of its vectors from one book
    signs: str  # "free"; "even", if an even number of a span is negative; or "none", if the vectors have their own
    multiples: Tensor  # of its super-block's unit, that a group's scale may be
    rms: float  # of the vectors' values
    peak: float


@cache
def codebook_of(name: str, device: torch.device) -> Codebook:
    from gguf import quants  # an optional package, which no other format needs

    codec = getattr(quants, name.upper())
    codec.init_grid()
    vectors = torch.tensor(codec.grid[0], device=device)
    stored = GGUF_TYPES[name].multiples
    assert stored
    multiples = torch.arange(1, stored.highest + 1, 2, device=device) / stored.odd_over
    signs = "even" if name in EVEN_SIGNS else "free"
    if name.startswith("iq1"):
        signs = "none"
        vectors = torch.cat([IQ1_STEP * vectors + 1, IQ1_STEP * vectors - 1])
    if name == "iq1_m":  # its shift may change within a group
        vectors = vectors.view(1, -1, SPAN)
    return Codebook(vectors, signs, multiples, vectors.square().mean().sqrt().item(), vectors.max().item())

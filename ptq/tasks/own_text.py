"""The text that a decoder writes for itself, where no dataset is given."""

from torch import Tensor

from ptq.data.encoding import Encoder
from ptq.model.skeleton import Skeleton
from ptq.runtime.sampling import SampleRequest, sample_from_model, vary_starts
from ptq.tasks.task import Draw

HELD_OUT_SEED_OFFSET = 2**31 + 1  # a CPU's generator uses only a seed's low 32 bits


def draw_own_text(skeleton: Skeleton, encoder: Encoder, wanted: Draw) -> tuple[list[Tensor], list[Tensor]]:
    """Sequences to calibrate on, and those that are held out."""
    requests = [
        SampleRequest(wanted.sequences, wanted.seed, with_documents=True),
        SampleRequest(wanted.held_out, wanted.seed + HELD_OUT_SEED_OFFSET),
    ]
    sampled = sample_from_model(
        skeleton, encoder, requests, wanted.seq_len, wanted.device, wanted.memory_limit, wanted.keep_in
    )
    return vary_starts(sampled[: wanted.sequences], encoder.opening, wanted.seed), sampled[wanted.sequences :]

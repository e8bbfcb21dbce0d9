"""What a model reads, be it text, images or sound, and a made-up input to probe it with."""

from typing import Any

import torch

from ptq.data.examples import Example
from ptq.data.media import AUDIO, IMAGE
from ptq.model.skeleton import Skeleton
from ptq.util.messages import PtqError, require

TEXT = "text"
MODALITIES = {"input_ids": TEXT, "pixel_values": IMAGE, "input_features": AUDIO, "input_values": AUDIO}
PROBE_TEXT = "A few plain words, which any tokenizer can split, stand in for the text that the model will read."
PROBE_IMAGE_SIDE = 256
PROBE_SECONDS = 10
PROBE_DECODER_TOKENS = 5


def modality_of(skeleton: Skeleton) -> str:
    if skeleton.is_decoder:
        return TEXT
    name = skeleton.model.main_input_name
    if name not in list(MODALITIES):  # it may be a list itself
        raise PtqError(f"{type(skeleton.model).__name__} reads {name}, and ptq reads only text, images and sound.")
    return MODALITIES[name]


def load_preprocessor(skeleton: Skeleton) -> Any:
    """The tokenizer, image processor or feature extractor."""
    modality = modality_of(skeleton)
    if modality == TEXT:
        return skeleton.source.load_tokenizer()
    if modality == IMAGE:
        require("PIL.Image", "Reading images", "pillow")
    return skeleton.source.load_processor("AutoImageProcessor" if modality == IMAGE else "AutoFeatureExtractor")


def preprocess(preprocessor: Any, modality: str, value: Any) -> dict[str, torch.Tensor]:
    """An image, or sound at the preprocessor's rate, as the model's arguments."""
    options = {"sampling_rate": preprocessor.sampling_rate} if modality == AUDIO else {}
    encoded = preprocessor(value, return_tensors="pt", **options)
    return {name: tensor for name, tensor in encoded.items() if isinstance(tensor, torch.Tensor)}


def probe_example(skeleton: Skeleton, size: float = 1) -> Example:
    """For a model that is no decoder, and so may expect special tokens or inputs of one size.

    A `size` below 1 shortens the text or the sound, and narrows the image.
    """
    modality = modality_of(skeleton)
    preprocessor = load_preprocessor(skeleton)
    generator = torch.Generator().manual_seed(0)
    if modality == TEXT:
        tensors = dict(preprocessor(PROBE_TEXT[: int(size * len(PROBE_TEXT))], return_tensors="pt"))
    elif modality == IMAGE:
        shape = (PROBE_IMAGE_SIDE, int(size * PROBE_IMAGE_SIDE), 3)
        tensors = preprocess(preprocessor, IMAGE, torch.randint(256, shape, generator=generator).byte().numpy())
    else:
        noise = torch.rand(int(size * PROBE_SECONDS * preprocessor.sampling_rate), generator=generator) - 0.5
        tensors = preprocess(preprocessor, AUDIO, noise.numpy())
    if skeleton.is_sequence_to_sequence:
        tensors["decoder_input_ids"] = torch.arange(PROBE_DECODER_TOKENS)[None]
    return Example(tensors, length=1)

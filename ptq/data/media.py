"""The images and sounds that a dataset names or holds. No URL is ever fetched."""

import base64
import binascii
import hashlib
import io
import os
import re
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ptq.util.messages import PtqError, first_line, require
from ptq.util.numbers import MIB

IMAGE = "image"
AUDIO = "audio"
SUFFIXES = {
    IMAGE: (".jpg", ".jpeg", ".png", ".webp", ".bmp", ".gif", ".tif", ".tiff", ".avif"),
    AUDIO: (".wav", ".flac", ".mp3", ".ogg", ".opus", ".aif", ".aiff"),
}
IMAGE_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "AVIF")  # for others, Pillow may start a program
MAX_IMAGE_BYTES = 128 * MIB
MAX_PIXELS = 2**26
MAX_SECONDS = 30  # of a longer sound, only the start is read
MAX_SAMPLES_PER_SECOND = 8 * 192_000  # of all channels
LOWEST_RATE = 1000
SHORTEST_SECONDS = 0.1
URL = re.compile(r"[a-z][a-z0-9+.-]+://", re.IGNORECASE)


class RemoteMediaError(PtqError):
    """The dataset has only the address."""


@dataclass(frozen=True)
class Media:
    name: str  # as the dataset has it, or a digest
    content: Path | bytes = field(repr=False, compare=False)
    place: str = field(repr=False, compare=False)  # for messages

    def open(self) -> Any:
        if isinstance(self.content, bytes):
            return io.BytesIO(self.content)
        if not os.path.isfile(self.content):
            raise PtqError(f"{self.place} names {self.content}, and there is no such file.")
        return self.content.open("rb")

    @property
    def title(self) -> str:
        return self.place if isinstance(self.content, bytes) else str(self.content)


def _of_bytes(content: bytes, place: str) -> Media:
    return Media(hashlib.sha256(content).hexdigest(), content, place)


def _of_text(text: str, folder: Path | None, place: str) -> Media:
    if text.startswith("data:"):
        try:
            return _of_bytes(base64.b64decode(text.partition(",")[2]), place)
        except (binascii.Error, ValueError) as error:
            raise PtqError(f"{place} has a data: address that is not in base64.") from error
    text = text.strip().removeprefix("file://")
    if URL.match(text) or text.startswith(("//", "\\\\")) or folder is None:
        raise RemoteMediaError(
            f"{place} has only the address of a file, and ptq fetches none. Download it, and give its path."
        )
    return Media(text, folder / os.path.expanduser(text), place)


def _saved(save: Any, place: str) -> Media:
    file = io.BytesIO()
    save(file)
    return _of_bytes(file.getvalue(), place)


def to_media(value: Any, folder: Path | None, place: str) -> Media:
    """`folder` is where a relative path starts. It is None for a Hub dataset, which may name no local file."""
    if isinstance(value, Mapping) and value.get("array") is not None and value.get("sampling_rate"):
        soundfile = require("soundfile", "Reading sound")
        return _saved(
            lambda file: soundfile.write(file, value["array"], value["sampling_rate"], "FLOAT", format="WAV"), place
        )
    if isinstance(value, Mapping):
        value = value.get("bytes") or value.get("path") or value.get("url")
    if isinstance(value, bytes):
        return _of_bytes(value, place)
    if isinstance(value, str | os.PathLike) and str(value).strip():
        return _of_text(str(value), folder, place)
    if hasattr(value, "getpixel"):  # one of Pillow's images
        return _saved(lambda file: value.save(file, "TIFF", exif=value.getexif()), place)
    raise PtqError(f"{place} should hold a file's path or its bytes, but does not.")


def load_image(media: Media) -> Any:
    """Upright, and in RGB."""
    pillow = require("PIL.Image", "Reading images", "pillow")
    limit = f"{MAX_PIXELS:,} pixels or {MAX_IMAGE_BYTES // MIB} MiB"
    too_large = PtqError(f"{media.title} is over ptq's limit for an image, {limit}. Shrink it.")
    with media.open() as file, warnings.catch_warnings(action="ignore"):
        if file.seek(0, os.SEEK_END) > MAX_IMAGE_BYTES:
            raise too_large
        try:
            image = pillow.open(file, formats=IMAGE_FORMATS)
            if image.width * image.height > MAX_PIXELS:
                raise too_large
            if image.mode.startswith("I;16"):  # converting would clip it to white
                image = image.point(lambda value: value / 257 + 0.5)
            return require("PIL.ImageOps", "Reading images", "pillow").exif_transpose(image).convert("RGB")
        except pillow.DecompressionBombError as error:
            raise too_large from error
        except pillow.UnidentifiedImageError as error:
            raise PtqError(
                f"{media.title} is damaged, or in none of {', '.join(IMAGE_FORMATS)}. Take it out."
            ) from error
        except (OSError, ValueError, SyntaxError, EOFError) as error:
            raise PtqError(f"{media.title} is a damaged image ({first_line(error)}). Take it out.") from error


def load_audio(media: Media, rate: int) -> Any:
    """Its first MAX_SECONDS, as one channel of float32 at that rate."""
    soundfile = require("soundfile", "Reading sound")
    soxr = require("soxr", "Reading sound")
    try:
        with media.open() as file, soundfile.SoundFile(file) as sound:
            own_rate = sound.samplerate
            if own_rate < LOWEST_RATE or own_rate * sound.channels > MAX_SAMPLES_PER_SECOND:
                raise PtqError(
                    f"{media.title} has {sound.channels} channels at {own_rate} Hz. Convert it to {rate} Hz."
                )
            samples = sound.read(MAX_SECONDS * own_rate, "float32", always_2d=True).mean(1)
    except soundfile.SoundFileError as error:
        raise PtqError(f"{media.title} is damaged, or is not WAV, FLAC, MP3, Ogg or AIFF. Take it out.") from error
    if len(samples) < SHORTEST_SECONDS * own_rate or not abs(samples).max() < float("inf"):
        raise PtqError(
            f"{media.title} is shorter than {SHORTEST_SECONDS} s, or has samples that are not finite. Take it out."
        )
    return soxr.resample(samples, own_rate, rate)

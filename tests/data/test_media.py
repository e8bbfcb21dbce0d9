"""Images and sounds, as people save them and as they get damaged."""

import base64
import io
import json
import random

import numpy as np
import pytest
import soundfile
from PIL import Image

from ptq import PtqError
from ptq.data.dataset import open_dataset
from ptq.data.media import load_audio, load_image, to_media
from ptq.data.whole_records import Pair, draw_records, read_media, read_texts

PIXELS = np.random.default_rng(0).integers(0, 256, (6, 4, 3), np.uint8)


def saved(image, kind="PNG", **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def media(value, folder=None):
    return to_media(value, folder, "line 1")


def test_every_way_to_give_an_image_gives_its_pixels(tmp_path):
    image = Image.fromarray(PIXELS)
    content = saved(image)
    (tmp_path / "a b.png").write_bytes(content)
    turned = Image.Exif()
    turned[0x0112] = 6
    values = [
        *("a b.png", f"file://{tmp_path}/a b.png", {"path": "a b.png", "bytes": None}, {"bytes": content}, image),
        "data:image/png;base64," + base64.b64encode(content).decode(),
        saved(image.convert("RGBA")),
        saved(image.rotate(90, expand=True), exif=turned),
    ]
    for value in values:
        assert np.array_equal(load_image(media(value, tmp_path)), PIXELS)


def test_a_scan_in_16_bits_keeps_its_shades():
    shades = PIXELS[..., 0]
    found = load_image(media(saved(Image.fromarray(shades.astype(np.uint16) * 257))))
    assert np.array_equal(np.array(found)[..., 0], shades)


def test_a_cut_or_scrambled_file_loads_or_is_named():
    generator = random.Random(0)
    sound = io.BytesIO()
    soundfile.write(sound, np.zeros(4000), 16000, format="FLAC")
    files = [(saved(Image.fromarray(PIXELS), kind), load_image) for kind in ("PNG", "JPEG", "WEBP", "GIF")]
    refused = []
    for content, load in [*files, (sound.getvalue(), lambda each: load_audio(each, 16000))]:
        for _ in range(20):
            place = generator.randrange(1, len(content))
            rest = generator.choice([b"", generator.randbytes(4) + content[place + 4 :]])
            try:
                load(media(content[:place] + rest))
            except PtqError as error:
                refused.append(str(error))
    assert len(refused) > 30
    assert all(message.startswith("line 1 ") for message in refused)


def test_a_huge_image_is_refused_before_it_is_decoded():
    with pytest.raises(PtqError, match="over ptq's limit"):
        load_image(media(saved(Image.new("1", (9000, 9000)))[:200]))


@pytest.mark.parametrize("address", ["https://example.com/a.png", "s3://bucket/a.png", "//host/a.png"])
def test_an_address_is_refused(address, tmp_path):
    with pytest.raises(PtqError, match="fetches none"):
        media(address, tmp_path)


def test_a_hub_dataset_cannot_name_a_local_file(tmp_path):
    (tmp_path / "a.png").write_bytes(saved(Image.fromarray(PIXELS)))
    with pytest.raises(PtqError, match="fetches none"):
        media(str(tmp_path / "a.png"), None)


def test_a_long_stereo_sound_becomes_its_start_at_the_models_rate(tmp_path):
    tone = np.sin(2 * np.pi * 220 * np.arange(35 * 8000) / 8000) / 2
    soundfile.write(tmp_path / "a.wav", np.stack([tone * 1.5, tone * 0.5], 1), 8000)
    found = load_audio(media("a.wav", tmp_path), 16000)
    expected = np.sin(2 * np.pi * 220 * np.arange(30 * 16000) / 16000) / 2
    assert np.abs(found - expected)[200:-200].max() < 1e-3


def test_a_column_names_files_beside_its_table(tmp_path):
    (tmp_path / "a.png").write_bytes(saved(Image.fromarray(PIXELS)))
    (tmp_path / "rows.csv").write_text("label,Image\ncat,a.png\n")
    (found,) = read_media(open_dataset(str(tmp_path / "rows.csv")), "train", "image")
    assert np.array_equal(load_image(found), PIXELS)


def test_a_querys_passages_are_never_on_both_sides(tmp_path):
    rows = [{"query": f"q{index}", "positive": "yes", "negative": ["no", "never"]} for index in range(20)]
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    dataset = open_dataset(str(tmp_path / "rows.jsonl"))
    drawn, held_out = draw_records(read_texts(dataset, "train"), dataset, 100, 10, 0, lambda pair: pair.first)
    assert {*drawn, *held_out} == {Pair(row["query"], text) for row in rows for text in ("yes", "no", "never")}
    assert len(held_out) == 12
    assert {pair.first for pair in drawn}.isdisjoint(pair.first for pair in held_out)

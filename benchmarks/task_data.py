"""Small datasets for embedders, rerankers, classifiers, T5, Whisper and vision models, in one folder.

    python benchmarks/task_data.py c4.jsonl wikitext2-test.txt FOLDER

`train` is made of the first text and `test` of the second. The images are crops of scikit-image's photographs, of which
no photograph is in both, and the sounds are spoken by espeak-ng.
"""

import argparse
import json
import random
import re
import subprocess
from pathlib import Path
from typing import Any

import skimage.data
from PIL import Image

PHOTOGRAPHS = {
    "train": "astronaut coffee hubble_deep_field retina coins brick grass page clock moon",
    "test": "chelsea rocket stereo_motorcycle camera immunohistochemistry gravel text horse",
}
COUNTS = {
    "train": {"passages": 3000, "queries": 300, "prompts": 1000, "images": 400, "sounds": 80, "chats": 200},
    "test": {"passages": 256, "queries": 32, "prompts": 128, "images": 128, "sounds": 32, "chats": 48},
}
PASSAGES_PER_QUERY = 8
INSTRUCTIONS = (
    "Summarize: ",
    "Translate to German: ",
    "Translate to French: ",
    "Write a question about this text: ",
    "Say the same in other words: ",
)
QUESTIONS = ("Describe this image.", "What is shown here?", "What colours and shapes do you see?", "Write a caption.")
VOICES = ("en-us", "en-gb", "en-us+f3", "en-gb+m3", "en-gb-scotland")


def passages_of(path: Path) -> list[str]:
    """Of one to four sentences, in their order."""
    lines = path.read_text("utf-8").splitlines()
    text = "\n".join(json.loads(line)["text"] for line in lines) if path.suffix == ".jsonl" else "\n".join(lines)
    generator = random.Random(0)
    passages = []
    for paragraph in re.sub(r" @(.)@ ", r"\1", text).splitlines():
        sentences = re.split(r"(?<=[.!?]) ", re.sub(r" ([,.;:)]|'s)", r"\1", paragraph.strip()))
        while sentences:
            count = generator.randint(1, 4)
            passages.append(" ".join(sentences[:count]))
            sentences = sentences[count:]
    return [passage for passage in dict.fromkeys(passages) if 12 <= len(passage.split()) <= 120]


def query_row(passages: list[str], generator: random.Random) -> dict[str, Any]:
    """A few words of one passage, with its neighbours in the text, which are on the same subject."""
    start = generator.randrange(len(passages) - PASSAGES_PER_QUERY)
    rivals = passages[start : start + PASSAGES_PER_QUERY]
    words = generator.choice(rivals).split()
    chosen = sorted(generator.sample(range(len(words)), 5))
    return {"query": " ".join(words[index] for index in chosen), "passages": rivals}


def random_crop(name: str, generator: random.Random) -> Any:
    pixels = getattr(skimage.data, name)()
    photograph = Image.fromarray(pixels[0] if isinstance(pixels, tuple) else pixels).convert("RGB")
    side = int(min(photograph.size) * generator.uniform(0.35, 1))
    left, top = (generator.randint(0, size - side) for size in photograph.size)
    return photograph.crop((left, top, left + side, top + side)).resize((384, 384))


def write_rows(path: Path, rows: list[dict[str, Any]]) -> None:
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))


def write_split(split: str, passages: list[str], folder: Path) -> None:
    counts = COUNTS[split]
    generator = random.Random(0)
    for name in ("images", "sounds"):
        (folder / name).mkdir(parents=True, exist_ok=True)
    (folder / "passages.txt").write_text("\n".join(generator.sample(passages, counts["passages"])) + "\n", "utf-8")
    write_rows(folder / "queries.jsonl", [query_row(passages, generator) for _ in range(counts["queries"])])
    prompts = [generator.choice(INSTRUCTIONS) + passage for passage in generator.sample(passages, counts["prompts"])]
    (folder / "prompts.txt").write_text("\n".join(prompts) + "\n", "utf-8")
    names = PHOTOGRAPHS[split].split()
    for index in range(counts["images"]):
        random_crop(names[index % len(names)], generator).save(folder / "images" / f"{index}.png")
    chats = []
    for index in range(counts["chats"]):
        parts = [
            {"type": "image", "image": f"images/{index}.png"},
            {"type": "text", "text": generator.choice(QUESTIONS)},
        ]
        chats.append({"messages": [{"role": "user", "content": parts}]})
    write_rows(folder / "chats.jsonl", chats)
    spoken = [passage for passage in passages if 25 <= len(passage.split()) <= 55]
    for index, passage in enumerate(generator.sample(spoken, counts["sounds"])):
        voice = ["-v", generator.choice(VOICES), "-s", str(generator.randint(140, 175))]
        command = ["espeak-ng", *voice, "-w", str(folder / "sounds" / f"{index}.wav"), "--stdin"]
        subprocess.run(command, input=passage.encode(), check=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for argument in ("train", "test", "folder"):
        parser.add_argument(argument, type=Path)
    arguments = parser.parse_args()
    for part in COUNTS:
        write_split(part, passages_of(getattr(arguments, part)), arguments.folder / part)

"""Score an embedder, a classifier or an encoder-decoder against its original, with no code of ptq's.

    python benchmarks/task_judge.py KIND ORIGINAL DATA RESULT...

Each model is loaded by sentence-transformers, stock transformers or ONNX Runtime, and runs as its users would run it.
DATA is as `task_data.py` writes it. The figures have the names that ptq gives them.
"""

import argparse
import json
from collections.abc import Iterator, Sequence
from itertools import permutations
from pathlib import Path
from typing import Any

import soundfile
import soxr
import torch
import transformers
from PIL import Image
from torch import Tensor
from transformers.models.auto.image_processing_auto import AutoImageProcessor

NEIGHBOURS = 10
BATCH = 32
MOST_TOKENS = 128
FLOAT32: dict[str, Any] = {"dtype": torch.float32}

Figures = dict[str, float]


def lines_of(path: Path) -> list[str]:
    return path.read_text("utf-8").splitlines()


def kl_of(found: Tensor, expected: Tensor) -> float:
    log_p, log_q = expected.double().log_softmax(-1), found.double().log_softmax(-1)
    return float((log_p.exp() * (log_p - log_q)).sum(-1).mean())


def share(flags: Tensor) -> float:
    return float(flags.double().mean())


def embed_in_onnx(session: Any, tokenizer: Any, texts: Sequence[str], limit: int) -> Tensor:
    """By mean pooling, in padded batches of texts that are about as long."""
    order = sorted(range(len(texts)), key=lambda index: len(texts[index]))
    vectors = []
    for start in range(0, len(texts), BATCH):
        batch = [texts[index] for index in order[start : start + BATCH]]
        inputs = tokenizer(batch, padding=True, truncation=True, max_length=limit, return_tensors="np")
        states = torch.from_numpy(session.run(["last_hidden_state"], dict(inputs))[0])
        mask = torch.from_numpy(inputs["attention_mask"])[..., None]
        vectors.append((states * mask).sum(1) / mask.sum(1))
    return torch.cat(vectors)[torch.tensor(order).argsort()]


def embedding_figures(found: Tensor, expected: Tensor) -> Figures:
    nearest = []
    for vectors in (found, expected):
        unit = torch.nn.functional.normalize(vectors.double())
        nearest.append([set(row[1 : NEIGHBOURS + 1]) for row in (unit @ unit.T).argsort(descending=True).tolist()])
    return {
        "cosine": float(torch.cosine_similarity(found.double(), expected.double()).mean()),
        "neighbour_overlap": sum(len(a & b) for a, b in zip(*nearest, strict=True)) / (NEIGHBOURS * len(found)),
    }


def judge_embedder(original: str, data: Path, results: Sequence[str]) -> Iterator[Figures]:
    from sentence_transformers import SentenceTransformer

    texts = lines_of(data)
    reference = SentenceTransformer(original, model_kwargs=FLOAT32)
    expected = reference.encode(texts, convert_to_tensor=True)
    for result in results:
        if (graph := Path(result, "model.onnx")).exists():
            from onnxruntime import InferenceSession

            found = embed_in_onnx(InferenceSession(graph), reference.tokenizer, texts, reference.max_seq_length or 512)
        else:
            found = SentenceTransformer(result, model_kwargs=FLOAT32).encode(texts, convert_to_tensor=True)
        yield embedding_figures(found, expected)


def judge_reranker(original: str, data: Path, results: Sequence[str]) -> Iterator[Figures]:
    from sentence_transformers import CrossEncoder

    rows = [json.loads(line) for line in lines_of(data)]

    def scores(name: str) -> list[Tensor]:
        model = CrossEncoder(name, model_kwargs=FLOAT32, activation_fn=torch.nn.Identity())
        pairs = [[(row["query"], passage) for passage in row["passages"]] for row in rows]
        return [torch.tensor(model.predict(each)) for each in pairs]

    expected = scores(original)
    for found in map(scores, results):
        both = list(zip(found, expected, strict=True))
        kept = [a[i] > a[j] for a, b in both for i, j in permutations(range(len(a)), 2) if b[i] > b[j]]
        error = (torch.cat(found) - torch.cat(expected)).square().mean().sqrt()
        yield {
            "order_agreement": share(torch.stack(kept)),
            "top_agreement": share(torch.stack([a.argmax() == b.argmax() for a, b in both])),
            "score_error": float(error / torch.cat(expected).std(correction=0)),
        }


def judge_labels(loader: Any, inputs: list[Any], original: str, results: Sequence[str]) -> Iterator[Figures]:
    def logits(name: str) -> Tensor:
        model = loader.from_pretrained(name, **FLOAT32)
        return torch.cat([model(**each).logits.flatten(0, -2) for each in inputs])

    expected = logits(original)
    for found in map(logits, results):
        own, theirs = found.argmax(-1), expected.argmax(-1)
        figures = {"kl": kl_of(found, expected), "label_agreement": share(own == theirs)}
        if loader is transformers.AutoModelForTokenClassification:
            usual = theirs.bincount().argmax()
            figures["rare_label_agreement"] = share((own == theirs)[(own != usual) | (theirs != usual)])
        yield figures


def text_inputs(original: str, data: Path) -> list[Any]:
    tokenizer = transformers.AutoTokenizer.from_pretrained(original)
    return [tokenizer(text, truncation=True, return_tensors="pt") for text in lines_of(data)]


def judge_tagger(original: str, data: Path, results: Sequence[str]) -> Iterator[Figures]:
    return judge_labels(transformers.AutoModelForTokenClassification, text_inputs(original, data), original, results)


def judge_images(original: str, data: Path, results: Sequence[str]) -> Iterator[Figures]:
    processor = AutoImageProcessor.from_pretrained(original)
    inputs = [processor(Image.open(path).convert("RGB"), return_tensors="pt") for path in data.iterdir()]
    return judge_labels(transformers.AutoModelForImageClassification, inputs, original, results)


def word_distance(first: list[str], second: list[str]) -> int:
    table = [[max(i, j) for j in range(len(second) + 1)] for i in range(len(first) + 1)]
    for i, a in enumerate(first):
        for j, b in enumerate(second):
            table[i + 1][j + 1] = min(table[i][j] + (a != b), table[i][j + 1] + 1, table[i + 1][j] + 1)
    return table[-1][-1]


def write_greedily(model: Any, inputs: Any, most_tokens: int = MOST_TOKENS) -> Tensor:
    """All the decoder's tokens, but for one that ends them."""
    options = {"max_new_tokens": most_tokens, "do_sample": False, "num_beams": 1, "return_dict_in_generate": True}
    (tokens,) = model.generate(**inputs, **options).sequences
    return tokens[:-1] if tokens[-1] == model.generation_config.eos_token_id else tokens


def judge_writer(loader: Any, inputs: list[Any], original: str, results: Sequence[str]) -> Iterator[Figures]:
    tokenizer = transformers.AutoTokenizer.from_pretrained(original)

    def write(model: Any) -> list[Tensor]:
        return [write_greedily(model, each) for each in inputs]

    def words(written: list[Tensor]) -> list[list[str]]:
        return [str(tokenizer.decode(tokens, skip_special_tokens=True)).split() for tokens in written]

    def logits(model: Any) -> Iterator[Tensor]:
        for each, tokens in zip(inputs, written, strict=True):
            yield model(**each, decoder_input_ids=tokens[None]).logits[0]

    reference = loader.from_pretrained(original, **FLOAT32)
    written = write(reference)
    for result in results:
        model = loader.from_pretrained(result, **FLOAT32)
        total = sum(len(a) * kl_of(a, b) for a, b in zip(logits(model), logits(reference), strict=True))
        distances = list(map(word_distance, words(written), words(write(model))))
        yield {
            "kl": total / sum(map(len, written)),
            "word_error_rate": sum(distances) / max(1, sum(map(len, words(written)))),
            "identical_share": distances.count(0) / len(distances),
        }


def judge_text_to_text(original: str, data: Path, results: Sequence[str]) -> Iterator[Figures]:
    return judge_writer(transformers.AutoModelForSeq2SeqLM, text_inputs(original, data), original, results)


def judge_speech(original: str, data: Path, results: Sequence[str]) -> Iterator[Figures]:
    extractor = transformers.AutoFeatureExtractor.from_pretrained(original)
    rate = extractor.sampling_rate
    sounds = [soxr.resample(*soundfile.read(path, dtype="float32"), rate) for path in data.iterdir()]
    inputs = [extractor(sound, sampling_rate=rate, return_tensors="pt") for sound in sounds]
    return judge_writer(transformers.AutoModelForSpeechSeq2Seq, inputs, original, results)


JUDGES = {
    "embedder": judge_embedder,
    "reranker": judge_reranker,
    "tagger": judge_tagger,
    "images": judge_images,
    "text-to-text": judge_text_to_text,
    "speech": judge_speech,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("kind", choices=JUDGES)
    parser.add_argument("original")
    parser.add_argument("data", type=Path)
    parser.add_argument("results", nargs="+")
    arguments = parser.parse_args()
    with torch.no_grad():
        judged = JUDGES[arguments.kind](arguments.original, arguments.data, arguments.results)
        for name, figures in zip(arguments.results, judged, strict=True):
            print(name, json.dumps({key: round(value, 6) for key, value in figures.items()}), flush=True)

"""An embedder as INT8 ONNX, by ptq and by ONNX Runtime's own quantizers: how close each stays, and how fast it runs.

    python benchmarks/onnx_embedder.py MODEL FOLDER... --calibration passages.txt --texts other.txt more.txt

The folders are ptq's. ONNX Runtime's graphs are made here, in each of several settings.
"""

import argparse
import tempfile
import time
from collections.abc import Iterator
from itertools import product
from pathlib import Path
from typing import Any

import torch
from onnxruntime import InferenceSession, SessionOptions, quantization
from onnxruntime.transformers.optimizer import optimize_model
from sentence_transformers import SentenceTransformer
from task_judge import embed_in_onnx, embedding_figures, lines_of
from transformers import AutoModel

CALIBRATION_TEXTS = 128  # its histograms keep every tensor of every text
ROUNDS = 7
TIMED_TEXTS = 96
MATMULS = ["MatMul", "Attention"]  # by default it also rounds the embeddings, and its static one every other tensor
WEIGHTS_ONLY = {"MatMulConstBOnly": True}


class Texts(quantization.CalibrationDataReader):  # type: ignore[misc]
    def __init__(self, tokenizer: Any, texts: list[str]) -> None:
        # Its histograms need one shape, and padding would enter them.
        encoded = tokenizer(" ".join(texts), max_length=64, truncation=True, return_overflowing_tokens=True)
        rows = range(min(CALIBRATION_TEXTS, len(encoded["input_ids"]) - 1))
        names = tokenizer.model_input_names
        self.feeds = ({name: torch.tensor([encoded[name][row]]).numpy() for name in names} for row in rows)

    def get_next(self) -> Any:
        return next(self.feeds, None)


def float_graphs(name: str, tokenizer: Any, folder: Path) -> dict[str, Path]:
    model = AutoModel.from_pretrained(name, attn_implementation="eager", add_pooling_layer=False)
    inputs = dict(tokenizer(["A short text.", "A text that is a little longer."], padding=True, return_tensors="pt"))
    axes = {key: {0: "batch_size", 1: "sequence_length"} for key in inputs}
    paths = {"plain": folder / "plain.onnx", "fused": folder / "fused.onnx"}
    options: dict[str, Any] = {"output_names": ["last_hidden_state"], "external_data": False, "verbose": False}
    torch.onnx.export(model, (), paths["plain"], kwargs=inputs, dynamic_shapes=axes, **options)
    sizes = {"num_heads": model.config.num_attention_heads, "hidden_size": model.config.hidden_size}
    optimize_model(str(paths["plain"]), "bert", opt_level=0, **sizes).save_model_to_file(str(paths["fused"]))
    return paths


def peer_graphs(name: str, tokenizer: Any, texts: list[str], folder: Path) -> Iterator[tuple[str, Path]]:
    graphs = float_graphs(name, tokenizer, folder)
    yield "float32", graphs["plain"]
    quantization.quantize_dynamic(graphs["plain"], path := folder / "dynamic.onnx")
    yield "dynamic, defaults", path
    for (form, graph), bits in product(graphs.items(), (8, 7)):
        path = folder / f"dynamic-{form}-{bits}.onnx"
        extra = WEIGHTS_ONLY | {"DefaultTensorType": 1}
        quantization.quantize_dynamic(graph, path, MATMULS, True, bits == 7, extra_options=extra)
        yield f"dynamic, {form}, per channel, {bits}-bit weights", path
    quantization.quantize_static(graphs["plain"], path := folder / "static.onnx", Texts(tokenizer, texts))
    yield "static, defaults", path
    for method in ("MinMax", "Percentile", "Entropy"):
        quantization.quantize_static(
            graphs["plain"],
            path := folder / f"static-{method}.onnx",
            Texts(tokenizer, texts),
            op_types_to_quantize=MATMULS[:1],
            per_channel=True,
            activation_type=quantization.QuantType.QUInt8,
            calibrate_method=quantization.CalibrationMethod[method],
            extra_options=WEIGHTS_ONLY | {"OpTypesToExcludeOutputQuantization": MATMULS},
        )
        yield f"static, per channel, {method}", path


def best_seconds(sessions: dict[str, Any], tokenizer: Any, batches: list[list[str]]) -> dict[str, float]:
    """The graphs take turns, so that a busy moment does not fall on one alone."""
    feeds = [dict(tokenizer(batch, padding=True, return_tensors="np")) for batch in batches]
    seconds = dict.fromkeys(sessions, float("inf"))
    for _, (label, session) in product(range(ROUNDS), sessions.items()):
        start = time.perf_counter()
        for feed in feeds:
            session.run(["last_hidden_state"], feed)
        seconds[label] = min(seconds[label], time.perf_counter() - start)
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("folders", nargs="+", type=Path)
    parser.add_argument("--calibration", type=Path, required=True)
    parser.add_argument("--texts", nargs="+", type=Path, required=True)
    arguments = parser.parse_args()
    original = SentenceTransformer(arguments.model)
    tokenizer = original.tokenizer
    options = SessionOptions()
    options.intra_op_num_threads = 1
    with tempfile.TemporaryDirectory() as folder:
        graphs = dict(peer_graphs(arguments.model, tokenizer, lines_of(arguments.calibration), Path(folder)))
        graphs |= {str(each): each / "model.onnx" for each in arguments.folders}
        sessions = {label: InferenceSession(path, options) for label, path in graphs.items()}

    rows: dict[str, list[str]] = {label: [] for label in sessions}
    for texts in map(lines_of, arguments.texts):
        expected = original.encode(texts, convert_to_tensor=True)
        for label, session in sessions.items():
            figures = embedding_figures(
                embed_in_onnx(session, tokenizer, texts, original.max_seq_length or 512), expected
            )
            rows[label].append(f"cosine {figures['cosine']:.5f}, neighbours {figures['neighbour_overlap']:.1%}")
    timed = sorted(lines_of(arguments.texts[0])[:TIMED_TEXTS], key=len)
    for size in (1, 32):
        batches = [timed[start : start + size] for start in range(0, len(timed), size)]
        for label, seconds in best_seconds(sessions, tokenizer, batches).items():
            rows[label].append(f"{len(timed) / seconds:.0f} texts a second in batches of {size}")
    for label, row in rows.items():
        print(label, *row, sep="\t")


if __name__ == "__main__":
    main()

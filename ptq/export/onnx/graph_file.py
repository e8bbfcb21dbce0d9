"""Save a graph, and check in ONNX Runtime that it computes what ptq does."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import onnx_ir as ir
import onnxruntime
import torch
from torch import Tensor

from ptq.export.shards import SolvedModel
from ptq.model.modality import probe_example
from ptq.runtime.runnable import make_runnable
from ptq.scoring.figures import run_blocks, streamed_logits
from ptq.sources.source import WrappedSource
from ptq.util.devices import CPU
from ptq.util.messages import PtqError, first_line, note, progress
from ptq.util.numbers import padding_to

GRAPH = "model.onnx"
WEIGHTS = "model.onnx.data"
LARGEST_INLINE_BYTES = 256
ALIGNMENT = 64
CHECKED_TOKENS = 26
DECODED_TOKENS = 2
CHECKED_SIZE = 0.75  # of an encoder's input, against the traced one
PADDED_PART = 3  # one in so many of its tokens
# Of the logits' spread. A value that two runtimes round differently moves them far more than their arithmetic does.
MAX_GAP = 0.05
MAX_GAP_WITH_ROUNDED_ACTIVATIONS = 0.3
ERRORS_ONLY = 3


def save_graph(model: ir.Model, folder: Path) -> None:
    """onnx_ir would write the weights with numpy's `tofile`, which can drop the error of a full disk."""
    model.graph.sort()
    with (folder / WEIGHTS).open("wb") as file:
        for name, value in model.graph.initializers.items():
            tensor = value.const_value
            assert tensor is not None
            if tensor.nbytes <= LARGEST_INLINE_BYTES:
                value.const_value = ir.Tensor(tensor.numpy().copy(), tensor.dtype, name=name)
                continue
            file.write(bytes(padding_to(file.tell(), ALIGNMENT)))
            place = file.tell(), tensor.nbytes
            file.write(tensor.tobytes())
            shape = ir.Shape(tensor.shape.numpy())
            value.const_value = ir.ExternalTensor(WEIGHTS, *place, tensor.dtype, shape=shape, name=name)
    ir.save(model, folder / GRAPH)


def open_session(path: Path, for_speed: bool = False) -> onnxruntime.InferenceSession:
    """Unless `for_speed`, the graph runs as it is written, and its weights stay mapped from the file."""
    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.log_severity_level = ERRORS_ONLY
    options.intra_op_num_threads = torch.get_num_threads()
    if not for_speed:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])


def decode(session: onnxruntime.InferenceSession, steps: list[Tensor], head_size: int) -> Tensor:
    """The logits of one sequence, whose tokens come in several steps."""
    inputs = {entry.name: entry for entry in session.get_inputs()}
    cache = {
        name: np.zeros((1, entry.shape[1], 0, head_size), np.float16 if "16" in entry.type else np.float32)
        for name, entry in inputs.items()
        if name.startswith("past_key_values.")
    }
    outputs = ["logits", *(name.replace("past_key_values", "present") for name in cache)]
    all_logits = []
    seen = 0
    for tokens in steps:
        feed = {
            "input_ids": tokens[None].numpy(),
            "attention_mask": np.ones((1, seen + len(tokens)), np.int64),
            "position_ids": np.arange(seen, seen + len(tokens))[None],
        }
        logits, *present = session.run(outputs, {name: feed[name] for name in feed if name in inputs} | cache)
        cache = dict(zip(cache, present, strict=True))
        all_logits.append(torch.from_numpy(logits[0]).float())
        seen += len(tokens)
    return torch.cat(all_logits)


@contextmanager
def _running() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # ONNX Runtime's errors have no base class of their own
        raise PtqError(f"ONNX Runtime cannot run the graph ({first_line(error)}). Choose another --format.") from error


def _check_gap(solved: SolvedModel, what: str, gap: float) -> None:
    rounds_activations = any(scheme.activations for scheme in solved.schemes.values())
    if not gap <= (MAX_GAP_WITH_ROUNDED_ACTIVATIONS if rounds_activations else MAX_GAP):
        raise PtqError(f"In ONNX Runtime the {what} differ from ptq's by {gap:.0%}. Choose another --format.")
    note(f"In ONNX Runtime the {what} are within {gap:.2%} of ptq's.")


def check_logits(solved: SolvedModel, head_size: int, context: int | None = None) -> None:
    """On random tokens, through the KV cache. `context` is the most that the graph takes."""
    length = min(CHECKED_TOKENS, context or CHECKED_TOKENS)
    tokens = torch.randint(
        solved.skeleton.text_config.vocab_size, (length,), generator=torch.Generator().manual_seed(0)
    )
    expected = streamed_logits(make_runnable(solved.tensors, CPU, torch.float32), tokens)
    steps = list(tokens.split([length - DECODED_TOKENS] + [1] * DECODED_TOKENS))
    with _running():
        found = decode(open_session(solved.folder / GRAPH), steps, head_size)
    _check_gap(solved, "logits", float((found - expected).std(-1).norm() / expected.std(-1).norm()))


def check_encoder_output(solved: SolvedModel, dtype: torch.dtype) -> None:
    """On an input of another size than was traced, whose end is masked as padding would be."""
    example = probe_example(solved.skeleton, CHECKED_SIZE)
    if (mask := example.tensors.get("attention_mask")) is not None:
        mask[:, -(mask.shape[1] // PADDED_PART) :] = 0
    with progress(None, "Running", solved.skeleton.depth) as bar:
        stream = run_blocks(make_runnable(solved.tensors, CPU, torch.float32), [example], bar)
    expected = stream.model_output(stream.batches[0])[0]
    with _running():
        session = open_session(solved.folder / GRAPH)
        found, *_ = session.run(None, {name: each.numpy() for name, each in example.arguments(CPU, dtype).items()})
    size = expected.norm().clamp(min=1)  # a lone score may be near zero
    _check_gap(solved, "outputs", float((torch.from_numpy(found) - expected).norm() / size))


class CheckedWeights(WrappedSource):
    """The solved tensors, for a graph that has passed its checks. A GPU scores those far faster than ONNX Runtime."""

    def __init__(self, solved: SolvedModel) -> None:
        super().__init__(solved.tensors)
        self.graph_files = [solved.folder / GRAPH, solved.folder / WEIGHTS]

    @property
    def size(self) -> int:
        return self.graph_files[-1].stat().st_size

    @property
    def file_bytes(self) -> int:
        return sum(path.stat().st_size for path in self.graph_files)

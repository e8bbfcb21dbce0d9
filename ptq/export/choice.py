"""The exporter of each format but GGUF, whose plan is its own."""

from ptq.export.compressed_tensors import CompressedTensors
from ptq.export.exporter import Exporter
from ptq.export.gptq import Awq, Gptq
from ptq.export.mlx import Mlx
from ptq.model.skeleton import Skeleton
from ptq.util.dtypes import requested_dtype


def choose_exporter(name: str | None, skeleton: Skeleton, dtype: str) -> Exporter:
    """ONNX's are imported only when they are asked for, as they need optional packages."""
    if name == "onnx":
        from ptq.export.onnx.genai import OnnxGenai

        return OnnxGenai(skeleton)
    if name == "onnx-qdq":
        from ptq.export.onnx.qdq import OnnxQdq

        return OnnxQdq(skeleton, requested_dtype(dtype))
    for repacker in (Gptq, Awq, Mlx):
        if name == repacker.name:
            return repacker(skeleton)
    return CompressedTensors()

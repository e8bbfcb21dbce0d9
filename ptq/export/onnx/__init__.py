"""ONNX graphs. Import this only where a run needs it: its packages are an optional extra."""

import os
from importlib.util import find_spec

from ptq.util.messages import PtqError

PACKAGES = ("onnx", "onnx_ir", "onnxruntime", "onnxruntime_genai", "onnxscript")

if missing := [name.replace("_", "-") for name in PACKAGES if find_spec(name) is None]:
    raise PtqError(f"ONNX files need more packages. Run `pip install {' '.join(missing)}`.")

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # before ONNX Runtime is imported, here or in the builder's process

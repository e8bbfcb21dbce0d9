"""GGUF, for llama.cpp and Ollama. Import this only where a run needs it: the `gguf` package is an optional extra."""

from importlib.util import find_spec

from ptq.util.messages import PtqError

if find_spec("gguf") is None:
    raise PtqError("GGUF files need the gguf package. Run `pip install gguf`.")

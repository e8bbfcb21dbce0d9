"""A model as the user names it. No torch here."""

import os
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class ModelRef:
    model: Any  # a Hub id, a folder, a GGUF file, or a transformers model
    revision: str | None = None
    trust_remote_code: bool = False
    tokenizer: Any = None  # of a transformers model
    base: str | os.PathLike[str] | None = None  # for an adapter, in place of the one that it names

    def other(self, model: Any) -> "ModelRef":
        """Another model of the same command."""
        return ModelRef(model, trust_remote_code=self.trust_remote_code, base=self.base)

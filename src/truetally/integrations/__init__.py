"""truetally inside other people's trainers. Each module loads its own library, on first use."""

import importlib
from types import ModuleType

_MODULES = ("fairseq", "lightning", "torchmetrics", "transformers")


def __getattr__(name: str) -> ModuleType:
    if name in _MODULES:
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

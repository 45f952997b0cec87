"""The run log, which keeps states so that any span can be merged later."""

import importlib
from typing import TYPE_CHECKING, Any

from truetally.runlog.run import Failure, Gap, Restart, Run, Source, Unused
from truetally.runlog.writer import LogWriter, Position

if TYPE_CHECKING:
    from truetally.importers import read, read_all

__all__ = [
    "Failure",
    "Gap",
    "LogWriter",
    "Position",
    "Restart",
    "Run",
    "Source",
    "Unused",
    "read",
    "read_all",
]


def __getattr__(name: str) -> Any:
    """These two read any tool's log, so they are defined in the layer above."""
    if name in ("read", "read_all"):
        return getattr(importlib.import_module("truetally.importers"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

"""The run log, which keeps states so that any span can be merged later, and other tools' logs."""

from truetally.runlog.reader import read, read_all
from truetally.runlog.run import Failure, Gap, Restart, Run, Source, Unused
from truetally.runlog.writer import LogWriter, Position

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

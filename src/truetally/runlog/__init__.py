"""The run log: every window's figures and states, so that any span can be merged later."""

from truetally.runlog.reader import read
from truetally.runlog.run import Run
from truetally.runlog.writer import LogWriter, Position

__all__ = ["LogWriter", "Position", "Run", "read"]

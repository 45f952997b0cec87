"""Reads a run from any tool's log. Data flows one way, and each stage imports only earlier ones:

lines → `syntax` → `records` → a format's corrections → `numbering`, `naming` → `timeline` → `Run`
"""

from truetally.importers.reader import read, read_all

__all__ = ["read", "read_all"]

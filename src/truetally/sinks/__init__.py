"""Outputs for reports."""

from truetally.sinks.console import Console
from truetally.sinks.sink import Sink

__all__ = ["Console", "Sink"]

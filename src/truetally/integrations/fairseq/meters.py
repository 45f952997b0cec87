"""The names of `fairseq.logging.meters`."""

from truetally.integrations.fairseq.aggregator import MetersDict
from truetally.integrations.fairseq.kinds import (
    AverageMeter,
    Meter,
    StopwatchMeter,
    SumMeter,
    TimeMeter,
    safe_round,
)

__all__ = [
    "AverageMeter",
    "Meter",
    "MetersDict",
    "StopwatchMeter",
    "SumMeter",
    "TimeMeter",
    "safe_round",
]

"""Chooses between plain Python and the kernels, which give the same integers.

Loading Numba takes about half a second and compiling a few seconds. Each is paid only once the
plain path has cost, or is about to cost, a comparable time.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import chain
from typing import TypeVar

from truetally import kernels
from truetally.states.state import KINDS
from truetally.text.metric import TextMetric
from truetally.text.segments import Batch, batches

_Batches = TypeVar("_Batches", bound=Sequence[Batch])

# In estimated seconds on the plain path.
_SMALL = 0.05
_WORTH_LOADING = 0.6
_WORTH_COMPILING = 1.0

_ready: set[str] = set()
_not_cached: set[str] = set()
_spent: defaultdict[str, float] = defaultdict(float)


def compile_kernels() -> None:
    """Compile the kernels now, or load them from the cache, so that even small inputs use them.

    Scores are the same without this. It helps a loop that scores many small batches.
    """
    for kind in KINDS.values():
        if issubclass(kind, TextMetric) and kind._plain_seconds:
            _load(kind)


def choose(
    metrics: Sequence[TextMetric], stream: Iterator[_Batches]
) -> tuple[list[bool], Iterator[_Batches]]:
    """Look ahead in the input. Return which metrics use the kernels, and the whole input again."""
    rates = [m._plain_seconds for m in metrics if m._plain_seconds and m.kind not in _ready]
    ahead, characters = [], 0
    while rates and characters * min(rates) < _WORTH_COMPILING and (item := next(stream, None)):
        ahead.append(item)
        characters += sum(batch.characters for batch in item)
    return [_use_kernels(type(metric), characters) for metric in metrics], chain(ahead, stream)


def _use_kernels(metric: type[TextMetric], characters: int) -> bool:
    kind, seconds = metric.kind, characters * metric._plain_seconds
    if kind not in _ready:
        _spent[kind] += seconds
        if seconds >= _SMALL and _spent[kind] >= _WORTH_COMPILING:
            _load(metric)
        elif _spent[kind] >= _WORTH_LOADING and kind not in _not_cached:
            try:
                with kernels.cached_only():
                    _load(metric)
            except kernels.NotCached:
                _not_cached.add(kind)
    return kind in _ready


def _load(metric: type[TextMetric]) -> None:
    """Score one segment: a metric calls the same kernels whatever its settings."""
    metric()._rows(next(batches(["a"], ["a"])), fast=True)
    _ready.add(metric.kind)

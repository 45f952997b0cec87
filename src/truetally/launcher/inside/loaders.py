"""Follows the script's DataLoaders, which tell one set from another and a batch's rows."""

import weakref
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from truetally.launcher.inside.timing import DATA, WORKERS

_DEEPEST = 3


class Iteration:
    """One pass of a loader. `rows` are those of its batches since the last backward pass."""

    def __init__(self, loader: Any) -> None:
        self.size = _length(loader.dataset)
        # Two samplers may share one dataset out between training and validation.
        indices = getattr(loader.sampler, "indices", loader.dataset)
        self.data = id(loader.dataset), id(indices), _length(loader.sampler)
        self.rows: list[int] = []
        self.asked = 0  # it may be asked for more than it has, by a loop that reads ahead
        self.given, self.has_workers = 0, loader.num_workers > 0
        self.is_trained_on = False

    @property
    def is_over(self) -> bool:
        return self.asked > self.given


class Loaders:
    """`latest` is the iteration that was last asked for a batch."""

    def __init__(self) -> None:
        self._iterations: weakref.WeakKeyDictionary[Any, Iteration] = weakref.WeakKeyDictionary()
        self.latest: Iteration | None = None
        self.trained_on: tuple[int, int, int | None] | None = None

    def made(self, iterator: Any, loader: Any) -> None:
        self._iterations[iterator] = Iteration(loader)

    def asked(self, iterator: Any) -> None:
        if iteration := self._iterations.get(iterator):
            iteration.asked += 1
            self.latest = iteration

    def part_of(self, iterator: Any) -> str:
        """Return the part of a step that a wait for this iterator is."""
        iteration = self._iterations.get(iterator)
        return WORKERS if iteration and iteration.has_workers and not iteration.given else DATA

    def gave(self, iterator: Any, batch: Any) -> None:
        if iteration := self._iterations.get(iterator):
            iteration.rows.append(_rows(batch))
            iteration.given += 1

    def trained_with(self, evaluated: list[Iteration | None]) -> None:
        """Take note of a backward pass. Its batch is the latest, unless that was evaluated."""
        if self.latest and self.latest not in evaluated:
            self.latest.is_trained_on, self.trained_on = True, self.latest.data

    def forget_batches(self) -> None:
        for iteration in list(self._iterations.values()):
            iteration.rows = []


def _length(sized: Any) -> int | None:
    try:
        return len(sized)
    except Exception:  # a stream has none, and says so in any way
        return None


def _rows(batch: Any, depth: int = 0) -> int:
    if isinstance(batch, Tensor):
        return batch.shape[0] if batch.ndim and not batch.is_nested else 0
    if depth < _DEEPEST and isinstance(batch, Mapping | list | tuple):
        parts = batch.values() if isinstance(batch, Mapping) else batch
        return next(filter(None, (_rows(part, depth + 1) for part in parts)), 0)
    return 0

"""Where a rank's time goes. Each stretch belongs to the part that ends it.

A CUDA device lags behind the host, so there the stretches are measured between its own events,
which are read only once it has passed them. Its wait for data is then the time that it stood idle.
"""

import time
from collections import defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

DATA, FORWARD, BACKWARD, OPTIMIZER, VALID = "data", "forward", "backward", "optimizer", "valid"
WORKERS = "workers"  # from the start of a loader's workers to their first batch

Seconds = dict[str, float]


class _Mark(NamedTuple):
    part: str
    time: float
    device: torch.device | None
    event: Any


class Timeline:
    """`device` is where the latest loss was."""

    def __init__(self) -> None:
        self.device: torch.device | None = None
        self._marks = [self._mark("")]

    def __len__(self) -> int:
        return len(self._marks)

    def end(self, part: str) -> None:
        """End a stretch of this part now."""
        if len(self._marks) > 1 and self._marks[-1].part == part:
            self._marks.pop()
        self._marks.append(self._mark(part))

    def end_evaluation(self) -> None:
        """Give evaluation all the time since the last of training. Only now has it shown."""
        while len(self._marks) > 1 and self._marks[-1].part in (DATA, WORKERS, FORWARD):
            self._marks.pop()
        self.end(VALID)

    def take(self) -> Callable[[], Seconds]:
        """Return what gives each part's seconds so far, and start anew."""
        marks, self._marks = self._marks, self._marks[-1:]

        def seconds() -> Seconds:
            spent: Seconds = defaultdict(float)
            for before, mark in zip(marks, marks[1:], strict=False):  # noqa: RUF007
                spent[mark.part] += _between(before, mark)
            return spent

        return seconds

    def _mark(self, part: str) -> _Mark:
        event = None
        if self.device is not None and self.device.type == "cuda":
            event = torch.cuda.Event(enable_timing=True)
            event.record(torch.cuda.current_stream(self.device))
        return _Mark(part, time.perf_counter(), self.device, event)


def _between(before: _Mark, after: _Mark) -> float:
    if after.event is None or before.device != after.device:
        return after.time - before.time
    # A new thread stands on GPU 0, where asking about an event would make each rank a context.
    with torch.cuda.device(after.device):
        before.event.synchronize()
        after.event.synchronize()
        return max(float(before.event.elapsed_time(after.event)) / 1000, 0.0)

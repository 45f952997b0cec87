"""What one recording costs in the libraries that can be called in a plain loop."""

import importlib
import statistics
import time
from dataclasses import dataclass

import torch

from scorecard import runner


@dataclass(frozen=True)
class Window:
    """`calls` recordings of a float32 tensor of this shape on the CPU, and then one reading."""

    story: str
    shape: tuple[int, ...]
    calls: int

    def time(self, record, read):
        """Return the median CPU seconds for each recording, with its share of the reading."""
        value, seconds = torch.rand(self.shape), []
        for _ in range(21):
            start = time.process_time()
            for _ in range(self.calls):
                record(value)
            read()
            seconds.append((time.process_time() - start) / self.calls)
        return statistics.median(seconds)


WINDOWS = [
    Window("A scalar, read every 100 steps", (), 100),
    Window("A scalar, read at every step", (), 1),
    Window("8 × 512 token losses, read every 100 steps", (8, 512), 100),
    Window("A million values, read every 10 steps", (1000, 1000), 10),
]


def measure(module, limit):
    """Return the seconds for each of `WINDOWS`, or `None` if the library has no such call."""
    if not hasattr(importlib.import_module(module), "cost"):
        return None
    outcomes = [runner.run(module, "cost", {"window": each}, (1,), limit) for each in WINDOWS]
    for outcome in outcomes:
        if not isinstance(outcome, runner.Answers):
            raise RuntimeError(f"could not time {module}: {outcome}")
    return [outcome.ranks[0] for outcome in outcomes]

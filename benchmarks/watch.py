"""What the live watch adds to a flush of 20 keys, early and late in a run.

    python benchmarks/watch.py

The watch is timed on the reports of real flushes, beside those flushes, in processor time.
"""

import math
import random
import time

from timing import print_table

import truetally as tt
from truetally.analysis.live import Watch

SPAN = 2000  # windows that are timed


def record(tally: tt.Tally, step: int, draw: random.Random) -> None:
    loss = (2 + 8 * (1 + step / 50) ** -0.6) * math.exp(draw.gauss(0, 0.03))
    tally.loss("loss", loss, weight=4096)
    tally.worst("loss/worst", loss, ids=step)
    tally.last("lr", 1e-3)
    tally.mean("grad_norm", draw.lognormvariate(0, 0.2))
    tally.mean("accuracy", 1 - loss / 12)
    tally.rate("tokens", 4096)
    tally.rate("samples", 8)
    with tally.timer("data"):
        pass
    for index in range(12):
        tally.mean(f"figure{index}", draw.random())


def measure(start: int) -> list[str]:
    """Time the windows from `start` on. The Tally's own watch is off, to time the flush alone."""
    draw, watch, now = random.Random(0), Watch(), 0.0
    tally = tt.Tally(sinks=[], clock=lambda: now)
    tally._ledger.alarms.take = lambda *_, **__: None
    flushing = watching = 0.0
    for step in range(1, start + SPAN + 1):
        now = step / 10
        record(tally, step, draw)
        began = time.process_time()
        report = tally.flush(step)
        flushed = time.process_time()
        watch.take(report)
        if step > start:
            flushing, watching = (
                flushing + flushed - began,
                watching + time.process_time() - flushed,
            )
    assert watch.findings == []
    times = (f"{1000 * seconds / SPAN:.3f} ms" for seconds in (flushing, watching))
    return [f"{start:,}", *times, f"{watching / flushing:.2f}x"]


if __name__ == "__main__":
    header = ["from window", "flush alone", "the watch", "ratio"]
    print_table("The live watch, for each flush", header, [measure(100), measure(100_000)])

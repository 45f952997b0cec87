"""A run that waits for data, a leak, and their healthy look-alikes."""

import math
import random

import pytest

import truetally as tt
from truetally.analysis.live import Watch
from truetally.states import Elapsed, Loss, Max, Steps, Timer

KINDS = "data-wait", "memory-growth", "straggler"


def windows(data=(0.001, 0.001), memory=lambda step: 1e9, key="memory/device", work=0.03):
    for step in range(10, 3001, 10):
        waits = {rank: (10 * seconds, 10) for rank, seconds in enumerate(data)}
        states = {"loss": Loss(2 + 100 / step, 1), "steps": Steps(10), key: Max(memory(step))}
        states["time/data"] = Timer(waits)
        for part in ("forward", "backward", "optimizer"):
            states[f"time/{part}"] = Timer(dict.fromkeys(waits, (10 * work, 10)))
        yield tt.Report(states, step=step, elapsed=Elapsed(10 * (max(data) + 3 * work)))


def found(**options):
    findings = tt.analysis.check(tt.Run(list(windows(**options))))
    return [finding for finding in findings if finding.kind in KINDS]


def test_a_run_that_mostly_waits_for_data_is_told_its_share():
    (finding,) = found(data=(0.21, 0.21))
    assert (finding.kind, finding.severity) == ("data-wait", "warning")
    assert "70% of the time" in finding.evidence


def test_one_rank_with_slow_data_is_a_straggler():
    (finding,) = found(data=(0.001, 0.001, 0.001, 0.2))
    assert finding.kind == "straggler" and "Rank 3" in finding.evidence


@pytest.mark.parametrize("key", ["memory/device", "memory/host"])
def test_a_leak_is_told_its_rate(key):
    (finding,) = found(memory=lambda step: 1e9 + 2e6 * step, key=key)
    assert (finding.kind, finding.key, finding.severity) == ("memory-growth", key, "warning")
    assert "about 2.0" in finding.evidence


def test_both_speak_while_the_run_goes_on():
    watch = Watch()
    for report in windows(data=(0.21, 0.21), memory=lambda step: 1e9 + 2e6 * step):
        watch.take(report)
    assert {finding.kind for finding in watch.findings} == {"data-wait", "memory-growth"}


@pytest.mark.parametrize(
    "options",
    [
        {"data": (0.05, 0.05)},
        {"data": (0.002, 0.002), "work": 0.0001},
        {"memory": lambda step: 1e9 + 2e6 * min(step, 1500)},
        {"memory": lambda step: 3e9 - 2e9 * math.exp(-step / 700)},
        {"memory": lambda step: 1e9 + 2e9 * (step > 1700)},
        {"memory": lambda step: 1e9 + 1e4 * step},
        {"memory": lambda step: 1e9 * (1 + random.Random(step).random())},
    ],
    ids=["some wait", "tiny model", "full cache", "filling cache", "unfreezing", "creep", "varied"],
)
def test_look_alikes_are_spared(options):
    assert found(**options) == []

"""A run that mostly waits for its data, and one whose memory keeps growing."""

from collections.abc import Iterator

import numpy as np

from truetally.analysis.checks.losses import falling_losses
from truetally.analysis.curves import Curve, Curves
from truetally.analysis.finding import Finding, Severity, shown

DATA = "time/data"
_PARTS_OF_A_STEP = DATA, "time/forward", "time/backward", "time/optimizer"
MEMORY = {
    "memory/device": "The device's memory in use",
    "memory/allocated": "The device's peak memory",
    "memory/host": "The host's memory",
}

_FEWEST_WINDOWS = 10
_MOSTLY = 0.5
# A tiny model is quicker than any loader, and no worker would help that.
_LEAST_WAIT, _LEAST_SECONDS = 0.01, 1.0  # for each step, and in all

_PARTS = 6  # of the run; the first may fill caches, and each later one must add to the one before
_STEADY = 0.4  # the least that a part adds, as a share of the mean; a cache that fills adds less
_LEAST_BYTES, _LEAST_GROWTH = 100e6, 0.15  # allocators creep by less than either


def data_wait(curves: Curves) -> Iterator[Finding]:
    if DATA not in curves or len(wait := curves[DATA].finite) < _FEWEST_WINDOWS:
        return
    parts = [curves[key].finite for key in _PARTS_OF_A_STEP if key in curves]
    whole = sum(np.interp(wait.windows, part.windows, part.values) for part in parts if len(part))
    shares = wait.values / whole
    if len(parts) < 3 or np.median(wait.values) * np.ptp(wait.steps) < _LEAST_SECONDS:
        return
    usual, share = float(np.median(wait.values)), float(np.median(shares))
    if usual >= _LEAST_WAIT and share > _MOSTLY:
        evidence = (
            f"Training waits for data {share:.0%} of the time: a step's batches take "
            f"{shown(usual)} s to come."
        )
        advice = (
            "Give the DataLoader more num_workers, with persistent_workers=True, or do its "
            "decoding and tokenising beforehand."
        )
        step = wait.step(np.argmax(shares > _MOSTLY))
        yield Finding("data-wait", DATA, step, "warning", evidence, advice)


def memory_growth(curves: Curves) -> Iterator[Finding]:
    growing = (_growth(curves, curves[key].finite) for key in MEMORY if key in curves)
    yield from [finding for finding in growing if finding][:1]


def _growth(curves: Curves, memory: Curve) -> Finding | None:
    if len(memory) < 3 * _PARTS:
        return None
    edges = np.linspace(memory.steps[0], memory.steps[-1], _PARTS + 1)[1:]
    parts = np.split(memory.values, np.searchsorted(memory.steps, edges[:-1]))[1:]
    if not all(map(len, parts)):
        return None
    # A leak raises the floor. Batches of varied size only move what lies above it.
    floors = np.array([part.min() for part in parts])
    added, growth = np.diff(floors), floors[-1] - floors[0]
    if (
        growth < max(_LEAST_BYTES, _LEAST_GROWTH * floors[0])
        or added.min() < _STEADY * added.mean()
    ):
        return None
    step = memory.step(np.searchsorted(memory.steps, edges[0]))
    evidence = (
        f"{MEMORY[memory.key]} keeps growing: from {shown(floors[0] / 1e6)} MB at step {step:,} to "
        f"{shown(memory.values[-1] / 1e6)} MB at step {memory.step(-1):,}, by about "
        f"{shown(growth / (edges[-2] - edges[0]) / 1e6)} MB a step."
    )
    advice = (
        "Look for tensors that are kept from step to step, as by `total += loss` or a list of "
        "outputs: keep loss.item() or a detached copy instead."
    )
    # In reinforcement learning, a replay buffer grows by design.
    severity: Severity = "warning" if falling_losses(curves) else "info"
    return Finding("memory-growth", memory.key, step, severity, evidence, advice)

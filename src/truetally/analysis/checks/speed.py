"""A run that slows down, and a rank that keeps the others waiting.

Over seconds, times scatter with whatever else the machine does, so a short stretch must be far
slower than a long one to count.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from truetally.analysis.curves import Curve, Curves, stretches
from truetally.analysis.finding import Finding, Severity, shown
from truetally.analysis.noise import running_median
from truetally.keys import Role
from truetally.states import Timer

# The share of its usual speed that is slow: for a long stretch, and for a short one.
_SLOW, _CRAWLING = 0.75, 0.25
_LONG_SECONDS, _SHORT_SECONDS = 60, 1
_FEWEST_WINDOWS = 5  # a checkpoint or a validation slows one or two
_BLOCKS = 20  # of the run, the fastest of which so far gives the usual speed
_SAMPLED_WINDOWS = 400
_STEADY = 3  # windows in which one rank must be the slowest
_MOST_STRETCHES = 3
# How many times slower, at what share of the training time, over how many steps and seconds.
_STRAGGLING = ((2.0, 0.25, 5, 0.25), (1.5, 0.15, 30, 1.0), (1.2, 0.05, 5, _LONG_SECONDS))


def slowdown(curves: Curves) -> Iterator[Finding]:
    speed, name = _speed(curves)
    if speed is None or len(speed) < 2 * _FEWEST_WINDOWS:
        return
    values, block = speed.values, max(_FEWEST_WINDOWS, len(speed) // _BLOCKS)
    but_the_last = values[: (len(values) - 1) // block * block]
    blocks = np.median(but_the_last.reshape(-1, block), axis=1)
    usual = np.maximum.accumulate([blocks[0], *blocks]).repeat(block)[: len(values)]
    level = running_median(values, _FEWEST_WINDOWS)
    for start, stop in reversed(stretches(level < _SLOW * usual, _FEWEST_WINDOWS)):
        before, during = np.median(values[: start or 1]), np.median(values[start:stop])
        seconds = curves.seconds[speed.windows[start:stop]].sum()
        is_long = seconds >= _LONG_SECONDS or not seconds  # other tools' logs keep no clock
        lasts = stop >= len(values) - 1
        slow = during < (_SLOW if is_long else _CRAWLING * (seconds > _SHORT_SECONDS)) * before
        if not slow or not (lasts or is_long):
            continue
        start += int(np.argmax(values[start:stop] < (before + during) / 2)) * (not is_long)
        ending = "and stays there" if lasts else f"until step {speed.step(stop):,}"
        evidence = (
            f"Training slows by {1 - during / before:.0%} at step {speed.step(start):,}: {name} "
            f"falls from {shown(before)} to {shown(during)} {ending}."
        )
        advice = "Look at data loading, other jobs on the machine, and throttled devices."
        severity: Severity = "warning" if lasts else "info"
        yield Finding("slowdown", speed.key, speed.step(start), severity, evidence, advice)
        return


def _speed(curves: Curves) -> tuple[Curve | None, str]:
    if curves.speed is not None:
        return curves.speed.finite, curves.speed.key
    name = "the number of steps a second"
    if (time := curves.in_training(Role.STEP_TIME)) is not None:
        rate = 1000 / time.values
        return Curve(time.key, time.windows, time.steps, rate, time.undefined).finite, name
    rate = np.diff(curves.steps) / curves.training_seconds[1:]
    windows = np.arange(1, len(curves.steps))
    return Curve("step", windows, curves.steps[1:], rate, np.isnan(rate)).finite, name


class _Lag(NamedTuple):
    """A window's slowest rank: its seconds a call, the others', and its total."""

    rank: float = 0
    slowest: float = 0
    others: float = 0
    spent: float = 0


def straggler(curves: Curves) -> Iterator[Finding]:
    found = [
        finding
        for name in curves.roles.in_training(Role.TIMER, Role.WAITING_TIMER)
        if f"{name}/slowest_rank" in curves and (finding := _straggler_in(curves, name))
    ]
    # Where a quick rank waits for a slow one, it takes the longest.
    causes = [finding for finding in found if curves.roles[finding.key] is Role.TIMER]
    yield from (causes or found)[:1]


def _straggler_in(curves: Curves, name: str) -> Finding | None:
    ranks = curves[f"{name}/slowest_rank"].finite
    # Among ranks that are alike, the slowest is a different one from window to window.
    steady = stretches(np.diff(running_median(ranks.values, _STEADY)) == 0)
    for start, last in sorted(steady, key=lambda span: span[0] - span[1])[:_MOST_STRETCHES]:
        stride = 1 + (last - start) // _SAMPLED_WINDOWS
        windows = ranks.windows[start : last + 1 : stride]
        lags = np.array([_lag(curves, name, window) for window in windows])
        _, slowest, others, spent = lags.T
        seconds = np.maximum(spent, curves.training_seconds[windows])
        share = spent * (1 - others / slowest) / seconds
        for ratio, least_share, least_steps, least_seconds in _STRAGGLING:
            late = (slowest > ratio * others) & (share > least_share)
            spans = stretches(running_median(late.astype(np.float64), _STEADY) > 0)
            first, stop = max(spans, key=lambda span: span[1] - span[0], default=(0, 0))
            if stop - first < _STEADY or seconds[first:stop].sum() * stride < least_seconds:
                continue
            step, until = curves.steps[windows[[first, stop - 1]]].tolist()
            passing = stop < len(windows) or last < len(ranks) - 1
            brief = least_seconds < _LONG_SECONDS and (stop - first) * stride < len(ranks) / 4
            if until - step >= least_steps and not (passing and brief):
                usual = np.median(np.column_stack([lags[:, :3], share])[first:stop], axis=0)
                return _straggling(curves.roles[name], name, step, until, *usual.tolist())
    return None


def _straggling(
    role: Role,
    name: str,
    step: int,
    until: int,
    rank: float,
    slowest: float,
    others: float,
    share: float,
) -> Finding:
    evidence = (
        f"Rank {rank:.0f} is slow from step {step:,} to step {until:,}: {name} takes it "
        f"{shown(slowest)} s against {shown(others)} s on the others, and the difference is "
        f"{share:.0%} of the training time."
    )
    advice = "Look at that rank's device, its host and the size of its batches."
    if role is Role.WAITING_TIMER:
        advice += " If this timer spans a collective, that rank may be waiting for another."
    return Finding("straggler", name, step, "warning", evidence, advice)


def _lag(curves: Curves, name: str, window: int) -> _Lag:
    timer = curves.state(name, window)
    try:
        ranks = timer.ranks if isinstance(timer, Timer) else {}
        *others, (slowest, spent, rank) = sorted(
            (float(seconds / calls), float(seconds), float(rank))
            for rank, (seconds, calls) in ranks.items()
        )
        return _Lag(rank, slowest, others[len(others) // 2][0], spent)
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError):
        return _Lag()  # one rank alone, or a damaged state

"""The data of "where the time went": each phase's seconds, and each timer's on each rank."""

import math
from typing import Any

import numpy as np

from truetally.analysis.curves import Curves
from truetally.errors import printable
from truetally.keys import Role
from truetally.runlog.windows import states_of
from truetally.states import State, Timer
from truetally.states.invalid import across_windows

_MOST_BARS = 16
_MOST_RANKS = 1024


def time_data(curves: Curves) -> dict[str, Any] | None:
    """Return the parts of the wall time, or `None` if the log does not tell them."""
    seconds, phases = _phases(curves) if curves.run.exact else _trainers_phases(curves)
    timers = _timers(curves)
    if not 0 < seconds < math.inf or (len(phases) < 2 and not timers):
        return None
    longest = sorted((p for p in phases.items() if math.isfinite(p[1])), key=lambda p: -p[1])
    return {
        "seconds": seconds,
        "phases": [{"name": printable(n), "seconds": s} for n, s in longest[:_MOST_BARS]],
        "timers": sorted(timers, key=lambda timer: -timer["seconds"]),
    }


def _phases(curves: Curves) -> tuple[float, dict[str, float]]:
    seconds = float(curves.seconds.sum())
    phases = {name: float(by_window.sum()) for name, by_window in curves.phases()}
    rest = "outside phases" if "train" in phases or "training" in phases else "training"
    return seconds, {rest: seconds - sum(phases.values()), **phases}


def _trainers_phases(curves: Curves) -> tuple[float, dict[str, float]]:
    """Hugging Face's Trainer times each evaluation, and the whole run."""
    if (whole := curves.in_training(Role.RUNTIME)) is None:
        return 0.0, {}
    seconds, roles = float(whole.values[-1]), curves.roles
    keys = [key for key in curves if roles[key] is Role.RUNTIME and roles.is_held_out(key)]
    valid = float(sum(np.sum(curves[key].finite.values) for key in keys))
    return seconds, {"training": seconds - valid, "valid": valid} if 0 < valid < seconds else {}


def _timers(curves: Curves) -> list[dict[str, Any]]:
    names = [key.removesuffix("/slowest_rank") for key in curves if key.endswith("/slowest_rank")]
    merged: dict[str, State] = {}
    for report in curves.run if names else ():
        for name, state in states_of(report, names[:_MOST_BARS])[0].items():
            if isinstance(state, Timer):
                merged[name] = across_windows(merged[name], state) if name in merged else state
    return [timer for name, state in merged.items() if (timer := _timer(name, state))]


def _timer(name: str, state: State) -> dict[str, Any] | None:
    try:
        ranks = state.ranks if isinstance(state, Timer) else {}
        spent = {int(rank): float(seconds) for rank, (seconds, _) in sorted(ranks.items())}
        mean = sum(spent.values()) / len(spent)
    except (ArithmeticError, AttributeError, TypeError, ValueError):  # a damaged state
        return None
    shown = [(rank, round(seconds, 6)) for rank, seconds in list(spent.items())[:_MOST_RANKS]]
    return (
        {"name": printable(name), "seconds": mean, "ranks": shown} if math.isfinite(mean) else None
    )

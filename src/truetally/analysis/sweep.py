"""A sweep's runs in the order of one key, and its groups: the runs of one setting, over seeds."""

import difflib
import math
import re
import statistics
from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np

from truetally.analysis import settings
from truetally.analysis.curves import Curves
from truetally.analysis.finding import Finding, listed
from truetally.analysis.seeds import Verdict, verdicts
from truetally.analysis.summary import Record, is_headline
from truetally.errors import InputError
from truetally.importers.formats.lightning import metric_key
from truetally.keys import Role

Mode = Literal["min", "max"]

_MODES: dict[str | None, Mode] = {"lower": "min", "higher": "max"}
_WHOLE = ("finished", "unknown")  # the endings of a run that may count in a mean
# Another tool's log may not say that its run was killed. Early stopping seldom cuts a run to this
# share of the steps that its group's longest has.
_SHORT = 0.5
_HALF_A_SCORE = re.compile(r"precision|recall|mAP50(?!-)")


@dataclass(frozen=True)
class Figures:
    """What a ranking needs of one curve. `grain` is the step in which its figures come."""

    mode: Mode | None
    lowest: Record | None
    highest: Record | None
    last: float
    grain: float
    fingerprint: int


@dataclass(frozen=True)
class Trial:
    """What is kept of a run, so that thousands fit in memory. `figures` has the likeliest first."""

    path: str
    config: settings.Config
    ending: str
    findings: list[Finding]
    reached: int
    figures: dict[str, Figures]
    keys: frozenset[str]
    best: Record | None = None
    last: float | None = None
    is_short: bool = False

    @property
    def is_unfinished(self) -> bool:
        return any(finding.kind == "unfinished" for finding in self.findings)

    @property
    def why_left_out(self) -> str:
        """Why it counts in no mean, or "" if it does. Its best figure might have been better."""
        if self.ending not in _WHOLE:
            return self.ending
        if any(finding.kind == "died" and finding.is_alarm for finding in self.findings):
            return "died"
        return "stopped short" * self.is_short if self.best else "no figure"


@dataclass(frozen=True)
class Group:
    """`name` stands in for the settings of runs that have none. `seeds` has each one's figure."""

    config: settings.Config
    name: str
    trials: list[Trial]
    left_out: list[Trial]
    seeds: dict[Hashable, float]
    verdict: Verdict = "unknown"

    @property
    def mean(self) -> float | None:
        return sum(x / len(self.seeds) for x in self.seeds.values()) if self.seeds else None

    @property
    def stderr(self) -> float | None:
        count = len(self.seeds)
        return statistics.stdev(self.seeds.values()) / math.sqrt(count) if count > 1 else None


@dataclass(frozen=True)
class Sweep:
    """Runs and groups, the best first. `key` is "" if the runs have nothing to be ranked by."""

    key: str
    mode: Mode
    trials: list[Trial]
    groups: list[Group]
    outputs: set[str]


def trial_of(path: str, curves: Curves, findings: list[Finding], key: str | None) -> Trial:
    run = curves.run
    keys = _candidates(curves) if key is None else [key, metric_key(key)]
    figures = {name: _figures(curves, name) for name in keys if name in curves}
    reached = int(curves.steps[-1]) if len(run) else 0
    main = frozenset(name for name in curves if not curves.roles[name].is_of_a_part)
    return Trial(path, run.config, run.ending, findings, reached, figures, main)


def _candidates(curves: Curves) -> Iterator[str]:
    """Yield the keys that a sweep may be ranked by unasked. A test set is the last resort."""
    roles = curves.roles
    held_out = [k for k in curves if roles.is_held_out(k) and is_headline(curves, k)]
    losses = [k for k in roles.validation_losses if roles[k] is Role.VALIDATION_LOSS]
    scores = [k for k in held_out if roles[k].is_score or roles[k] is Role.ERROR]
    scores.sort(key=lambda key: _HALF_A_SCORE.search(key) is not None)
    if curves.reward:
        yield from (k for k in scores if roles[k] is Role.REWARD)
        yield curves.reward.key
    else:
        # One of several losses, as a detector has them, says less than a score does.
        keys = scores + losses if len(roles.training_losses) > 1 else losses + scores
        yield from sorted(keys, key=lambda key: key.startswith("test"))
        yield from roles.training_losses[:1]


def _figures(curves: Curves, key: str) -> Figures:
    curve, role = curves[key], curves.roles[key]
    values, steps = curve.finite.values, curve.finite.steps
    lowest, highest = (
        Record(float(values[pick(values)]), int(steps[pick(values)])) if len(values) else None
        for pick in (np.argmin, np.argmax)
    )
    # A score on a few samples comes in steps, so that two seeds often agree by chance.
    gaps = np.diff(np.unique(values / 2)) * 2 if role.is_score else ()
    grain = min(gaps, default=math.inf) if role.is_score else curve.resolution
    last = curves.figure(key, -1)
    return Figures(_MODES.get(role.better), lowest, highest, last, grain, hash(values.tobytes()))


def ranked(trials: Sequence[Trial], key: str | None = None, mode: Mode | None = None) -> Sweep:
    """Rank by `key`, or by the likeliest one that at least half of the runs with any have."""
    chosen = _chosen_key(trials, key)
    figures = [trial.figures[chosen] for trial in trials if chosen in trial.figures]
    mode = mode or next((own.mode for own in figures if own.mode), None if chosen else "min")
    if mode is None:
        raise InputError(f"which way is {chosen} better? Give --mode min or max (mode= in Python)")
    sign = 1 if mode == "min" else -1
    trials = [
        replace(t, best=own.lowest if mode == "min" else own.highest, last=own.last)
        if (own := t.figures.get(chosen))
        else t
        for t in trials
    ]
    outputs = settings.outputs([(trial.path, trial.config) for trial in trials])
    groups = list(_groups(trials, outputs, chosen))
    groups.sort(key=lambda group: math.inf if group.mean is None else sign * group.mean)
    trials = [trial for group in groups for trial in group.trials + group.left_out]
    trials.sort(key=lambda t: (sign * t.best.value if t.best else math.inf, t.path))
    by_seed = [{seed: sign * x for seed, x in group.seeds.items()} for group in groups]
    grain = min((own.grain for own in figures if own.grain < math.inf), default=0.0)
    with np.errstate(all="ignore"):  # a diverged run's figures may overflow in any arithmetic
        judged = zip(groups, verdicts(by_seed, grain), strict=True)
    return Sweep(chosen, mode, trials, [replace(g, verdict=v) for g, v in judged], outputs)


def _chosen_key(trials: Sequence[Trial], key: str | None) -> str:
    counts = Counter(name for t in trials for name, own in t.figures.items() if own.lowest)
    if key is not None and not counts:
        known = sorted({name for trial in trials for name in trial.keys})
        near = difflib.get_close_matches(key, known) or known
        hint = f"; try {listed(near, most=12)}" if near else ""
        raise InputError(f"no run has a finite figure for {key!r}{hint}")
    places: dict[str, int] = {}
    for trial in trials:  # a run that died early lacks its first choices, so the last place counts
        places |= {
            name: max(place, places.get(name, 0)) for place, name in enumerate(trial.figures)
        }
    enough = max(counts.values(), default=0) / 2
    return min(counts, key=lambda name: (counts[name] < enough, places[name]), default="")


def _groups(trials: Sequence[Trial], outputs: set[str], key: str) -> Iterator[Group]:
    """Runs without settings cannot be known to be alike, unless only a seed's folder differs."""
    varied = [n for n in settings.differing([t.config for t in trials]) if n not in outputs]
    members: dict[Hashable, tuple[dict[str, Any], str, list[Trial]]] = {}
    for trial in trials:
        config = {
            name: settings.without_seed(value) if name in varied else value
            for name, value in trial.config.items()
            if name not in outputs and not settings.is_seed(name, value)
        }
        name = "" if trial.config else settings.without_seed(trial.path)
        identity = name, *(settings.spelled(config, setting) for setting in varied)
        members.setdefault(identity, (config, name, []))[2].append(trial)
    by_path = len({settings.seed_in(trial.path) for trial in trials}) > 1
    for config, name, own in members.values():
        own = _with_the_short_marked(own)
        counted = [trial for trial in own if not trial.why_left_out]
        by_seed: dict[Hashable, list[float]] = {}
        for trial in counted:
            seed = _seeds(trial.config) + settings.seed_in(trial.path) * by_path
            # A seed that is run again counts once. Without seeds, so does a curve that recurs.
            figures = by_seed.setdefault(seed or trial.figures[key].fingerprint, [])
            figures += [trial.best.value] if trial.best else []
        seeds = {seed: statistics.mean(figures) for seed, figures in by_seed.items()}
        yield Group(config, name, counted, [trial for trial in own if trial.why_left_out], seeds)


def _with_the_short_marked(trials: Sequence[Trial]) -> list[Trial]:
    longest = max(trial.reached for trial in trials)
    return [
        replace(t, is_short=t.reached < longest * (1 if t.is_unfinished else _SHORT))
        if t.ending == "unknown"
        else t
        for t in trials
    ]


def _seeds(config: settings.Config) -> tuple[str, ...]:
    names = [n for n, x in config.items() if settings.is_seed(n, x) and x not in (None, -1)]
    return tuple(f"{name}={settings.spelled(config, name)}" for name in sorted(names))

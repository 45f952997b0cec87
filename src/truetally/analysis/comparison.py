"""Two runs side by side: where they part, how far apart they end, and which is faster."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from truetally.analysis.checks import findings_in
from truetally.analysis.curves import Curve, Curves, Ints
from truetally.analysis.finding import Finding
from truetally.analysis.noise import Floats, noise
from truetally.analysis.pace import Pace, paces
from truetally.analysis.settings import differing
from truetally.analysis.summary import Record, best_of, in_reading_order
from truetally.errors import InputError
from truetally.importers.reader import RunOrPath, as_run
from truetally.keys import Role
from truetally.states.score import Paired, Score

ROUNDING = 1e-12  # how far the same data, split in another way, may move a figure

_FEWEST_POINTS = 8
_STANDARD_ERRORS = 3
_PAIRED_STANDARD_ERRORS = 2  # fewer than for curves, as problems are independent
_MOST_INDEPENDENT = 16  # neighbouring gaps are alike, so a long run earns no more trust


@dataclass(frozen=True)
class Pair:
    """A key's figures in both runs at one step."""

    key: str
    step: int
    a: float
    b: float

    @property
    def difference(self) -> float:
        """B less A."""
        return self.b - self.a


@dataclass(frozen=True)
class Difference:
    """How one key differs.

    `last` is at the last step that both runs logged it, and `parts` at the first where they
    differ by more than the tolerance. `within_noise` says that the curves' own scatter explains
    the gap at their end. If it does not, another seed still may, which one run of each cannot show.
    """

    key: str
    last: Pair | None
    parts: Pair | None
    best: tuple[Record, Record] | None
    within_noise: bool


@dataclass(frozen=True)
class PairedScore:
    """B's score less A's on the problems that both scored, at these `steps` of A and of B.

    It compares two models, and not the settings that made them.
    """

    key: str
    steps: tuple[int, int]
    paired: Paired

    @property
    def beyond_noise(self) -> bool | None:
        """Whether the difference is over two standard errors, if there are problems enough."""
        difference, stderr, problems = self.paired
        return (
            abs(difference) > _PAIRED_STANDARD_ERRORS * stderr
            if problems >= _FEWEST_POINTS
            else None
        )


@dataclass(frozen=True)
class Comparison:
    """What `compare` finds. Each pair holds what is A's, and then what is B's.

    `parts` is the first difference in any figure. `mismatches` gives, in words, every reason not
    to call the runs the same, and `caveats` what makes their figures hard to compare. `settings`
    has those that differ, with `None` where a run lacks one.
    """

    parts: Pair | None
    differences: list[Difference]
    scores: list[PairedScore]
    speed: tuple[Pace, Pace] | None
    only_keys: tuple[list[str], list[str]]
    only_findings: tuple[list[Finding], list[Finding]]
    mismatches: list[str]
    caveats: list[str]
    settings: dict[str, tuple[Any, Any]] = field(default_factory=dict)

    @property
    def same(self) -> bool:
        """Whether the runs agree within the tolerance, from first to last."""
        return not self.mismatches


def compare(
    a: RunOrPath, b: RunOrPath, *, tolerance: float = ROUNDING, keys: Sequence[str] | None = None
) -> Comparison:
    """Compare two runs or paths in these keys, or in all but those of time and memory.

    Two figures differ if they are further apart than `tolerance` times the larger, or times the
    key's usual size where both are near zero.

    >>> from truetally import Report, Run
    >>> def run(*losses):
    ...     return Run(Report(values={"loss": v}, step=n) for n, v in enumerate(losses, start=1))
    >>> compare(run(4.0, 3.0, 2.0), run(4.0, 3.0, 2.01)).parts
    Pair(key='loss', step=3, a=2.0, b=2.01)
    >>> compare(run(4.0, 3.0, 2.0), run(4.0, 3.0, 2.01), tolerance=0.01).same
    True
    """
    return comparison_of(Curves(as_run(a)), Curves(as_run(b)), tolerance, keys)


def comparison_of(a: Curves, b: Curves, tolerance: float, keys: Sequence[str] | None) -> Comparison:
    if not 0 <= tolerance < np.inf:
        raise InputError(f"the tolerance must be a number from 0 up, not {tolerance}")
    if keys is None:
        every = dict.fromkeys([*in_reading_order(a), *in_reading_order(b)])
        keys = [key for key in every if not _is_beside_the_point(a if key in a else b, key)]
    with np.errstate(all="ignore"):  # a diverged run's figures may overflow in any arithmetic
        differences = [_difference(a, b, key, tolerance) for key in keys if key in a and key in b]
        speed = paces(a, b)
    scores = [score for each in differences if (score := _paired(a, b, each.key))]
    partings = [difference.parts for difference in differences if difference.parts]
    parts = min(partings, key=lambda pair: pair.step, default=None)
    found = findings_in(a), findings_in(b)
    only_findings = _lacking(*found), _lacking(*found[::-1])
    only_keys = (
        [k for k in keys if k in a and k not in b],
        [k for k in keys if k in b and k not in a],
    )
    mismatches = [f"{parts.key} differs at step {parts.step:,}"] if parts else []
    if not any(difference.last for difference in differences):
        mismatches.append("the runs have no figure at a step in common")
    elif ends := _uneven_ends(a, b):
        mismatches.append(ends)
    for name, curves, extra, findings in zip("AB", (a, b), only_keys, only_findings, strict=True):
        leading = [c.key for c in (*curves.training_losses, curves.reward) if c is not None]
        mismatches += [f"only {name} has {key}" for key in leading if key in extra]
        mismatches += [f"{name} died" for f in findings if f.kind == "died" and f.is_alarm]
    caveats = _caveats(a, b, [difference.key for difference in differences])
    first, second = a.run.config, b.run.config
    settings = {name: (first.get(name), second.get(name)) for name in differing([first, second])}
    return Comparison(
        parts, differences, scores, speed, only_keys, only_findings, mismatches, caveats, settings
    )


def _is_beside_the_point(curves: Curves, key: str) -> bool:
    role = curves.roles[key]
    return role is Role.GUARD or role.is_of_the_machine or curves.roles.is_summary(key)


def _shared(a: Curve, b: Curve) -> tuple[Ints, Ints, Ints]:
    """Return the steps that both have, and their places. Of a repeated step, the last counts."""
    steps = np.intersect1d(a.steps, b.steps)
    in_a, in_b = (np.searchsorted(curve.steps, steps, "right") - 1 for curve in (a, b))
    return steps, in_a, in_b


def _difference(a: Curves, b: Curves, key: str, tolerance: float) -> Difference:
    steps, in_a, in_b = _shared(a[key], b[key])
    x, y = a[key].values[in_a], b[key].values[in_b]

    def pair(index: int) -> Pair:
        return Pair(key, int(steps[index]), a.figure(key, in_a[index]), b.figure(key, in_b[index]))

    finite = np.isfinite(x) & np.isfinite(y)
    size = np.maximum(np.abs(x), np.abs(y))
    if finite.any() and min(x[finite].min(), y[finite].min()) <= 0:
        size = np.maximum(size, np.median(size[finite]))
    alike = (x == y) | (np.isnan(x) & np.isnan(y)) | (finite & (np.abs(x - y) <= tolerance * size))
    alike &= a[key].undefined[in_a] == b[key].undefined[in_b]
    best = best_of(a, key), best_of(b, key)
    return Difference(
        key,
        last=pair(-1) if len(steps) else None,
        parts=None if alike.all() else pair(int(np.argmin(alike))),
        best=(best[0], best[1]) if best[0] and best[1] else None,
        within_noise=bool(finite[-1:].all()) and _within_noise(x[finite], y[finite]),
    )


def _paired(a: Curves, b: Curves, key: str) -> PairedScore | None:
    """Pair the scores of the last step that both runs scored, or failing that each run's last."""
    if f"{key}/stderr" not in a or f"{key}/stderr" not in b:
        return None
    steps, in_a, in_b = _shared(a[key], b[key])
    i, j = (in_a[-1], in_b[-1]) if len(steps) else (-1, -1)
    ours, theirs = a.state(key, a[key].windows[i]), b.state(key, b[key].windows[j])
    if isinstance(ours, Score) and isinstance(theirs, Score) and (paired := theirs.paired(ours)):
        return PairedScore(key, (a[key].step(i), b[key].step(j)), paired)
    return None


def _within_noise(x: Floats, y: Floats) -> bool:
    """Say whether the last quarter's gap is unsure, or smaller than the curves' own jitter."""
    if len(x) < _FEWEST_POINTS:
        return False
    part = max(_FEWEST_POINTS // 2, len(x) // 4)
    gaps = (y - x)[-part:]
    error = gaps.std(ddof=1) / np.sqrt(min(part, _MOST_INDEPENDENT))
    jitter = (noise(x[-2 * part :]) + noise(y[-2 * part :])) / 2
    least = max(_STANDARD_ERRORS * error, jitter / 2, ROUNDING * np.abs(x[-part:]).max())
    return bool(abs(gaps.mean()) <= least)


def _lacking(own: Sequence[Finding], other: Sequence[Finding]) -> list[Finding]:
    shared = {(finding.kind, finding.key, finding.severity) for finding in other}
    return [f for f in own if (f.kind, f.key, f.severity) not in shared]


def _interval(curves: Curves) -> int:
    """Return the usual number of steps from one value of the leading key to the next."""
    leading = curves.reward or curves.training_loss
    steps = curves.steps if leading is None else leading.steps
    return int(np.median(np.diff(steps))) if len(steps) > 1 else 0


def _uneven_ends(a: Curves, b: Curves) -> str:
    ends = int(a.steps[-1]), int(b.steps[-1])
    # Logged at different intervals, two whole runs may have different last rows.
    if abs(ends[0] - ends[1]) < max(1, _interval(a), _interval(b)):
        return ""
    return f"A ends at step {ends[0]:,} and B at step {ends[1]:,}"


def _caveats(a: Curves, b: Curves, keys: Sequence[str]) -> list[str]:
    caveats = []
    counts = a.run.source.step_unit, b.run.source.step_unit
    if counts[0] != counts[1]:
        caveats.append(f"A counts {counts[0]}s and B counts {counts[1]}s.")
    elif (every := (_interval(a), _interval(b)))[0] != every[1] and all(every):
        caveats.append(
            f"A logs every {every[0]:,} and B every {every[1]:,} {counts[0]}s, so their figures at "
            "one step may be means over different spans."
        )
    for key in [key for key in keys if a.run.units.get(key) != b.run.units.get(key)][:1]:
        first, second = (curves.run.units.get(key, "no stated unit") for curves in (a, b))
        caveats.append(f"{key} is in {first} in A, and in {second} in B.")
    return caveats

"""The runs on a page, each with a name: those asked for, and then their earlier attempts."""

import warnings
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import groupby
from pathlib import Path

from truetally.analysis.checks import findings_in
from truetally.analysis.curves import Curves
from truetally.analysis.finding import Finding
from truetally.analysis.page.links import Links, Target
from truetally.errors import InputError, TallyWarning
from truetally.importers import read_all
from truetally.runlog import Run

_MOST_ATTEMPTS = 10  # for the whole page
_PLAIN_NAMES = ("tally.jsonl", "trainer_state.json", "metrics.csv")


@dataclass(frozen=True)
class ShownRun:
    """`attempts` gives the place on the page of the run's first attempt, second, and so on."""

    name: str
    curves: Curves
    findings: list[Finding] = field(default_factory=list)
    attempts: dict[int, int] = field(default_factory=dict)
    earlier: bool = False

    @cached_property
    def links(self) -> list[Links]:
        """Those of each finding."""
        return [Links(self.curves, finding) for finding in self.findings]

    @property
    def targets(self) -> list[Target]:
        """All that the findings name."""
        return [target for links in self.links for target in links.targets]


def shown_runs(given: Sequence[Run]) -> list[ShownRun]:
    runs = []
    for name, curves in zip(_names(given), map(Curves, given), strict=True):
        runs.append(ShownRun(name, curves, findings_in(curves)))
    for run in runs[:]:
        room = len(given) + _MOST_ATTEMPTS - len(runs)
        for number, attempt in _earlier_attempts(run.curves.run, room):
            run.attempts[number] = len(runs)
            name = f"attempt {number}" + f" of {run.name}" * (len(given) > 1)
            runs.append(ShownRun(name, Curves(attempt), earlier=True))
    return runs


def _earlier_attempts(run: Run, most: int) -> list[tuple[int, Run]]:
    """Read the latest of the runs that this one's log holds from before it began from scratch."""
    source, count = run.source, sum(not restart.step for restart in run.restarts)
    if run.exact or not 0 < count <= source.index or not (source.path and source.path.is_file()):
        return []
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", TallyWarning)  # they were given when the run was read
        try:
            *attempts, again = read_all(source.path)[source.index - count : source.index + 1]
        except (InputError, ValueError):
            return []
    if again.restarts != run.restarts:  # the log has changed, or was read with other options
        return []
    return list(enumerate(attempts, start=1))[max(0, count - most) :]


def _names(runs: Sequence[Run]) -> list[str]:
    """Name each run by as little of its path as tells it from the others."""
    files = [(run.source.path or Path("run")).absolute() for run in runs]
    paths = [(file.parent if file.name in _PLAIN_NAMES else file).parts for file in files]
    paths = [(*p, r.source.name) if r.source.name else p for p, r in zip(paths, runs, strict=True)]
    # A checkpoint's number says nothing of whose it is.
    depth = 2 if all(path[-1].startswith("checkpoint-") for path in paths) else 1
    while len({path[-depth:] for path in paths}) < len(set(paths)):
        depth += 1
    tails = [path[-depth:] for path in paths]
    shared = set.intersection(*(set(tail[1:-1]) for tail in tails))
    names = []
    for tail in tails:
        stretches = [(same, list(parts)) for same, parts in groupby(tail, shared.__contains__)]
        names.append("/".join("…" if same and p[1:] else "/".join(p) for same, p in stretches))
    times = Counter(names)
    return [name if times[name] == 1 else f"{name} ({i})" for i, name in enumerate(names, start=1)]

"""Runs cases inside one set of ranks, and says what is wrong with each result."""

import warnings
from dataclasses import dataclass
from pathlib import Path

import truetally as tt
from scorecard.guard import faults, healthy
from scorecard.guard.training import Outcome
from truetally.analysis.detectors import KINDS

WORLDS = {
    2: faults.ON_TWO_RANKS + healthy.ON_TWO_RANKS,
    4: faults.ON_FOUR_RANKS + healthy.ON_FOUR_RANKS,
}


@dataclass
class Trial:
    """One rank's view of a case. The first rank has what `truetally check` makes of the log."""

    story: str
    layout: str
    kind: str | None
    names: tuple
    begins: int
    deadline: int
    outcome: Outcome
    unguarded: list | None
    checked: list | None


def name_of(case):
    cls, changes = case
    return "-".join([cls.__name__, *(f"{k}={v}" for k, v in changes.items() if k != "names")])


def run_world(rank):
    """Run all cases for this number of ranks, as the scorecard's runner calls it."""
    return run_all(rank.index, WORLDS[rank.world_size], rank.folder)


def run_all(rank, cases, folder):
    """Return a `Trial` for each case. A healthy one runs without the guard too."""
    warnings.filterwarnings("ignore", module="torch")
    trials = {}
    for case in cases:
        (cls, changes), place = case, Path(folder, name_of(case))
        training = cls(place, **changes) if rank == 0 else cls(**changes)
        outcome = training.run()
        trials[name_of(case)] = Trial(
            training.story,
            training.layout,
            training.kind,
            getattr(training, "names", ()),
            training.begins,
            training.deadline,
            outcome,
            None if training.kind else cls(guarded=False, **changes).run().weights,
            tt.analysis.check(tt.read(place)) if rank == 0 else None,
        )
    return trials


def complaints(ranks):
    """Yield what is wrong with one case, given each rank's `Trial`."""
    first = ranks[0]
    findings, alarms = first.outcome.findings, first.outcome.alarms
    if any(trial.outcome.findings != findings for trial in ranks):
        yield "the ranks' findings differ"
    if [finding for finding in first.checked if finding.kind in KINDS] != findings:
        yield f"the log gives other findings: {first.checked}"
    if list(alarms) != ([first.kind] if first.kind else []):
        yield f"the alarms are {alarms}: {findings}"
    elif first.kind and not first.begins <= alarms[first.kind] <= first.deadline:
        yield f"it was found at step {alarms[first.kind]}"
    elif missing := [name for name in first.names if name not in findings[0].evidence]:
        yield f"the finding lacks {missing}: {findings[0].evidence}"
    if any(trial.unguarded not in (None, trial.outcome.weights) for trial in ranks):
        yield "the guard has changed the weights"

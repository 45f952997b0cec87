"""The rules that judge what `tt.guard` records, during the run and from its log alike.

A rule is a module with `find(window, total)`. It gets the latest Report, and the guard's states
merged since it started or resumed.
"""

from collections.abc import Callable

from truetally.analysis.checks.guard import (
    data_replay,
    eval_mode,
    lost_update,
    no_gradient,
    no_labels,
    nonfinite,
    not_optimized,
    replica_drift,
    resume_reset,
    same_batch,
    stale_gradient,
    stale_rollout,
)
from truetally.analysis.curves import Curves
from truetally.analysis.finding import SEVERITIES, Finding
from truetally.errors import warn
from truetally.report import Report
from truetally.runlog import Run
from truetally.runlog.windows import MALFORMED, StoredWindow, states_of
from truetally.states.guard import PREFIX, START
from truetally.states.guard_layers import LAYERS

RULES: dict[str, Callable[[Report, Report], Finding | None]] = {
    "nonfinite": nonfinite.find,
    "replica-drift": replica_drift.find,
    "not-optimized": not_optimized.find,
    "no-gradient": no_gradient.find,
    "lost-update": lost_update.find,
    "stale-gradient": stale_gradient.find,
    "same-batch": same_batch.find,
    "data-replay": data_replay.find,
    "resume-reset": resume_reset.find,
    "eval-mode": eval_mode.find,
    "no-labels": no_labels.find,
    "stale-rollout": stale_rollout.find,
}
# Later steps can clear these: a rare head gets its gradient, or an epoch proves to have ended.
_REVOCABLE = ("no-gradient", "data-replay")


class Judge:
    """Takes a run's windows in order, and keeps one finding of each kind."""

    def __init__(self) -> None:
        self._total = Report()
        self._earlier: list[Finding] = []  # from before the latest resume
        self._standing: dict[str, Finding] = {}

    @property
    def findings(self) -> list[Finding]:
        """The gravest first, and then by step."""
        first: dict[str, Finding] = {}
        for finding in sorted([*self._earlier, *self._standing.values()], key=_precedence):
            first.setdefault(finding.kind, finding)
        return list(first.values())

    def take(self, window: Report) -> list[Finding]:
        """Judge the next window, and return the findings that it brings."""
        own = {name: state for name, state in window.states.items() if name.startswith(PREFIX)}
        if not own:
            return []
        if START in own:
            self._earlier, self._standing, self._total = self.findings, {}, Report()
        self._total = self._total.then(Report(own, step=window.step))
        brought = []
        for kind, find in RULES.items():
            known, found = self._standing.get(kind), find(window, self._total)
            if found and (not known or _precedence(found)[0] < _precedence(known)[0]):
                self._standing[kind] = found
                brought.append(found)
            elif known and not found and kind in _REVOCABLE:
                del self._standing[kind]
        return brought


def findings_of(run: Run) -> list[Finding]:
    """Return what the guard found in a run, from its log."""
    judge = Judge()
    for window in run if run.exact else ():
        # Most logs have no guard, and decoding their states would take longer than all checks.
        if not isinstance(window, StoredWindow) or window.text is None or PREFIX in window.text:
            try:
                judge.take(Report(states_of(window)[0], step=window.step))
            except (*MALFORMED, IndexError):
                warn(f"the guard's findings end at step {window.step:,}, whose states are damaged")
                break
    return judge.findings


def beside(curves: Curves, others: list[Finding]) -> list[Finding]:
    """Return the guard's findings, and those of the other checks that they do not explain."""
    found = findings_of(curves.run)
    kinds = {finding.kind: finding for finding in found}

    def is_explained(other: Finding) -> bool:
        if other.kind != "nonfinite":
            return False
        if "nonfinite" in kinds and other.step >= kinds["nonfinite"].step:
            return True
        # A mean over no labels is NaN.
        is_loss = other.key in curves and curves.roles[other.key].is_loss
        return other.key.startswith(LAYERS) or ("no-labels" in kinds and is_loss)

    return found + [other for other in others if not is_explained(other)]


def _precedence(finding: Finding) -> tuple[int, int]:
    return SEVERITIES.index(finding.severity), finding.step

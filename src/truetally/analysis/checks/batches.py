"""One bad batch, which a window's mean hides and its `worst` does not."""

from collections.abc import Iterator
from dataclasses import replace

from truetally.analysis.checks import jumps, spikes
from truetally.analysis.curves import Curve, Curves
from truetally.analysis.finding import Finding, shown
from truetally.keys import Role
from truetally.states import Worst

_BRIEF = 3  # windows; a longer rise is the whole loss's
_TALL = 2.0  # times the other windows' worst, which is itself above most batches
_NEARBY = 2  # windows after a spike's start, among which is its worst batch
_MOST_FINDINGS = 5


def find(curves: Curves) -> Iterator[Finding]:
    """Give the loss's own rises, each spike at its batch's step, and then those that it hides."""
    found = list(jumps.find(curves))
    every = (curves[key].finite for key in curves.roles.in_training(Role.WORST))
    worst = next((c for c in every if c and _step_of(curves, c, len(c) - 1) is not None), None)
    if worst is None or curves.reward is not None or curves.is_pairwise:
        yield from found
        return
    yield from (_at_its_batch(curves, worst, finding) for finding in found)
    told = {int(worst.steps.searchsorted(finding.step)) for finding in found}
    rises = [
        rise
        for rise in (spikes.rises(curves, worst) if len(worst) > _BRIEF else ())
        if rise.stop - rise.start <= _BRIEF
        and worst.values[rise.peak] > _TALL * abs(rise.level)
        and told.isdisjoint(range(rise.start - _NEARBY, rise.stop + 1))
    ]
    rises.sort(key=lambda rise: rise.level - worst.values[rise.peak])
    for _, peak, _, level in rises[:_MOST_FINDINGS]:
        if (step := _step_of(curves, worst, peak)) is not None:
            evidence = (
                f"The batch at step {step:,} has a loss of {shown(worst.values[peak])}, where the "
                f"worst of a window is usually about {shown(level)} ({worst.key})."
            )
            yield Finding("spike", worst.key, step, "warning", evidence, "Look at that batch.")


def _at_its_batch(curves: Curves, worst: Curve, finding: Finding) -> Finding:
    start = int(worst.steps.searchsorted(finding.step))
    if finding.kind != "spike" or not finding.is_alarm or start == len(worst):
        return finding
    peak = start + int(worst.values[start : start + _NEARBY].argmax())
    if (step := _step_of(curves, worst, peak)) is None:
        return finding
    evidence = f"Its worst batch is at step {step:,}, with {shown(worst.values[peak])}."
    step = step if peak == start else finding.step
    return replace(finding, step=step, evidence=f"{finding.evidence} {evidence}")


def _step_of(curves: Curves, worst: Curve, index: int) -> int | None:
    """Return the id of a window's worst, if it can be a step of that window and so no sample."""
    state = curves.state(worst.key, worst.windows[index])
    name = state.top[0][1] if isinstance(state, Worst) and state.top else None
    since = worst.step(index - 1) if index else 0
    return name if isinstance(name, int) and since <= name <= worst.step(index) else None

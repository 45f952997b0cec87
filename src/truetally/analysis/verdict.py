"""A run's verdict, as `check`, `show` and the page all give it."""

from collections.abc import Sequence

from truetally.analysis.checks.coverage import main_curve
from truetally.analysis.checks.learning import is_yet_to_fall
from truetally.analysis.curves import Curves
from truetally.analysis.finding import SEVERITIES, Finding, counted
from truetally.analysis.record import silence
from truetally.redaction import redacted

CLEAN = "No problems found"
_FEWEST_VALUES = 10  # with fewer, the noise is unknown, and only gross faults show


def verdict(curves: Curves, findings: Sequence[Finding]) -> str:
    """Sum the findings up in a few words. Only a run that was judged and lived is clean."""
    counts = {severity: sum(f.severity == severity for f in findings) for severity in SEVERITIES}
    if alarms := [counted(counts[s], s) for s in ("error", "warning") if counts[s]]:
        return " and ".join(alarms)
    kinds, leading = {finding.kind for finding in findings}, main_curve(curves)
    if leading is None:
        return "Nothing is logged yet"
    if "died" in kinds:
        return "No alarms, but it failed after training"
    if curves.run.ending == "interrupted":
        return "No alarms, but it was interrupted"
    if silent := silence(curves.run):
        return f"No alarms, but nothing has been logged for {silent}"
    if "unjudged" in kinds:
        return "No alarms, but no loss that should fall was judged"
    if len(leading.finite) < _FEWEST_VALUES:
        values = counted(len(leading.finite), "reward value" if curves.reward else "loss value")
        return f"No alarms, but too short to judge ({values})"
    if curves.reward is None and is_yet_to_fall(curves, leading.finite):
        values = counted(len(leading.finite), "value")
        return f"No alarms, but the loss has not fallen yet ({values})"
    if any(finding.kind == "stuck" and finding.step == leading.step(0) for finding in findings):
        return f"No alarms, but {leading.key} has not clearly improved"
    if "unwatched" in kinds:
        return f"{CLEAN} in what was watched"
    if curves.run.unused:
        return f"{CLEAN} in what was read"
    return CLEAN + " so far" * ("unfinished" in kinds or curves.run.ending == "running")


def reservation(curves: Curves) -> str:
    """Return the sentence that goes with a verdict on part of a log, or "" for a whole one."""
    if (unused := curves.run.unused) is None:
        return ""
    were, first = ("was", "It") if unused.count == 1 else ("were", "The first")
    return (
        f"{counted(unused.count, 'line')} had a loss and {were} not used. "
        f'{first} is line {unused.line:,}: "{redacted(unused.text)}"'
    )

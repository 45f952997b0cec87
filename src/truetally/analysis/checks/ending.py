"""How a run ended: in an error, without a word, or short of its planned steps."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import pairwise

import numpy as np

from truetally.analysis.checks.nonfinite import GO_BACK
from truetally.analysis.curves import Curves
from truetally.analysis.finding import Finding, Severity, listed, time_of_day
from truetally.redaction import redacted
from truetally.runlog.run import Cause, Failure, Run

_TOLD: dict[Cause, tuple[str, str]] = {
    "out-of-memory": (
        "ran out of memory",
        "Use a smaller batch with more accumulation, shorter sequences, activation "
        "checkpointing or sharding.",
    ),
    "failed-write": (
        "could not write a file",
        "See whether the disk is full or over its quota. Do not trust the last checkpoint.",
    ),
    "timeout": (
        "timed out in a collective",
        "A rank hung, died or made another call than the rest. The one that reports the timeout "
        "was only waiting, so read the others' logs.",
    ),
    "killed": (
        "was killed",
        "Look at the scheduler's time limit and the host's memory, and resume from a checkpoint.",
    ),
    "nonfinite": ("stopped at a loss that is NaN or inf", GO_BACK),
    "traceback": ("raised an exception", "The traceback is in the log at that line."),
}
_RESUME = "Resume from the last checkpoint."
_PLAIN_CAUSES = ("out-of-memory", "failed-write")
_FROM_OUTSIDE = re.compile(r"KeyboardInterrupt|CANCELLED|TIME LIMIT|oom.kill")
_LONGEST_TEARDOWN = 100  # lines between two failures of one launch


def find(curves: Curves) -> Iterator[Finding]:
    run = curves.run
    logged = int(curves.steps[-1]) if len(run) else 0
    yield from run.noted
    if _is_our_log(run) and run.ending in ("failed", "interrupted", "killed"):
        yield _cut_short(curves, logged)
        return
    reached = max([logged, *(error.step or 0 for error in run.errors)])
    # Training that went on after an error has survived it.
    errors = [error for error in run.errors if error.step is not None or not len(run)]
    if last := [error for error in errors if (error.step or 0) >= reached]:
        yield _died(curves, _of_last_launch(last), reached)
    elif len(run) and not run.finished and _is_short(curves, logged):
        evidence = (
            f"The log ends at step {logged:,} of the {run.planned_steps:,} that were planned, "
            "and shows no error."
        )
        advice = "The run is still going, was stopped early, or was killed without a word."
        advice = "The run is still going." if run.ending == "running" else advice
        yield Finding("unfinished", "step", logged, "info", evidence, advice)


def _is_our_log(run: Run) -> bool:
    return run.exact and run.source.path is not None


def _cut_short(curves: Curves, logged: int) -> Finding:
    """Our own log says how its run ended."""
    run, when = curves.run, _when(curves, logged)
    if run.ending == "interrupted":
        evidence = f"The run was interrupted {when}."
        return Finding("unfinished", "step", logged, "info", evidence, _RESUME)
    if run.errors:
        return _died(curves, run.errors, logged)
    since = f" since {time_of_day(run.times[-1])}" if len(run) and run.times[-1] else ""
    evidence = (
        f"The log stops {when}, with no ending, and nothing has written to it{since}. The run was "
        "killed, unless this is a copy of a log that went on elsewhere."
    )
    return Finding("died", "step", logged, "error", evidence, _TOLD["killed"][1])


def _is_short(curves: Curves, reached: int) -> bool:
    """The last steps of a whole run are seldom logged."""
    stride = int(np.diff(curves.steps[-2:]).max(initial=1))
    return reached + stride < (curves.run.planned_steps or 0)


def _of_last_launch(errors: Sequence[Failure]) -> Sequence[Failure]:
    """Leave out a Ctrl-C if a later failure is no part of its teardown, but another launch's."""
    start, is_interrupted = 0, False
    for index, (before, error) in enumerate(pairwise(errors), start=1):
        is_interrupted |= before.is_interruption
        is_own = error.cause != "killed" and not error.is_echo
        is_apart = error.cause == "out-of-memory" or error.line - before.line > _LONGEST_TEARDOWN
        if is_interrupted and is_own and is_apart:
            start, is_interrupted = index, False
    return errors[start:]


def first_cause(errors: Sequence[Failure]) -> Failure:
    """Return the error that brought the others about.

    Ranks' output is interleaved by chance, so the first to print need not be the first to fail.
    A rank that times out or is killed may only have been waiting for one with a fault of its own.
    What follows Ctrl-C or the scheduler's signal, though, is the run being torn down.
    """
    first, *later = [error for error in errors if not error.is_echo] or errors
    if first.cause in _PLAIN_CAUSES or _FROM_OUTSIDE.search(first.text):
        return first
    if plain := [error for error in later if error.cause in _PLAIN_CAUSES]:
        return plain[0]
    earliest = {error.rank: error for error in reversed([first, *later])}
    own = [e for rank, e in earliest.items() if rank is not None and e.cause == "traceback"]
    return first if first.cause == "traceback" else min(own, key=errors.index, default=first)


def _died(curves: Curves, errors: Sequence[Failure], reached: int) -> Finding:
    run, error = curves.run, first_cause(errors)
    # A script may say that it is complete on its way out.
    if run.finished and not (error.cause == "killed" and _is_short(curves, reached)):
        is_grave = error.cause in _PLAIN_CAUSES
        finding = died(errors, "after training had finished", cites=True)
        return replace(finding, step=reached, severity="warning" if is_grave else "info")
    return replace(died(errors, _when(curves, reached), cites=not _is_our_log(run)), step=reached)


def _when(curves: Curves, reached: int) -> str:
    run = curves.run
    if not (reached or len(run)):
        return "before its first logged step"
    planned = f" of {run.planned_steps:,}" if run.planned_steps else ""
    last = "logged" if _is_our_log(run) else "good"
    return f"after {run.source.step_unit} {reached:,}{planned}, its last {last} one"


def died(errors: Sequence[Failure], when: str, *, cites: bool = False) -> Finding:
    """Return the finding for one launch's errors. It `cites` the line of a console's log."""
    error = first_cause(errors)
    what, advice = _TOLD[error.cause]
    severity: Severity = "error"
    if error.is_interruption:
        what, advice, severity = "was interrupted", _RESUME, "warning"
    elif "CANCELLED" in error.text and "DUE TO" not in error.text:
        what, advice = "was cancelled through Slurm", _RESUME
    elif "GuardError" in error.text:
        what, advice = "was stopped by an alarm", ""
    elif error.cause == "traceback" and not cites:
        advice = "The whole traceback is on that process's standard error."
    if cites:
        source = f"Line {error.line:,}" + (
            "" if error.rank is None else f", from rank {error.rank}"
        )
    else:
        source = "The error" + ("" if error.rank is None else f" on rank {error.rank}")
    evidence = f'The run {what} {when}. {source}: "{redacted(error.text)}"'
    evidence += f", at {error.where}." if error.where else ""
    ranks = sorted({e.rank for e in errors if e.rank is not None and e.rank != error.rank})
    if ranks and error.rank is not None:
        others = listed([str(rank) for rank in ranks])
        evidence += f" Rank{'s' * (len(ranks) > 1)} {others} failed too."
    return Finding("died", "step", error.step or 0, severity, evidence, advice)

"""How a run ended: in an error, or short of its planned steps."""

import re
from collections.abc import Iterator, Sequence
from itertools import pairwise

import numpy as np

from truetally.analysis.checks.nonfinite import GO_BACK
from truetally.analysis.curves import Curves
from truetally.analysis.finding import Finding, Severity, listed
from truetally.analysis.redaction import redacted
from truetally.runlog.run import Cause, Failure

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
# What a rank or a launcher says when another rank has gone.
_ECHO = re.compile(
    r"ChildFailedError|ProcessExitedException|ProcessRaisedException|CalledProcessError|"
    r"Connection (closed|reset) by|Broken ?pipe|remote process exited|ncclRemoteError|"
    r"communicator was aborted|ActorDiedError|terminate called|DistNetworkError",
    re.IGNORECASE,
)
_PLAIN_CAUSES = ("out-of-memory", "failed-write")
_FROM_OUTSIDE = re.compile(r"KeyboardInterrupt|CANCELLED|TIME LIMIT|oom.kill")
_LONGEST_TEARDOWN = 100  # lines between two failures of one launch


def find(curves: Curves) -> Iterator[Finding]:
    run = curves.run
    logged = int(curves.steps[-1]) if len(run) else 0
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
        yield Finding("unfinished", "step", logged, "info", evidence, advice)


def _is_short(curves: Curves, reached: int) -> bool:
    """The last steps of a whole run are seldom logged."""
    stride = int(np.diff(curves.steps[-2:]).max(initial=1))
    return reached + stride < (curves.run.planned_steps or 0)


def _of_last_launch(errors: Sequence[Failure]) -> Sequence[Failure]:
    """Leave out a Ctrl-C if a later failure is no part of its teardown, but another launch's."""
    start, is_interrupted = 0, False
    for index, (before, error) in enumerate(pairwise(errors), start=1):
        is_interrupted |= "KeyboardInterrupt" in before.text
        is_own = error.cause != "killed" and not _ECHO.search(error.text)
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
    first, *later = [error for error in errors if not _ECHO.search(error.text)] or errors
    if first.cause in _PLAIN_CAUSES or _FROM_OUTSIDE.search(first.text):
        return first
    if plain := [error for error in later if error.cause in _PLAIN_CAUSES]:
        return plain[0]
    earliest = {error.rank: error for error in reversed([first, *later])}
    own = [e for rank, e in earliest.items() if rank is not None and e.cause == "traceback"]
    return first if first.cause == "traceback" else min(own, key=errors.index, default=first)


def _died(curves: Curves, errors: Sequence[Failure], reached: int) -> Finding:
    run, error = curves.run, first_cause(errors)
    what, advice = _TOLD[error.cause]
    severity: Severity = "error"
    if "KeyboardInterrupt" in error.text:
        what, advice, severity = "was interrupted", "Resume from the last checkpoint.", "warning"
    elif "CANCELLED" in error.text and "DUE TO" not in error.text:
        what, advice = "was cancelled through Slurm", "Resume from the last checkpoint."
    # A script may say that it is complete on its way out.
    if run.finished and not (error.cause == "killed" and _is_short(curves, reached)):
        when = "after training had finished"
        severity = "warning" if error.cause in ("failed-write", "out-of-memory") else "info"
    elif reached or len(run):
        planned = f" of {run.planned_steps:,}" if run.planned_steps else ""
        when = f"after {run.source.step_unit} {reached:,}{planned}, its last good one"
    else:
        when = "before its first logged step"
    source = "" if error.rank is None else f", from rank {error.rank}"
    evidence = f'The run {what} {when}. Line {error.line:,}{source}: "{redacted(error.text)}"'
    ranks = sorted({e.rank for e in errors if e.rank is not None and e.rank != error.rank})
    if ranks and error.rank is not None:
        others = listed([str(rank) for rank in ranks])
        evidence += f" Rank{'s' * (len(ranks) > 1)} {others} failed too."
    return Finding("died", "step", reached, severity, evidence, advice)

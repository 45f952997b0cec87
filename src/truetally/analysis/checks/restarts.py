"""Resumes and fresh starts. They are no alarms, but they explain jumps and gaps."""

from collections.abc import Iterator

from truetally.analysis.curves import Curves
from truetally.analysis.finding import Finding, at_steps, counted

_MOST_FINDINGS = 10
_FEW = 2  # fresh starts, which each get a finding
_NO_CHECKPOINT = "If it was meant to resume, it did not find its checkpoint."


def find(curves: Curves) -> Iterator[Finding]:
    run, restarts = curves.run, curves.run.restarts
    if run.steps_back:
        first, times = run.steps_back[0], counted(len(run.steps_back), "time")
        evidence = (
            f"The step counter goes back {times}, first from {run[first - 1].step:,} to "
            f"{run[first].step:,}. Steps here count on instead, so that one is "
            f"{curves.steps[first]:,}; only resumes keep the log's own."
        )
        advice = "Give flush() a step that counts on across epochs."
        yield Finding("restart", "step", int(curves.steps[first]), "info", evidence, advice)
    if len(fresh := [restart.reached for restart in restarts if not restart.step]) > _FEW:
        times = counted(len(fresh), "time")
        evidence = f"Training started again from scratch {times}, last after step {fresh[-1]:,}."
        yield Finding("restart", "step", 0, "info", evidence, _NO_CHECKPOINT)
        restarts = tuple(restart for restart in restarts if restart.step)
    for number, restart in enumerate(restarts[:_MOST_FINDINGS], start=1):
        advice = ""
        if not restart.step:
            evidence = f"Training started again from scratch after step {restart.reached:,}."
            advice = _NO_CHECKPOINT
        else:
            evidence = f"Training was resumed after step {restart.step:,}."
            if restart.reached > restart.step:
                lost = counted(restart.reached - restart.step, "step")
                evidence += f" It had reached step {restart.reached:,}, so about {lost} were lost."
        if number == _MOST_FINDINGS and (rest := restarts[number:]):
            evidence += f" It restarted again {at_steps([later.step for later in rest])}."
        yield Finding("restart", "step", restart.step, "info", evidence, advice)

"""Resumes and fresh starts. They are no alarms, but they explain jumps and gaps."""

from collections.abc import Iterator

from truetally.analysis.curves import Curves
from truetally.analysis.finding import Finding, at_steps, counted

_MOST_FINDINGS = 10


def find(curves: Curves) -> Iterator[Finding]:
    restarts = curves.run.restarts
    for number, restart in enumerate(restarts[:_MOST_FINDINGS], start=1):
        advice = ""
        if not restart.step:
            evidence = f"Training started again from scratch after step {restart.reached:,}."
            advice = "If it was meant to resume, it did not find its checkpoint."
        else:
            evidence = f"Training was resumed after step {restart.step:,}."
            if restart.reached > restart.step:
                lost = counted(restart.reached - restart.step, "step")
                evidence += f" It had reached step {restart.reached:,}, so about {lost} were lost."
        if number == _MOST_FINDINGS and (rest := restarts[number:]):
            evidence += f" It restarted again {at_steps([later.step for later in rest])}."
        yield Finding("restart", "step", restart.step, "info", evidence, advice)

"""A running total, which takes in a window at the cost of that window."""

from collections.abc import Mapping
from typing import NamedTuple

from truetally.report.report import Report
from truetally.states.stacks import FEW_ENTRIES, Stack, entries, joined, pushed


class Total(NamedTuple):
    """`latest` has every key, but states that have grown large go on in it from empty.

    >>> from truetally.states import Mean
    >>> Total(Report({"loss": Mean(4, 1)})).then(Report({"loss": Mean(6, 3)})).report()["loss"]
    2.5
    """

    latest: Report
    earlier: Mapping[str, Stack] = {}

    @property
    def step(self) -> int:
        """The step at which the last window closed."""
        return self.latest.step

    def then(self, window: Report) -> "Total":
        """Merge with the window that follows."""
        latest = self.latest.then(window)
        states = latest.states
        large = [k for k, state in states.items() if state.grows and entries(state) > FEW_ENTRIES]
        if not large:
            return Total(latest, self.earlier)
        stacks = {key: pushed(self.earlier.get(key, ()), states[key]) for key in large}
        emptied = states | {key: states[key].empty() for key in large}
        latest = Report(emptied, step=latest.step, elapsed=latest.elapsed)
        return Total(latest, {**self.earlier, **stacks})

    def report(self) -> Report:
        """Return all the windows, merged."""
        if not self.earlier:
            return self.latest
        states = self.latest.states
        whole = {key: joined((*stack, states[key])) for key, stack in self.earlier.items()}
        return Report(states | whole, step=self.step, elapsed=self.latest.elapsed)

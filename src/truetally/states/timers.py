"""Time spent in a part of the step, kept by rank so that a straggler shows."""

from dataclasses import field

from truetally.states.arithmetic import divide
from truetally.states.state import Readings, State


class Timer(State, kind="timer"):
    """Each rank's seconds and calls.

    >>> (Timer({0: (2.0, 2)}) + Timer({1: (4.0, 1)})).read()
    {'value': 2.0, 'slowest_rank': 1, 'slowest': 4.0}
    """

    ranks: dict[int, tuple[float, int]] = field(default_factory=dict)

    def read(self) -> Readings:
        seconds = sum(seconds for seconds, _ in self.ranks.values())
        calls = sum(calls for _, calls in self.ranks.values())
        mean = divide(seconds, calls, "the timer never ran")
        if not calls:
            return {"value": mean, "slowest_rank": mean, "slowest": mean}
        means = {rank: seconds / calls for rank, (seconds, calls) in sorted(self.ranks.items())}
        slowest = max(means, key=means.__getitem__)
        return {"value": mean, "slowest_rank": slowest, "slowest": means[slowest]}

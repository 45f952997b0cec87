"""The evidence that the guard records. It has no readings, so no console or sink shows it.

A set of ranks is an integer with one bit for each. Each detector names its own keys.
"""

from dataclasses import field, replace
from typing import Any

from typing_extensions import Self

from truetally.states.state import Readings, State

PREFIX = "guard/"
START = "guard/start"  # the first step of a guard, or the first after a resume
STEPS = "guard/steps"
UNWATCHED = "guard/unwatched"

HEAD = 16
_LATEST_STEPS = 64


def ranks_in(ranks: int) -> list[int]:
    """Spell out a set of ranks.

    >>> ranks_in(0b101)
    [0, 2]
    """
    return [rank for rank in range(ranks.bit_length()) if ranks >> rank & 1]


class Evidence(State):
    """A state for rules to judge, not for people to read."""

    def read(self) -> Readings:
        return {}


class Occurrence(Evidence, kind="guard.sighting"):
    """The first step at which some ranks saw something. Within a step, the lowest `stage` wins.

    >>> Occurrence(7, 0b01, stage=1) + Occurrence(7, 0b10) + Occurrence(9, 0b01)
    Occurrence(step=7, ranks=2, facts={}, stage=0)
    """

    step: int = 0
    ranks: int = 0
    facts: dict[str, Any] = field(default_factory=dict)  # as the lowest of the ranks saw them
    stage: int = 0

    def merge(self, other: Self) -> Self:
        first, second = sorted((self, other), key=lambda s: (s.order(), s.ranks & -s.ranks))
        if first.order() == second.order():
            return replace(first, ranks=first.ranks | second.ranks)
        return first

    def order(self) -> tuple[int, ...]:
        return not self.ranks, self.step, self.stage


class Status(Occurrence, kind="guard.status"):
    """An occurrence that a later one replaces. One without facts says that the doubt is over."""

    def order(self) -> tuple[int, ...]:
        return not self.ranks, not self.facts, self.stage, self.step

    def then(self, later: Self) -> Self:
        self.check_mergeable(later)
        return later if later.ranks else self


class Series(Evidence, kind="guard.series"):
    """The first few of a run's `count` values, and the latest `keep`. One rank records it.

    >>> Series.of(0, "a", keep=1).then(Series.of(1, "b", keep=1))
    Series(count=2, head=('a', 'b'), latest=('b',), keep=1)
    """

    count: int = 0
    head: tuple[Any, ...] = ()
    latest: tuple[Any, ...] = ()
    keep: int = 1

    @classmethod
    def of(cls, index: int, value: Any, keep: int) -> Self:
        """Return the state of one value."""
        return cls(index + 1, (value,) if index < HEAD else (), (value,), keep)

    def merge(self, other: Self) -> Self:
        return self if self.count else other

    def then(self, later: Self) -> Self:
        self.check_mergeable(later)
        if not later.count:
            return self
        head, latest = self.head + later.head, self.latest + later.latest
        return type(self)(later.count, head[:HEAD], latest[-later.keep :], later.keep)


class Occasions(Evidence, kind="guard.occasions"):
    """For each rank, the latest steps at which something happened."""

    steps: dict[int, tuple[int, ...]] = field(default_factory=dict)

    def merge(self, other: Self) -> Self:
        steps = dict(self.steps)
        for rank, more in other.steps.items():
            steps[rank] = tuple(sorted({*steps.get(rank, ()), *more}))[-_LATEST_STEPS:]
        return type(self)(steps)


class Rounded(Evidence, kind="guard.rounded"):
    """For each parameter and dtype, how many sampled updates were lost, and of how many."""

    counts: dict[tuple[str, str], tuple[int, int]] = field(default_factory=dict)


class Unwatched(Evidence, kind="guard.unwatched"):
    """For each reason, the kinds of finding that were not looked for. No kinds stand for any."""

    reasons: dict[str, tuple[str, ...]] = field(default_factory=dict)

    def merge(self, other: Self) -> Self:
        reasons = dict(self.reasons)
        for reason, kinds in other.reasons.items():
            reasons[reason] = tuple(sorted({*reasons.get(reason, ()), *kinds}))
        return type(self)(dict(sorted(reasons.items())))

    def sentences(self) -> list[str]:
        """Say it for each reason.

        >>> Unwatched({"the model is compiled": ("a", "b")}).sentences()
        ['The guard does not look for a, b, because the model is compiled.']
        """
        return [
            f"The guard does not look for {', '.join(kinds)}, because {reason}."
            if kinds
            else f"The guard does not see all of the training, because {reason}."
            for reason, kinds in self.reasons.items()
        ]

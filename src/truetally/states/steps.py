"""Optimizer steps, and which of them were discarded."""

from collections.abc import Iterable, Sequence
from dataclasses import field

from truetally.states.arithmetic import divide
from truetally.states.elapsed import Elapsed
from truetally.states.reductions import Kind
from truetally.states.state import Readings

Spans = tuple[tuple[int, int], ...]


class Steps(Kind, kind="steps"):
    """Ranks take their steps together, so each counts once.

    `discards` holds, for each reason, half-open spans of step indices: counts alone could not
    tell two ranks that discard the same step from two that discard different ones.

    >>> (Steps(3, {"overflow": ((0, 1),)}) + Steps(3, {"overflow": ((0, 2),)})).read()
    {'value': 3, 'discarded': 2, 'discarded/overflow': 2}
    """

    count: int = 0
    discards: dict[str, Spans] = field(default_factory=dict)
    phase: str = ""

    @classmethod
    def from_numbers(cls, numbers: Sequence[int]) -> "Steps":
        # There is a number for each step that was kept.
        return cls(len(numbers))

    def in_phase(self, phase: str) -> "Steps":
        return Steps(self.count, self.discards, phase)

    def merge(self, other: "Steps") -> "Steps":
        return self._join(other, max(self.count, other.count), offset=0)

    def then(self, later: "Steps") -> "Steps":
        self.check_mergeable(later)
        return self._join(later, self.count + later.count, offset=self.count)

    def count_entries(self) -> int:
        return sum(map(len, self.discards.values()))

    def read(self) -> Readings:
        anywhere = union(span for spans in self.discards.values() for span in spans)
        reasons = {f"discarded/{reason}": _length(s) for reason, s in self.discards.items()}
        return {"value": self.count, "discarded": _length(anywhere), **reasons}

    def read_timed(self, elapsed: Elapsed) -> Readings:
        return {
            "per_s": divide(self.count, elapsed.phases.get(self.phase, 0), "no time has passed")
        }

    def _join(self, other: "Steps", count: int, offset: int) -> "Steps":
        discards = dict(self.discards)
        for reason, spans in other.discards.items():
            moved = ((start + offset, stop + offset) for start, stop in spans)
            discards[reason] = union((*discards.get(reason, ()), *moved))
        return Steps(count, discards, max(self.phase, other.phase))


def union(spans: Iterable[tuple[int, int]]) -> Spans:
    """Return the fewest spans, in order, that cover the same indices."""
    merged: list[tuple[int, int]] = []
    for start, stop in sorted(spans):
        if merged and start <= merged[-1][1]:
            merged[-1] = merged[-1][0], max(stop, merged[-1][1])
        else:
            merged.append((start, stop))
    return tuple(merged)


def _length(spans: Spans) -> int:
    return sum(stop - start for start, stop in spans)

"""States that exist only inside a buffer, between an observation and the flush."""

from collections.abc import Sequence

from truetally.states import Invalid, Last, State
from truetally.states.arithmetic import is_finite
from truetally.states.invalid import across_windows

Stamped = tuple[float, float]


class Latest(State):
    """`Last` with the order of the calls, since host and device values reach it out of order."""

    value: Stamped | None = None
    finite: Stamped | None = None
    nonfinite: int = 0

    @classmethod
    def of(cls, observations: Sequence[Stamped]) -> "Latest":
        """Build the state of `(value, stamp)` pairs."""
        good = [pair for pair in observations if is_finite(pair[0])]
        return cls(_newest(*observations), _newest(*good), len(observations) - len(good))

    def merge(self, other: "Latest") -> "Latest":
        return Latest(
            _newest(self.value, other.value),
            _newest(self.finite, other.finite),
            self.nonfinite + other.nonfinite,
        )

    def last(self) -> Last:
        """Drop the stamps."""
        value, finite = (pair[0] if pair else None for pair in (self.value, self.finite))
        return Last(value, finite, self.nonfinite)


def _newest(*pairs: Stamped | None) -> Stamped | None:
    return max(filter(None, pairs), key=lambda pair: pair[1], default=None)


class Groups(State):
    """One state for each label of a call with `by=`."""

    parts: tuple[State, ...] = ()

    def merge(self, other: "Groups") -> "Groups":
        return Groups(tuple(map(across_windows, self.parts, other.parts)))


def split(state: State, groups: int) -> Sequence[State]:
    """Return the state of each group."""
    assert isinstance(state, Groups | Invalid)
    return state.parts if isinstance(state, Groups) else [state] * groups

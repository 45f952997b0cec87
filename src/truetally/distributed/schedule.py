"""Notices, from the steps that ranks pass, that one of them has skipped a flush.

Ranks may pass different steps, so a difference alone is no evidence. An *interval* is the number of
steps from one flush to the next.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from truetally.distributed.wire import Calls, Slot
from truetally.states import State, Sum

# A window that stands for two is twice the next, and an ordinary one is as large: halfway is 1.5.
_DOUBLED = 1.5


class _Apart(NamedTuple):
    """A flush's lowest and highest step, with a rank that passed each."""

    low: int
    behind: int
    high: int
    ahead: int


class Schedule:
    """The steps of the latest flushes."""

    def __init__(self) -> None:
        self.calls: Calls = ()  # of the latest flush
        self._agreed: int | None = None  # the latest step that all ranks gave
        self._interval = 0  # that led up to it
        self._disagreements = 0  # the flushes since then
        self._apart: list[_Apart] = []  # the latest flushes in a row that had just two steps
        self._has_warned = False
        self._first_sizes: dict[Slot, float] = {}

    def began_doubled(self, states: Mapping[Slot, State]) -> bool:
        """Given this rank's window, tell whether it is the second, and the first was far larger."""
        if not self.calls:
            self._first_sizes = _sizes(states)
        if self._disagreements != 1 or self._agreed is not None:
            return False
        first, second = self._first_sizes, _sizes(states)
        votes = [first[slot] >= _DOUBLED * second[slot] for slot in first.keys() & second.keys()]
        return 2 * sum(votes) > len(votes)

    def note(self, calls: Calls, doubled: Sequence[int] = ()) -> list[str]:
        """Take in a flush's steps and the ranks that `began_doubled`, and return any warning."""
        before, self.calls = [step for _, _, step in self.calls] or [0], calls
        if len(calls) == 1:
            self._agreed, self._interval = calls[0][2], max(0, calls[0][2] - max(before))
            self._disagreements, self._apart, self._has_warned = 0, [], False
            return []
        self._disagreements += 1
        lowest, *_, highest = sorted((step, rank) for rank, _, step in calls)
        now = _Apart(*lowest, *highest)
        self._apart = [*self._apart[-2:], now] if len({call[2] for call in calls}) == 2 else []
        due = max(before) + (self._interval if len(before) == 1 else 0)
        # Ranks that once agreed are a whole interval apart, and those behind are on schedule.
        has_left = now.low == due and 0 < self._interval <= now.high - now.low
        since = now if has_left else self._trailing_since(doubled)
        if since is None or self._has_warned:
            return []
        self._has_warned = True
        return [
            f"rank {since.behind} flushed at step {since.low} and rank {since.ahead} at step "
            f"{since.high}, so their windows seem to pair up wrongly; every rank must call flush() "
            "as often as the others"
        ]

    def _trailing_since(self, doubled: Sequence[int]) -> _Apart | None:
        """Return the flush since which some ranks have gone through the others' steps, but late."""
        if len(self._apart) < 2:
            return None
        *earlier, last, now = self._apart
        if (last.behind, last.ahead) != (now.behind, now.ahead):
            return None
        interval, gap = now.low - last.low, now.high - now.low
        if interval <= 0 or now.high - last.high != interval:
            # An uneven schedule. Ranks that count at different speeds can fit it once, by chance.
            follows = earlier and (last.low, now.low) == (earlier[0].high, last.high)
            return earlier[0] if follows else None
        if self._disagreements > 2:  # the gap has grown by degrees, as with unequal data
            return None
        if self._agreed is not None:
            return last if gap == interval and last.low > self._agreed else None
        if now.ahead in doubled and now.behind not in doubled:
            return None if gap % interval else last
        # A gap of 1 from the start is also what ranks have that count from 0 and from 1.
        return last if gap == interval > 1 else None


def _sizes(states: Mapping[Slot, State]) -> dict[Slot, float]:
    """Return how much went into each state that tells: its weight, count or sum."""
    sizes = {}
    for slot, state in states.items():
        if state.is_built_in:
            size = state.total if isinstance(state, Sum) else getattr(state, "weight", None)
            size = size or getattr(state, "count", None)
            if isinstance(size, int | float) and size > 0:
                sizes[slot] = size
    return sizes

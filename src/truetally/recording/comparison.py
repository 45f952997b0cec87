"""Finds the misuse that no rank can see alone, from what rides along with the ranks' states.

One is a norm of tensors that several ranks hold, which would be counted once for each. The other is
a name that is a key on one rank and a label on another, which would be merged as one.
"""

import math
from dataclasses import field

from truetally.distributed.layout import ALONE
from truetally.distributed.wire import Message, Slot
from truetally.recording.names import Names
from truetally.states import Invalid, Norm, State

_SLOT = "", ALONE  # no metric's name is empty
_SEVERAL = "/"  # as a parent: the ranks gave different ones

# Replicas' sums of squares differ by no more than the order of their terms can make them.
_SAME_WITHIN = 1e-12

_SAY_WHICH = (
    "pass replicated=True if every rank holds the whole, as under DDP, the mesh dimensions along "
    "which ranks do, or replicated=False if each holds a shard of its own"
)
_CLASH = "it is a label of a metric on one rank, and another metric on another; rename one of them"

# A sum of squares, and how many ranks have it.
_Tie = tuple[float, int]
# The lowest of the ranks' parts, the highest, their number, and whether all are of 1s and −1s.
_Parts = tuple[_Tie, _Tie, int, bool]


class Claims(State, kind="claims"):
    """The parts of each norm in `Names.unplaced`, and `Names.parents`."""

    norms: dict[str, _Parts] = field(default_factory=dict)
    parents: dict[str, str] = field(default_factory=dict)

    def merge(self, other: "Claims") -> "Claims":
        norms, parents = self.norms | other.norms, self.parents | other.parents
        for key in self.norms.keys() & other.norms.keys():
            a, b = self.norms[key], other.norms[key]
            low, high = _tie(*sorted((a[0], b[0]))), _tie(*sorted((a[1], b[1]), reverse=True))
            norms[key] = low, high, a[2] + b[2], a[3] and b[3]
        parents |= {key: _SEVERAL for key, parent in self.parents.items() if parents[key] != parent}
        return Claims(norms, parents)


def _tie(winner: _Tie, other: _Tie) -> _Tie:
    same = math.isclose(winner[0], other[0], rel_tol=_SAME_WITHIN)
    return winner[0], winner[1] + other[1] * same


class Comparison:
    """Every rank judges the same merged claims, and so spoils the same keys."""

    def __init__(self, names: Names, has_mesh: bool) -> None:
        self._names, self._has_mesh = names, has_mesh
        self._parents: dict[str, str] = {}  # of all ranks, so that each is sent only once
        self._clashes: set[str] = set()

    def with_claims(self, states: dict[Slot, State]) -> dict[Slot, State]:
        """Return this rank's states, with its claims among them if it has any."""
        norms: dict[str, _Parts] = {}
        for key, elements in self._names.unplaced.copy().items():
            state = states.get((key, ALONE))
            if isinstance(state, Norm) and state.total:  # any number of copies of 0 is 0
                part = state.total, 1
                norms[key] = part, part, 1, state.total == elements * state.weight
        parents = self._names.parents.copy()
        return {**states, _SLOT: Claims(norms, parents)} if norms or parents else states

    def judge(self, merged: Message) -> tuple[Message, list[str]]:
        """Put `Invalid` in place of what the claims show to be wrong, and say what to warn of."""
        if _SLOT not in merged.states and not self._clashes:
            return merged, []
        states, doubts = merged.states.copy(), []
        if isinstance(claims := states.pop(_SLOT, None), Claims):
            for key, ((_, lowest), (_, copies), ranks, ones) in claims.norms.items():
                if lowest != copies or copies < 2 or ranks % copies:
                    continue
                equal = f"{copies} ranks gave norm() equal parts, which may be copies"
                if not ones:
                    states[key, ALONE] = Invalid(f"{equal}; {_SAY_WHICH}")
                # True shards of fresh gains or of signs tie too, so such a tie shows nothing.
                elif not self._has_mesh:
                    doubts.append(f"{key!r} is summed as shards, but {equal}; {_SAY_WHICH}")
            self._note(claims.parents)
        for key in self._clashes:
            if (key, ALONE) in states:
                states[key, ALONE] = Invalid(_CLASH)
        return merged._replace(states=states), doubts

    def _note(self, parents: dict[str, str]) -> None:
        unsent = self._names.parents
        for key, parent in parents.items():
            if self._parents.setdefault(key, parent) != parent or parent == _SEVERAL:
                self._clashes.add(key)
            if unsent.get(key) == parent or key in self._clashes:
                unsent.pop(key, None)

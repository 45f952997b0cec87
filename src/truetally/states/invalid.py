"""Merging that never raises: a key that cannot be merged loses its value and harms no other."""

from truetally.errors import reraise_interruption
from truetally.states.plain import snapshot
from truetally.states.state import Readings, State
from truetally.states.undefined import Undefined


class Invalid(State, kind="invalid"):
    """Stands in for a state that misuse has spoiled. It absorbs whatever it is merged with."""

    reason: str = "the state is invalid"
    is_explained: bool = False  # whoever recorded it tells the user, so a flush need not

    def merge(self, other: "Invalid") -> "Invalid":
        return self

    def read(self) -> Readings:
        return {"value": Undefined(self.reason)}


def across_ranks(a: State, b: State) -> State:
    """Return `a + b`, or an `Invalid` that says why there is none."""
    try:
        return a.merge(b) if type(a) is type(b) and a.merges_plainly else _checked(a + b)
    except Exception as error:  # a user's own merge may raise anything
        return _refusal(a, b, error)


def across_windows(earlier: State, later: State) -> State:
    """Return `earlier.then(later)`, or an `Invalid` that says why there is none."""
    try:
        if type(earlier) is not type(later):
            earlier.check_mergeable(later)
        elif earlier.merges_plainly:
            return earlier.merge(later)
        return _checked(earlier.then(later))
    except Exception as error:
        return _refusal(earlier, later, error)


def spoiled_by(error: Exception) -> Invalid:
    """Return what stands in for a state whose making raised. A signal's error goes on its way."""
    reraise_interruption(error)
    return Invalid(str(error) or repr(error))


def _checked(merged: State) -> State:
    # A user's merge may bring in NumPy's numbers, or things that no log can hold.
    return merged if getattr(merged, "is_built_in", False) else snapshot(merged)


def _refusal(a: State, b: State, error: Exception) -> Invalid:
    refusal, spoiled = spoiled_by(error), a if isinstance(a, Invalid) else b
    return spoiled if isinstance(spoiled, Invalid) else refusal

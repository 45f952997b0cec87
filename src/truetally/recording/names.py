"""Holds each name to one kind for the life of a Tally."""

from truetally.recording.deferred import Deferred
from truetally.states import State


class Names:
    """Refuses a second kind, or second settings, at the call that brings them."""

    def __init__(self) -> None:
        self._kinds: dict[str, str] = {}
        self._examples: dict[str, State] = {}

    def claim(self, key: str, kind: str) -> None:
        """Note that `key` has this kind, or raise if it has another."""
        known = self._kinds.setdefault(key, kind)
        if known != kind:
            raise TypeError(
                f"{key!r} is already recorded with {known}, so it cannot be recorded with {kind}; "
                "give one of them another name"
            )

    def claim_state(self, key: str, state: State | Deferred) -> None:
        """As `claim`, for a state that is added whole."""
        self.claim(key, f"add({state.kind})")
        if isinstance(state, State) and state.settings:
            self._examples.setdefault(key, state).check_mergeable(state)

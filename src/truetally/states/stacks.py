"""Merges consecutive states that grow with their data, at a cost that follows the data.

Merging each window into one total would copy that total every time. A *stack* holds consecutive
states unmerged, each more than twice the size of the next, so an entry is copied seldom.

>>> from truetally.states import Score
>>> stack = pushed((Score(problems=dict.fromkeys(range(500), (1, 0))),), Score(1, 1, unnamed=1))
>>> len(stack), joined(stack).unnamed
(2, 1)
"""

from functools import reduce

from truetally.states.invalid import across_windows
from truetally.states.state import State

# Copying so many entries costs about what the rest of a merge does.
FEW_ENTRIES = 64

Stack = tuple[State, ...]


def pushed(stack: Stack, state: State) -> Stack:
    """Return the stack with the state that follows it."""
    while stack and entries(stack[-1]) <= max(2 * entries(state), FEW_ENTRIES):
        stack, state = stack[:-1], across_windows(stack[-1], state)
    return (*stack, state)


def joined(stack: Stack) -> State:
    """Return the one state that a stack stands for."""
    return reduce(lambda later, earlier: across_windows(earlier, later), reversed(stack))


def entries(state: State) -> int:
    """Return how far a state has grown."""
    try:
        return state.count_entries() if state.grows else 0
    except (TypeError, AttributeError):  # its fields are malformed, as its merge will say
        return 0

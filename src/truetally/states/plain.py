"""Holds a user's state to the plain data that ranks, logs and checkpoints can carry."""

import numbers
from typing import Any

from truetally.states.state import State


def snapshot(state: State) -> State:
    """Return the state as other ranks will decode it, or raise if they cannot."""
    cls = type(state)
    if not isinstance(state, State):
        raise TypeError(f"expected a State, got {cls.__name__}; numbers go to mean() or sum()")
    if "kind" not in vars(cls):
        raise TypeError(f'name the kind: class {cls.__name__}(tt.State, kind="...")')
    pairs = zip(state.field_names, state.fields(), strict=True)
    return cls(*(_plain(value, f"{cls.__name__}.{name}") for name, value in pairs))


def _plain(value: Any, where: str) -> Any:
    if value is None or type(value) in (int, float, str, bool):
        return value
    if isinstance(value, tuple | list):
        return tuple(_plain(item, where) for item in value)
    if isinstance(value, dict):
        return {_plain(key, where): _plain(item, where) for key, item in value.items()}
    if isinstance(value, numbers.Real):
        return int(value) if isinstance(value, numbers.Integral) else float(value)
    raise TypeError(
        f"{where} holds a {type(value).__name__}; a state holds only numbers, strings, None, "
        "and tuples or dicts of those (use .item() or .tolist())"
    )

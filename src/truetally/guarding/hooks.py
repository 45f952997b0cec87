"""A name that is stored in the whole models which the first release pickled under the guard."""

from collections.abc import Callable


def Hook() -> Callable[..., None]:
    """Load a stored hook as a builtin that does nothing, so the next save is free of truetally."""
    return None.__init__  # type: ignore[misc,no-any-return]

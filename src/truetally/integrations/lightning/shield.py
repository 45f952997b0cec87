"""Keeps an error in the callback from ending the run."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import wraps
from typing import Any, TypeVar

from truetally.errors import GuardError, TallyWarning, reraise_interruption, warn

Method = TypeVar("Method", bound=Callable[..., Any])


class Shield:
    """Turns errors into one warning, but for those that the user has asked for."""

    def __init__(self) -> None:
        self._has_warned = False

    @contextmanager
    def __call__(self) -> Iterator[None]:
        try:
            yield
        except (GuardError, TallyWarning):
            raise
        except Exception as error:
            reraise_interruption(error)
            if not self._has_warned:
                self._has_warned = True
                warn(f"TallyCallback failed, so figures may be missing; the run goes on: {error!r}")


def shielded(method: Method) -> Method:
    """Run a method inside its object's `_shield`. After an error it returns `None`."""

    @wraps(method)
    def run(self: Any, *args: Any, **kwargs: Any) -> Any:
        with self._shield():
            return method(self, *args, **kwargs)

    return run  # type: ignore[return-value]

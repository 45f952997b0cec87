"""Keeps an error in truetally's own code from ending somebody else's run."""

from collections.abc import Callable
from typing import Any

from truetally.errors import GuardError, InputError, TallyWarning, reraise_interruption

_RAISED = object()


class Shield:
    """Remembers the first such error as `fault`. The trainer's own errors pass through."""

    def __init__(self) -> None:
        self.fault = ""

    def around(
        self, watcher: Callable[..., Any], method: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        """Return `watcher(method, ...)`. Whatever the watcher does wrong, `method` runs once."""
        results: list[Any] = []

        def run(*args: Any, **kwargs: Any) -> Any:
            results.append(_RAISED)
            results[-1] = method(*args, **kwargs)
            return results[-1]

        try:
            return watcher(run, *args, **kwargs)
        except Exception as error:
            if results and results[-1] is _RAISED:
                raise
            self._note(error)
        finally:
            result = results[-1:]
            results.clear()
        return result[0] if result else method(*args, **kwargs)

    def unless_faulty(
        self, watcher: Callable[..., Any], method: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        """As `around`, but after a fault `method` runs unwatched."""
        if self.fault:
            return method(*args, **kwargs)
        return self.around(watcher, method, *args, **kwargs)

    def hook(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Wrap a function of ours, so that an error in it gives `None`."""

        def shielded(*args: Any, **kwargs: Any) -> Any:
            try:
                return function(*args, **kwargs)
            except Exception as error:
                self._note(error)
                return None

        return shielded

    def _note(self, error: Exception) -> None:
        reraise_interruption(error)
        if isinstance(error, GuardError | InputError | TallyWarning):
            raise error  # these are meant for the user
        self.fault = self.fault or f"{type(error).__name__}: {error}"

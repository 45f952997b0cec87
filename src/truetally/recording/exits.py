"""Tells which exception, if any, is ending a Tally or its program. It handles no signal."""

import functools
import sys
import threading
from contextlib import suppress
from typing import Any, NoReturn

# What the last `sys.exit` stood for. Exit handlers cannot see it, and Hydra, click and
# `torch.multiprocessing` all turn the program's exception into such a call.
LAST_EXIT: list[BaseException | None] = [None]


class Exits:
    """Leaves out what was raised before it was made."""

    def __init__(self) -> None:
        self._old = LAST_EXIT[0], getattr(sys, "last_value", None), sys.exc_info()[1]

    def error(self, *, is_caller: bool) -> BaseException | None:
        """Return the exception that ends the program, or the one in hand if it `is_caller`'s.

        It is not when the collector calls, which may be in any handler.
        """
        # At a prompt, the program outlives its `last_value`.
        uncaught = None if hasattr(sys, "ps1") else getattr(sys, "last_value", None)
        for error in (sys.exc_info()[1] if is_caller else None, uncaught, LAST_EXIT[0]):
            if error is not None and all(error is not old for old in self._old):
                return fault_in(error)
        return None


def fault_in(error: BaseException) -> BaseException | None:
    """Return what went wrong, if anything did. An exit stands for the exception before it."""
    if isinstance(error, SystemExit):
        cause = error.__context__
        if isinstance(cause, KeyboardInterrupt) or (cause is not None and error.code):
            return fault_in(cause) or error
        return error if error.code else None
    if isinstance(error.__context__, KeyboardInterrupt):  # as click's `Abort` is
        return error.__context__
    is_early_stop = type(error).__name__ == "TrialPruned"  # Optuna's
    return None if is_early_stop or isinstance(error, StopIteration | GeneratorExit) else error


def keep_the_status() -> None:
    """Let a program that Ctrl-C has ended still die of that signal. Call it last at exit.

    Before 3.12, Python forgets to whenever it runs a string, as importing a dataclass does.
    """
    if type(getattr(sys, "last_value", None)) is KeyboardInterrupt and not hasattr(sys, "ps1"):
        with suppress(KeyboardInterrupt):
            exec("raise KeyboardInterrupt")


def went_on() -> None:
    """Forget an exit that the program has caught."""
    if LAST_EXIT[0] is not None and sys.exc_info()[1] is None:
        LAST_EXIT[0] = None


@functools.cache
def follow_exits() -> None:
    """Have `sys.exit` leave word, from now on."""
    leave = sys.exit

    @functools.wraps(leave)
    def exit(status: Any = None, /) -> NoReturn:
        if threading.current_thread() is threading.main_thread():
            stand_in = SystemExit(status)
            stand_in.__context__ = sys.exc_info()[1]
            LAST_EXIT[0] = fault_in(stand_in)
        leave(status)

    sys.exit = exit

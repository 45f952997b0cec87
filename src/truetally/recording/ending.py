"""Sees to what is pending in a Tally that its program never closes.

That closes nothing, since another exit handler may yet use the Tally, and another Tally its sinks.
"""

import atexit
import itertools
import sys
import weakref

from truetally.errors import reraise_interruption, warn
from truetally.recording.ledger import Ledger
from truetally.sinks import courier

_NUMBERS = itertools.count()
# In the order of their making, so that the latest is also the last in a log that they share.
_ALL: "weakref.WeakValueDictionary[int, Ledger]" = weakref.WeakValueDictionary()
_EARLY: "weakref.WeakValueDictionary[int, Ledger]" = weakref.WeakValueDictionary()


def watch(ledger: Ledger, has_services: bool) -> None:
    """Have the end of the program call `end`, after the program's own exit handlers if possible."""
    _ALL[next(_NUMBERS)] = ledger
    # Services' clients have shut down by then, and a `multiprocessing` child may run no handlers.
    children = sys.modules.get("multiprocessing")
    if has_services or (children is not None and children.parent_process() is not None):
        _EARLY[next(_NUMBERS)] = ledger
        courier.before_closing_at_exit(_end_early)


def end(ledger: Ledger) -> None:
    """Log what is pending, or warn of it. There is no caller to raise to."""
    try:
        ledger.end_unclosed()
    except Exception as error:
        reraise_interruption(error)
        if isinstance(error, Warning):
            raise
        warn(f"a Tally that was never closed could not log its last window: {error!r}")


def _end_early() -> None:
    for ledger in list(_EARLY.values()):
        if not courier.is_still_training(ledger.thread):
            end(ledger)


@atexit.register
def _end_all() -> None:
    for ledger in list(_ALL.values()):
        end(ledger)
    courier.close_at_exit()

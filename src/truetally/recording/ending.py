"""How a Tally's run ends: by `close`, or with a program that never calls that.

The end of a program closes nothing, since another exit handler may yet use the Tally, and another
Tally its sinks.
"""

import atexit
import functools
import itertools
import os
import sys
import weakref

from truetally.errors import reraise_interruption, warn
from truetally.recording import deaths
from truetally.recording.exits import Exits, follow_exits, keep_the_status
from truetally.recording.ledger import Ledger
from truetally.recording.outputs import Outputs
from truetally.recording.stalls import Watchdog
from truetally.sinks import courier

_NUMBERS = itertools.count()
# In the order of their making, so that the latest is also the last in a log that they share.
_ALL: "weakref.WeakValueDictionary[int, Ending]" = weakref.WeakValueDictionary()
_EARLY: "weakref.WeakValueDictionary[int, Ending]" = weakref.WeakValueDictionary()


class Ending:
    """Writes how the run ended, once. Without `close`, that follows the program's exit handlers."""

    def __init__(self, ledger: Ledger, outputs: Outputs, watchdog: Watchdog | None) -> None:
        self.ledger, self._outputs, self._watchdog = ledger, outputs, watchdog
        self._exits, self._is_written = Exits(), False
        self._has_warned = False  # of what was pending when the program ended
        _ALL[next(_NUMBERS)] = self
        if outputs.folder is not None or outputs.can_alert_anywhere or outputs.has_services:
            follow_exits()
        # Services' clients have shut down by then, and a `multiprocessing` child may run no
        # handlers. Its exception is only to be seen from its own finalizers.
        children = sys.modules.get("multiprocessing")
        is_child = children is not None and children.parent_process() is not None
        if outputs.has_services or is_child:
            _EARLY[next(_NUMBERS)] = self
            courier.before_closing_at_exit(_end_early)
        if is_child:
            _follow_the_child(os.getpid())

    def close(self) -> None:
        """Write the ending, and watch no more."""
        if self._watchdog:
            self._watchdog.stop()
        self.write(self._exits.error(is_caller=True))

    def end_unclosed(self, *, is_caller: bool = False) -> None:
        """Log what is pending, or warn of it, and write the ending. There is nobody to raise to."""
        error = self._exits.error(is_caller=is_caller)
        try:
            self._log_pending()
        except Exception as failure:
            reraise_interruption(failure)
            if isinstance(failure, Warning):
                raise
            warn(f"a Tally that was never closed could not log its last window: {failure!r}")
        finally:
            if not self.ledger.is_anothers:
                self.write(error)

    def warn_of(self, keys: list[str]) -> None:
        """Warn that `close` could not log these."""
        if keys and not self._has_warned:
            lost = f"closed without logging {', '.join(keys)}"
            warn(f"rank {self.ledger.rank} {lost}; flush() on every rank first")

    def _log_pending(self) -> None:
        ledger, log = self.ledger, self._outputs.log
        if ledger.is_closed or self._has_warned or ledger.is_anothers or not ledger.holds_any():
            return
        lost = f"without logging what it recorded after step {ledger.step}"
        if ledger.world_size > 1:  # no device is read: it may be stuck in a collective
            self._has_warned = True
            warn(f"rank {ledger.rank} ended {lost}; flush() on every rank first")
        elif log and log.is_superseded:  # a window now would make its run the log's latest
            self._has_warned = True
            warn(f"a Tally ended {lost}, as a later one has written {log.path}; close() it first")
        else:
            ledger.log_pending()

    def reopen(self) -> None:
        """Note that a trainer begins to train. It may go on where it has stopped."""
        log, (_, place) = self._outputs.log, self.ledger.next_places()
        if log and log.branch and log.branch.branch == place.branch:
            log.note_record()
        self._exits, self._is_written = Exits(), False

    def write(self, error: BaseException | None) -> None:
        """Say in the log that the run has ended, and tell the sinks if this error has ended it."""
        if not self._is_written:
            self._is_written = True
            try:
                self._write(error)
            except Exception as failure:  # which must not take the place of the program's own
                reraise_interruption(failure)
                warn(f"how the run ended could not be logged: {failure!r}")

    def _write(self, error: BaseException | None) -> None:
        ledger, outputs = self.ledger, self._outputs
        rank, ranks = ledger.exchange.known_ranks()
        log = outputs.log if rank == 0 else None
        if error is None:
            if self._watchdog:
                self._watchdog.went_on()
            if log:
                log.note({"ending": "finished"})
            return
        failure = deaths.failure_of(error, outputs, ledger.step, rank if ranks[1:] else None)
        if not (ledger.flushed or ranks[1:]) and failure.is_echo:
            return  # the parent of the processes that trained
        if log and not log.begin(*ledger.next_places()):
            return  # the log is another process's
        deaths.tell(failure, outputs, log.branch if log else ledger.flushed, is_first=rank == 0)


@functools.cache
def _follow_the_child(process: int) -> None:
    from multiprocessing.util import Finalize

    def end() -> None:
        if sys.exc_info()[1] is not None:
            _end_early(is_caller=True)

    Finalize(None, end, exitpriority=0)


def _end_early(*, is_caller: bool = False) -> None:
    for ending in list(_EARLY.values()):
        if not courier.is_still_training(ending.ledger.thread):
            ending.end_unclosed(is_caller=is_caller)


@atexit.register
def _end_all() -> None:
    for ending in list(_ALL.values()):
        ending.end_unclosed()
    courier.close_at_exit()
    if _ALL:  # under the launcher there is none, and the status is the script's own
        keep_the_status()

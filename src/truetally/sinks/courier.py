"""Carries reports to a service on a thread of its own, so that training never waits for one."""

import atexit
import os
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import cache
from typing import NamedTuple

from truetally.errors import warn, without_secrets
from truetally.private import Private
from truetally.report import Report
from truetally.report.finding import Finding

BACKLOG = 4096  # reports that may wait; beyond it the oldest go
FIRST_RETRY, LAST_RETRY = 1.0, 60.0


class Parcel(NamedTuple):
    """A report, when it was written, and the step that the run resumed from just before it.

    An alarm is a `finding`, beside an empty report.
    """

    report: Report
    time: float
    resumed: int | None
    finding: Finding | None = None


class Destination:
    """A connection to a service. The courier's thread sends and finishes, so those may block."""

    batch: int  # the most parcels for one `send`
    interval: float  # seconds to let parcels gather between deliveries

    def send(self, parcels: Sequence[Parcel]) -> None:
        """Connect if need be, and deliver. If this raises, the parcels will be offered again."""
        raise NotImplementedError

    def finish(self, failed: bool) -> None:
        """Disconnect. `failed` says that an exception is ending the run."""

    def abandon(self) -> None:
        """Learn, on the closing thread, that the courier has stopped waiting for the service."""

    def secrets(self) -> Iterable[str]:
        """Return what no message may quote from the client's errors."""
        return ()


class Courier:
    """Delivers parcels in order, retries failures, and gives up `timeout` seconds after closing.

    Warnings are issued from `post` and `close`, where the caller's filters and handlers see them.
    """

    def __init__(self, name: str, destination: Destination, timeout: float) -> None:
        self._name = name
        self._destination = destination
        self._timeout = timeout
        self._waiting: deque[Parcel] = deque()
        self._carried: list[Parcel] = []
        self._lock = threading.Lock()
        self._posted = threading.Event()
        self._closing = threading.Event()
        self._deadline = 0.0
        self._run_failed = False
        self._dropped = 0
        self._error = ""  # of the latest attempt
        self._news: deque[str] = deque()
        self.sender = threading.current_thread()
        # A daemon, because a client that hangs cannot be interrupted, only left behind.
        self._thread = threading.Thread(target=self._work, name=f"truetally-{name}", daemon=True)
        self._thread.start()
        _OPEN.add(self)
        _hook()

    @property
    def open(self) -> bool:
        """Whether this courier takes parcels: it is not closed, nor a copy in a forked child."""
        return self in _OPEN

    def post(self, parcel: Parcel) -> None:
        """Queue a parcel, without waiting."""
        if parcel.finding is None:  # a stall is posted by another thread than the training's
            self.sender = threading.current_thread()
        with self._lock:
            self._waiting.append(parcel)
            if len(self._waiting) > BACKLOG:
                self._drop_oldest()
        self._posted.set()
        self._tell_news()

    def hurry(self, failed: bool) -> None:
        """Start closing, and start the clock on it."""
        if not self._closing.is_set():
            self._run_failed, self._deadline = failed, time.monotonic() + self._timeout
            self._closing.set()
            self._posted.set()

    def close(self, failed: bool) -> None:
        """Wait for what is left to be delivered, and warn of whatever was not."""
        self.hurry(failed)
        _OPEN.discard(self)
        self._thread.join(min(self._deadline - time.monotonic(), threading.TIMEOUT_MAX))
        with self._lock:
            missed = self._dropped + len(self._carried) + len(self._waiting)
            self._waiting.clear()
        if self._thread.is_alive():
            self._destination.abandon()
            cause = f"it was still busy after timeout={self._timeout:g} seconds"
        else:
            cause = self._error or "it fell behind"
        if missed:
            reports = "1 report" if missed == 1 else f"{missed} reports"
            warn(f"the sink {self._name} closed with {reports} undelivered: {cause}")
        elif self._thread.is_alive() or self._error:
            warn(f"the sink {self._name} did not close cleanly: {cause}")

    def _drop_oldest(self) -> None:
        oldest = self._waiting.popleft()
        if oldest.resumed is not None:  # the rewind must still happen
            heir = self._waiting[0]
            steps = (step for step in (oldest.resumed, heir.resumed) if step is not None)
            self._waiting[0] = heir._replace(resumed=min(steps))
        if not self._dropped:
            self._news.append(f"is {BACKLOG} reports behind, and is dropping the oldest")
        self._dropped += 1

    def _tell_news(self) -> None:
        while self._news:
            warn(f"the sink {self._name} {self._news.popleft()}; training goes on")

    def _work(self) -> None:
        retry, has_failed = FIRST_RETRY, False
        while True:
            self._posted.wait()
            self._posted.clear()
            last_round = self._closing.is_set()
            try:
                self._deliver()
            except (Exception, SystemExit) as error:  # a client's login prompt may call exit()
                self._error = self._described(error)
                if not has_failed:
                    self._news.append(f"failed and will keep trying: {self._error}")
                pause, retry, has_failed = retry, min(2 * retry, LAST_RETRY), True
                self._posted.set()
            else:
                pause, retry, self._error = self._destination.interval, FIRST_RETRY, ""
            if last_round:
                break
            self._closing.wait(pause)
        try:
            self._destination.finish(self._run_failed)
        except (Exception, SystemExit) as error:
            self._error = self._error or self._described(error)

    def _described(self, error: BaseException) -> str:
        return without_secrets(repr(error), self._destination.secrets())

    def _deliver(self) -> None:
        while True:
            with self._lock:
                room = self._destination.batch - len(self._carried)
                for _ in range(min(room, len(self._waiting))):
                    self._carried.append(self._waiting.popleft())
                more = bool(self._waiting)
            if self._carried:
                self._destination.send(self._carried)
                self._carried = []
            if not more:
                return


_OPEN: set[Courier] = set()
_FIRST_AT_EXIT: set[Callable[[], None]] = set()

# `atexit` alone is too late: the clients' own handlers have shut them down by then, and
# `multiprocessing` children skip it. This is the earlier hook that `concurrent.futures` uses.
_REGISTER_EARLY = Private(
    "threading", "_register_atexit", "a Tally that is not closed may lose its last reports"
)

if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_OPEN.clear)


def before_closing_at_exit(job: Callable[[], None]) -> None:
    """Have the end of the program run this while the services still take reports."""
    _FIRST_AT_EXIT.add(job)
    _hook_early()


def close_at_exit() -> None:
    """Wait for every courier whose training has ended."""
    for job in _FIRST_AT_EXIT.copy():
        job()
    # Outside a prompt, `last_value` is the exception that is ending the program.
    failed = hasattr(sys, "last_value") and not hasattr(sys, "ps1")
    couriers = [courier for courier in _OPEN.copy() if not is_still_training(courier.sender)]
    for courier in couriers:
        courier.hurry(failed)
    for courier in couriers:
        courier.close(failed)


def is_still_training(thread: threading.Thread) -> bool:
    """Tell, at the end of the main thread, whether the program will wait for this one."""
    return thread is not threading.current_thread() and thread.is_alive() and not thread.daemon


@cache
def _hook_early() -> None:
    with suppress(RuntimeError):  # the program is ending already
        _REGISTER_EARLY.get(lambda _: None)(close_at_exit)


@cache
def _hook() -> None:
    atexit.register(close_at_exit)
    _hook_early()

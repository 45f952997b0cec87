"""Runs flushes on a thread of their own, one at a time and in order."""

import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

from truetally.report import Report

QUEUE_AT_MOST = 4


class Background:
    """A bounded queue whose errors reach the caller even if nobody looks at the futures."""

    def __init__(self) -> None:
        self._executor = ThreadPoolExecutor(1, "truetally-flush")
        self.lock = threading.RLock()
        self.queue: deque[Future[Report]] = deque()
        self._thread: threading.Thread | None = None
        self.error: BaseException | None = None

    def make_room(self) -> None:
        """Wait until the queue can take another job, and raise if an earlier one has failed."""
        self._wait(QUEUE_AT_MOST - 1)
        self.raise_error()

    def submit(self, job: Callable[[], Report]) -> "Future[Report]":
        """Queue a job. It cannot be cancelled, since the other ranks count on it."""
        future: Future[Report] = Future()
        future.set_running_or_notify_cancel()
        self._executor.submit(self._run, job, future)
        self.queue.append(future)
        return future

    def finish(self) -> None:
        """Wait until all jobs have ended. A sink, which runs in one, need not."""
        if threading.current_thread() is not self._thread:
            self._wait(0)

    def stop(self) -> None:
        """Let the thread end after its jobs."""
        self._executor.shutdown(wait=False)

    def raise_error(self) -> None:
        """Raise, once, the first error since the last that was raised."""
        if self.error is not None:
            error, self.error = self.error, None
            raise error

    def _wait(self, leave: int) -> None:
        while len(self.queue) > leave:
            (future := self.queue[0]).exception()
            if self.queue and self.queue[0] is future:
                self.queue.popleft()

    def _run(self, job: Callable[[], Report], future: "Future[Report]") -> None:
        self._thread = threading.current_thread()
        try:
            with self.lock:
                report = job()
        except BaseException as error:
            self.error = self.error or error
            future.set_exception(error)
        else:
            future.set_result(report)

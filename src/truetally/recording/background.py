"""Runs flushes on a thread of their own, one at a time and in order."""

import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait

from truetally.report import Report

QUEUE_AT_MOST = 4


class Background:
    """A bounded queue whose errors reach the caller even if nobody looks at the futures."""

    def __init__(self) -> None:
        self._executor: ThreadPoolExecutor | None = None
        self._queue: deque[Future[Report]] = deque()
        self._thread: threading.Thread | None = None
        self._error: BaseException | None = None

    def make_room(self) -> None:
        """Wait until the queue can take another job, and raise if an earlier one has failed."""
        while self._queue and (self._queue[0].done() or len(self._queue) >= QUEUE_AT_MOST):
            wait([self._queue.popleft()])
        self.raise_error()

    def submit(self, job: Callable[[], Report]) -> "Future[Report]":
        """Queue a job. It cannot be cancelled, since the other ranks count on it."""
        future: Future[Report] = Future()
        future.set_running_or_notify_cancel()
        self._executor = self._executor or ThreadPoolExecutor(1, "truetally-flush")
        self._executor.submit(self._run, job, future)
        self._queue.append(future)
        return future

    def finish(self) -> None:
        """Wait for every job. A sink or a callback, which runs inside one, does not wait."""
        if self._queue and threading.current_thread() is not self._thread:
            wait(list(self._queue))
            self._queue.clear()

    def raise_error(self) -> None:
        """Raise, once, the first error since the last that was raised."""
        if self._error is not None:
            error, self._error = self._error, None
            raise error

    def stop(self) -> None:
        """Finish, and let the thread go."""
        self.finish()
        if self._executor is not None:
            self._executor.shutdown(wait=False)

    def _run(self, job: Callable[[], Report], future: "Future[Report]") -> None:
        self._thread = threading.current_thread()
        try:
            report = job()
        except BaseException as error:
            self._error = self._error or error
            future.set_exception(error)
        else:
            future.set_result(report)

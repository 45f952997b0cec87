"""What the sinks for TensorBoard, MLflow and W&B have in common."""

import importlib
import sys
import time
from collections.abc import Iterable
from typing import Any

from truetally.errors import missing_extra
from truetally.report import Report
from truetally.report.finding import Finding
from truetally.sinks.courier import Courier, Destination, Parcel
from truetally.sinks.sink import Sink

TIMEOUT = 30.0


class ServiceSink(Sink):
    """A sink whose `write` only queues. It connects at the first one, and again after `close`."""

    def __init__(self, keys: Iterable[str] | None, timeout: float) -> None:
        if not timeout >= 0:
            raise ValueError(f"timeout is the seconds that close() may wait, not {timeout!r}")
        self._patterns = None if keys is None else (keys,) if isinstance(keys, str) else (*keys,)
        if not all(isinstance(pattern, str) for pattern in self._patterns or ()):
            raise TypeError(f"keys takes patterns such as 'valid/*', not {keys!r}")
        self._timeout, self._label = timeout, type(self).__name__
        self._courier: Courier | None = None
        self._resumed: int | None = None

    def write(self, report: Report) -> None:
        # Refused here, since a parcel that can never be delivered would hold up all the others.
        if abs(report.step) >= 2**63 - 1:
            raise ValueError(f"{type(self).__name__} takes steps of 64 bits, not {report.step}")
        courier = self._open_courier()
        resumed, self._resumed = self._resumed, None
        courier.post(Parcel(report, time.time(), resumed))

    def alert(self, finding: Finding) -> None:
        self._open_courier().post(Parcel(Report(step=finding.step), time.time(), None, finding))

    def rewind(self, step: int) -> None:
        self._resumed = step if self._resumed is None else min(step, self._resumed)

    def close(self) -> None:
        """Wait up to `timeout` seconds for delivery. The end of the program does this too."""
        if self._courier is not None and self._courier.open:
            error = sys.exc_info()[1]
            clean = error is None or (isinstance(error, SystemExit) and not error.code)
            self._courier.close(failed=not clean)

    def __getstate__(self) -> dict[str, Any]:
        # Launchers pickle a trainer, sinks and all, to start its ranks.
        return self.__dict__ | {"_courier": None}

    def _open_courier(self) -> Courier:
        if self._courier is None or not self._courier.open:
            self._courier = Courier(self._label, self._destination(), self._timeout)
        return self._courier

    def _destination(self) -> Destination:
        """Return an unopened connection. This runs on the training thread and must not block."""
        raise NotImplementedError


def client(module: str) -> Any:
    """Import a client's module, whose package has the name of its extra."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise missing_extra(module.partition(".")[0]) from error

"""Splits wall time among phases."""

import math
import threading
from collections.abc import Callable

from truetally.states import Elapsed


class Clock:
    """Charges time to whichever phase is current. It keeps durations, never readings."""

    def __init__(self, now: Callable[[], float]) -> None:
        self.now = now
        self.phase = ""
        self._since = now()
        self._spent: dict[str, float] = {}
        self._lock = threading.RLock()

    def switch(self, phase: str) -> None:
        """Charge the time so far to the current phase, and make `phase` current."""
        with self._lock:
            now = self.now()
            self._spent[self.phase] = self._spent.get(self.phase, 0.0) + float(now - self._since)
            self._since, self.phase = now, phase

    def take(self) -> Elapsed:
        """Return the time since the last `take`."""
        with self._lock:
            self.switch(self.phase)
            spent, self._spent = self._spent, {}
        return Elapsed(math.fsum(spent.values()), spent)

    def skip(self) -> None:
        """Charge the time since the last `take` to nothing."""
        self._since, self._spent = self.now(), {}

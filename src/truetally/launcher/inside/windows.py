"""Cuts a rank's steps into windows. All ranks cut at the same steps, with no collective."""

import resource
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import torch

from truetally.distributed import wire
from truetally.launcher import spool
from truetally.launcher.inside import timing
from truetally.launcher.inside.outbox import Outbox
from truetally.recording.apart import ApartTally
from truetally.states import Elapsed, State, Timer

# Up to which step a window has how many. A short run has a curve, and a long one a small log.
_SIZES = (20, 1), (200, 5), (100_000, 10), (sys.maxsize, 100)
_MARKS_AT_MOST = 4096


def ends_a_window(step: int) -> bool:
    return step % next(size for last, size in _SIZES if step <= last) == 0


class Windows:
    """Hands over what the Tally and the timeline hold."""

    def __init__(self, tally: ApartTally, timeline: timing.Timeline, outbox: Outbox) -> None:
        self._tally, self._timeline, self._outbox = tally, timeline, outbox
        self._spent: timing.Seconds = {}  # which only the outbox's thread touches
        self.step = 0

    def bound_the_timeline(self) -> None:
        if len(self._timeline) > _MARKS_AT_MOST:
            self._outbox.put(self._take_the_timeline())

    def close(self, step: int) -> None:
        """Start sending the window that ends at this step."""
        _record_memory(self._tally, self._timeline.device)
        rank, steps, self.step = self._tally.rank, step - self.step, step
        observations, add_the_time = self._tally.hand_over(), self._take_the_timeline()

        def window() -> spool.Window:
            add_the_time()
            states: dict[wire.Slot, State] = {}
            observations.drain(states)
            spent, self._spent = self._spent, {}
            seconds = sum(spent.values())
            phases = {timing.VALID: spent.pop(timing.VALID)} if timing.VALID in spent else {}
            phases[""] = sum(spent.values())
            for part in spent if steps else ():
                states[f"time/{part}", ""] = Timer({rank: (spent[part], steps)})
            elapsed = Elapsed(seconds, phases, phases)
            message = wire.Message(states, elapsed, step, first=rank, last=rank)
            return spool.Window(step, wire.within_limit(message)[1])

        self._outbox.put(window)

    def _take_the_timeline(self) -> Callable[[], None]:
        seconds = self._timeline.take()

        def add() -> None:
            for part, more in seconds().items():
                self._spent[part] = self._spent.get(part, 0.0) + more

        return add


def _record_memory(tally: ApartTally, device: torch.device | None) -> None:
    """The allocator's peak is not reset, since the script may print it."""
    if device is not None and device.type == "cuda":
        allocated = torch.cuda.memory_stats_as_nested_dict(device)["allocated_bytes"]["all"]
        tally.max("memory/device", allocated["current"])
        tally.max("memory/device_peak", allocated["peak"])
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    tally.max("memory/host_peak", peak if sys.platform == "darwin" else peak * 1024)
    with suppress(OSError):  # only Linux tells. Pages of mapped files are a cache, and left out.
        _, resident, of_files, *_ = map(int, Path("/proc/self/statm").read_bytes().split())
        tally.max("memory/host", (resident - of_files) * resource.getpagesize())

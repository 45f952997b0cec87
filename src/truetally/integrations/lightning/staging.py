"""A Tally that can hold a batch's observations apart, until it is known whether they count."""

from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist

from truetally.distributed import wire
from truetally.distributed.merge import as_report, merge
from truetally.integrations._hosted import _SINCE_LOGGED, HostedTally
from truetally.report import Report
from truetally.report.report import join_all
from truetally.states import State
from truetally.states.elapsed import NO_TIME
from truetally.states.invalid import across_windows

States = dict[wire.Slot, State]


class StagingTally(HostedTally):
    """Between `stage` and `unstage`, observations stay out of the window. Both wait for devices."""

    _staged: States | None = None

    def stage(self) -> None:
        """Hold apart whatever is recorded from now on."""
        self._scopes.observations.drain(self._window)
        self._staged = {}

    def unstage(self) -> States:
        """Return what was held apart. It counts only if it is passed to `keep`."""
        staged, self._staged = self._staged, None
        if staged is None:
            return {}
        self._scopes.observations.drain(staged)
        return staged

    def keep(self, states: States) -> None:
        """Put states into this rank's window."""
        join_all(self._window, states, across_windows)

    def take_phase(self, phase: str) -> States:
        """Take a phase's keys out of this rank's window."""
        self.keep(self.unstage())
        self._scopes.observations.drain(window := self._window)
        return {slot: window.pop(slot) for slot in [*window] if slot[0].startswith(f"{phase}/")}

    def peek(self) -> Report:
        if self._staged is None:
            return super().peek()
        self._scopes.observations.drain(self._staged)
        before = dict(self._window)
        self.keep(self._staged)
        try:
            return super().peek()
        finally:
            self._window.clear()
            self._window.update(before)

    def unlogged(self) -> Report:
        """Return what `take_unlogged` would, and leave it there."""
        return self.total(_SINCE_LOGGED)

    def gather(self, own: Any) -> list[Any]:
        """Return each rank's plain data. Every rank must call this."""
        everyone = [own] * self.world_size
        if len(everyone) > 1:
            with torch.inference_mode(False):  # a backend's threads cannot fill inference tensors
                dist.all_gather_object(everyone, own)
        return everyone

    def merged(self, states: States) -> Report:
        """Return the report of all ranks' states, outside any window. Every rank must call this."""
        packed: Iterable[bytes] = self.gather(wire.pack(wire.Message(states, NO_TIME)))
        report = as_report(merge([wire.unpack(message) for message in packed]))
        return self._ledger.collector.peeked(report)

    @property
    def _window(self) -> States:
        return self._ledger.states

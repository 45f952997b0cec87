"""The Tally: closes windows, merges ranks and keeps the totals."""

import operator
import os
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from datetime import timedelta
from typing import TYPE_CHECKING, Any

from typing_extensions import Self

from truetally.errors import ExchangeError, warn
from truetally.recording import wire
from truetally.recording.exchange import Exchange
from truetally.recording.history import History
from truetally.recording.layout import Layout
from truetally.recording.merge import merge
from truetally.recording.outputs import Outputs
from truetally.recording.recorder import Recorder
from truetally.recording.window import Slot
from truetally.report import Formula, Report, derive
from truetally.runlog import Position
from truetally.runlog.writer import new_id
from truetally.states import Invalid, State
from truetally.states.elapsed import NO_TIME
from truetally.states.invalid import across_windows

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup
    from torch.distributed.device_mesh import DeviceMesh


class Tally(Recorder):
    """Records metrics on each rank, and merges them exactly when flushed.

    `run_dir` is where the run log goes. `sinks=None` prints on the first rank, and `sinks=[]` is
    silent. The Tally joins `torch.distributed` if that is initialised: `group` or `mesh` choose
    the ranks, and `distributed=False` keeps it to this process. Ranks that differ only along the
    mesh's `replicated_dims` hold the same data, which counts once. `timeout` is the seconds that
    a collective may take.

    >>> tally = Tally(sinks=[])
    >>> tally.loss("loss", 4.0, weight=1)
    >>> tally.loss("loss", 2.0, weight=3)
    >>> tally.flush(step=1)["loss"]
    2.5
    """

    def __init__(
        self,
        run_dir: str | os.PathLike[str] | None = None,
        *,
        sinks: Iterable[Any] | None = None,
        group: "ProcessGroup | None" = None,
        distributed: bool = True,
        mesh: "DeviceMesh | None" = None,
        replicated_dims: str | Iterable[str] = (),
        timeout: float | timedelta | None = None,
        clock: Callable[[], float] = time.perf_counter,
    ) -> None:
        self._exchange = Exchange(group, mesh, distributed, timeout)
        super().__init__(Layout(mesh, replicated_dims), clock)
        self._outputs = Outputs(run_dir, sinks)
        self._history = History()
        self._branch = new_id()
        self._resumed: int | None = None
        self._unlogged = False  # share() has put something in the open window
        # Out of the buffers, but not yet merged with the other ranks:
        self._states: dict[Slot, State] = {}
        self._elapsed = NO_TIME
        self._formulas: dict[str, Formula] = {}
        self._warned: set[str] = set()
        if self.rank == 0:
            self._outputs.open()

    @property
    def rank(self) -> int:
        """This process's rank among those that the Tally joins."""
        return self._exchange.rank

    @property
    def world_size(self) -> int:
        """The number of ranks that the Tally joins."""
        return self._exchange.world_size

    def derive(self, name: str, fn: Formula) -> None:
        """Compute `fn(report)` for every report. An error or an undefined input is `Undefined`."""
        if not callable(fn):
            raise TypeError(f"derive({name!r}) takes a function of the report")
        self._names.claim(self._key(name), "derive()")
        self._formulas[self._key(name)] = fn

    def flush(self, step: int) -> Report:
        """Close the window, merge all ranks, and write the log and the sinks.

        Every rank must call this, and each gets the same report, at the highest of their steps.
        """
        return self._close_window(*self._merge_ranks(step))

    def share(self) -> None:
        """Merge the ranks' open windows without closing them. Every rank must call this."""
        merged, self._history.position = self._merge_ranks(self._last_step)
        self._history.shared = self._history.shared.then(merged)
        self._unlogged |= bool(merged.states)

    def peek(self) -> Report:
        """Return this rank's open window, with anything shared or restored. Consumes nothing."""
        return derive(self._history.shared.then(self._local()), self._formulas)

    def total(self, window: str = "run") -> Report:
        """Return all flushes since the run began, or since `reset(window)`, merged."""
        if window not in self._history.totals:
            known = ", ".join(map(repr, self._history.totals))
            raise KeyError(f"there is no window {window!r}, only {known}; reset() starts one")
        return derive(self._history.totals[window], self._formulas)

    def reset(self, window: str) -> None:
        """Start a named total, such as `"epoch"`, afresh. It takes in every later flush."""
        if not isinstance(window, str):
            raise TypeError(f"a window's name is a string, not {type(window).__name__}")
        self._history.totals[window] = Report(step=self._last_step)

    def state_dict(self) -> dict[str, Any]:
        """Return the totals and the open window. After `flush` or `share`, all ranks' are equal."""
        local = self._local()
        if not local.states:
            return self._history.dump()
        if self.world_size > 1:
            warn(
                f"state_dict() on rank {self.rank} lacks what other ranks have recorded since the "
                "last flush; call share() on every rank first"
            )
        return replace(self._history, shared=self._history.shared.then(local)).dump()

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Go back to a saved state, on every rank. The next flush rewinds the log to it."""
        self._history = History.load(state_dict)
        self._collect()
        self._states, self._elapsed, self._unlogged = {}, NO_TIME, False
        self._branch, self._resumed = new_id(), self._last_step

    def close(self) -> None:
        """Close the sinks. One process logs what is still pending; several ranks warn of it."""
        if self._closed:
            return
        self._closed = True
        self._reroute()
        try:
            local = self._local()
            if (local.states or self._unlogged) and self.world_size == 1:
                self._states, self._elapsed = {}, NO_TIME
                self._close_window(local, self._history.position)
            elif local.states or self._unlogged:
                keys = ", ".join(self._history.shared.then(local).states)
                warn(f"rank {self.rank} closed without logging {keys}; flush() on every rank first")
        finally:
            if self.rank == 0:
                self._outputs.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def _last_step(self) -> int:
        return self._history.totals["run"].step

    def _collect(self) -> None:
        """Move observations from the buffers, and time from the clock, to this rank's states."""
        from_steps = self._steps.drain()
        for slot, state in self._window.drain() + from_steps:
            earlier = self._states.get(slot)
            self._states[slot] = state if earlier is None else across_windows(earlier, state)
        # Read last, so that waiting for a device's queued work counts in the window that queued it.
        self._elapsed = self._elapsed.then(self._clock.take())

    def _message(self, step: int) -> wire.Message:
        self._collect()
        run = self._history.position.run
        return wire.Message(self._states, self._elapsed, step, run, self._branch)

    def _local(self) -> Report:
        return merge([self._message(self._last_step)])

    def _merge_ranks(self, step: int) -> tuple[Report, Position]:
        """Merge the ranks' windows and empty this rank's, or raise and keep it."""
        if self._closed:
            raise RuntimeError("this Tally is closed")
        if not self._exchange.joined:
            messages = [self._message(_as_step(step))]
        else:
            try:
                own = self._message(_as_step(step))
                payload = wire.pack(own)
            except Exception as error:
                # The others are waiting in the collective, so join it to tell them.
                failed = wire.Message({}, NO_TIME, 0, "", "", repr(error))
                self._exchange.gather(wire.pack(failed))
                raise
            # Packing loses nothing, so a rank need not unpack what equals its own payload.
            gathered = self._exchange.gather(payload)
            messages = [own if data == payload else wire.unpack(data) for data in gathered]
            for rank, message in enumerate(messages):
                if message.error:
                    raise ExchangeError(f"rank {rank} could not flush: {message.error}")
            # Time spent waiting for a slower rank is in that rank's window already.
            self._clock.skip()
        merged = merge(messages)
        self._states, self._elapsed = {}, NO_TIME
        self._branch = messages[0].branch
        position = self._history.position
        return merged, position if position.window else Position(messages[0].run, self._branch)

    def _close_window(self, merged: Report, before: Position) -> Report:
        history = self._history
        window = merged
        if history.shared.states or history.shared.seconds:
            window, history.shared = history.shared.then(merged), Report()
        self._unlogged = False
        history.totals = {name: total.then(window) for name, total in history.totals.items()}
        history.position = Position(before.run, self._branch, before.window + 1)
        report = derive(window, self._formulas)
        resumed, self._resumed = self._resumed, None
        if self.rank == 0:
            self._outputs.write(report, before, history.position, resumed)
        self._warn_of_misuse(window)
        return report

    def _warn_of_misuse(self, window: Report) -> None:
        messages = [
            f"{name!r} is undefined: {state.reason}"
            for name, state in window.states.items()
            if type(state) is Invalid
        ]
        messages += [
            f"the metric {key!r} hides the reading of that name; rename it to see both"
            for key in window.hidden_readings()
        ]
        for message in messages:
            if message not in self._warned:
                self._warned.add(message)
                warn(message)


def _as_step(step: Any) -> int:
    try:
        return operator.index(step)
    except TypeError:
        raise TypeError(f"flush(step) takes an integer, not {step!r}") from None

"""A window's way from this rank's states to the totals, the log and the sinks.

A signal's handler may run after any call, and may raise, or use the Tally. So each stage computes
first and then takes effect by plain stores, and a later call finishes what an earlier one has left.
"""

import operator
import os
import threading
from collections import defaultdict
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from contextlib import suppress
from typing import TYPE_CHECKING, Any, Protocol

from truetally.distributed.exchange import Exchange
from truetally.distributed.merge import as_report, merge
from truetally.distributed.wire import Message, Slot
from truetally.errors import ExchangeError, GuardError, reraise_interruption, warn
from truetally.recording.alarms import Alarms
from truetally.recording.background import Background
from truetally.recording.clock import Clock, Spent, as_elapsed, move
from truetally.recording.collecting.collector import Collector
from truetally.recording.comparison import Comparison
from truetally.recording.history import NOTHING, History
from truetally.recording.listeners import Listener
from truetally.recording.outputs import Outputs
from truetally.recording.saving import may_lack
from truetally.report import Formula, Report, derive
from truetally.report.report import misuse
from truetally.report.total import Total
from truetally.runlog import Position
from truetally.runlog.writer import new_id
from truetally.states import State
from truetally.states.invalid import across_windows, join_all

if TYPE_CHECKING:
    from truetally.distributed.link import Link


class Observations(Protocol):
    """What this rank has recorded and not yet turned into states."""

    def drain(self, into: dict[Slot, State]) -> None:
        """Move all observations into `into` (merging with across_windows). Waits for devices."""

    def holds_any(self) -> bool:
        """Tell, without waiting, whether a drain would bring anything."""

    def detach(self) -> "Observations":
        """Move them into a new holder, without waiting; another thread will drain that."""


_Aside = tuple[tuple[Observations, Spent], ...]


class _Part:
    """This rank's part of a window and, once it is sent, the call that sent it."""

    call, step, report = "flush", 0, NOTHING
    window = NOTHING  # the report without derived values, which one rank may have alone
    logged: tuple[tuple[int, dict[str, float]], ...] = ()
    link: "Link | None" = None
    functions: Mapping[str, Any] = {}  # of `collect`, if later calls may have replaced them

    def __init__(self) -> None:
        self.states: dict[Slot, State] = {}
        self.spent: Spent = defaultdict(float)
        self.progress: dict[Any, Any] = {}


class Ledger:
    """All that a Tally knows beyond its buffers. The Tally's methods give the contracts."""

    _aside: _Aside

    def __init__(
        self,
        observations: Observations,
        clock: Clock,
        exchange: Exchange,
        outputs: Outputs,
        comparison: Comparison,
        alarms: Alarms,
    ) -> None:
        self.exchange, self._outputs, self._comparison = exchange, outputs, comparison
        self.alarms = alarms
        self.flushed: Position | None = None  # after the latest flush
        # A trainer's own figures by step, which the next flush takes to every rank's live watch.
        self.logged: tuple[tuple[int, dict[str, float]], ...] = ()
        self._history = History(Position(), {"run": Total(NOTHING)})
        self._formulas: dict[str, Formula] = {}
        self.collector = Collector()
        self.listeners: tuple[Listener, ...] = ()
        self._branch, self._closed = new_id(), False
        self._resumed: int | None = None
        self._equalled_by = ""  # the call that last made the ranks' states equal
        self._has_recorded = False  # this rank has brought states to an exchange
        self._has_warned = False  # of what was pending when its program ended
        self.thread = threading.current_thread()  # that made the Tally, or flushed it last
        self._origin = ""  # the checksum of a state that was loaded since the last exchange
        self._owner: int | None = None  # the process that has joined ranks or flushed with it
        self.after_fork(observations, clock)
        self._forked = False
        if self.rank == 0:
            outputs.open()
        if exchange.link() and self._take_charge() and outputs.log and self.rank == 0:
            outputs.log.claim()

    @property
    def rank(self) -> int:
        """This process's rank among those that flush together."""
        return link.roster.rank if (link := self.exchange.link()) else 0

    @property
    def world_size(self) -> int:
        """The number of ranks that flush together."""
        return len(link.roster.members) if (link := self.exchange.link()) else 1

    @property
    def step(self) -> int:
        """The step of the latest window."""
        return self._history.totals["run"].step

    @property
    def is_anothers(self) -> bool:
        """Whether this is a forked child's copy of a Tally that its parent flushes."""
        return self._forked and self._owner != os.getpid()

    def next_places(self) -> tuple[Position, Position]:
        """Return where the next window will start from, and the branch that it will be on."""
        now = self._history.position
        return now if now.window else Position(now.run, self._branch), Position(
            now.run, self._branch
        )

    def derive(self, key: str, formula: Formula) -> None:
        """Compute a further figure for every report."""
        with self._background.idle():
            self._formulas[key] = formula

    def subscribe(self, listener: Listener) -> None:
        """Tell a listener the run so far, and then all that happens."""
        with self._background.idle():
            self._catch_up()
            self._collect()
            history = self._snapshot()[0]
            listener.restored(history.total("run").then(history.shared))
            self.listeners += (listener,)

    def unsubscribe(self, listener: Listener) -> None:
        """Tell a listener no more."""
        self.listeners = tuple(other for other in self.listeners if other is not listener)

    def flush(self, step: int, call: str = "flush") -> Report:
        """Merge all ranks' parts, close the window, and write the log and the sinks."""
        link = self._take_charge()
        with self._background.idle():
            self._collect()
            self._background.raise_error()
            if call == "flush":
                self.collector.end_window()
            return self._send(call, step, link, self._clock)

    def flush_async(self, step: int) -> "Future[Report]":
        """Set the window aside, and flush it on another thread."""
        link = self._take_charge()
        self._background.make_room()
        if link and not link.connect():  # only the training's thread may use the training's group
            future: Future[Report] = Future()
            future.set_result(self.flush(step))
            return future
        with suppress(TypeError):  # the flush tells all ranks of a bad step
            step = operator.index(step)
        spent: Spent = defaultdict(float)
        aside = self._aside = (*self._aside, (self._observations.detach(), spent))
        self._clock.drain(spent)
        functions = self.collector.end_window()

        def flush() -> Report:
            self._take_in(aside)
            self._open.functions = functions
            return self._send("flush", step, link)

        future, self._aside = self._background.submit(flush), ()
        return future

    def share(self) -> None:
        """Merge the ranks' parts, and keep them in the open window."""
        self.flush(0, "share")

    def peek(self, *, computes: bool = True) -> Report:
        """Return the open window. Unless it `computes`, none of the user's functions runs."""
        with self._background.idle():
            self._catch_up()
            self._collect()
            window = self._snapshot()[0].shared
            return derive(self.collector.peeked(window), self._formulas) if computes else window

    def total(self, window: str) -> Report:
        """Return a named total."""
        with self._background.idle():
            self._catch_up()
            return derive(self._history.total(window), self._formulas)

    def reset(self, window: str) -> None:
        """Start a named total afresh."""
        with self._background.idle():
            self._catch_up()
            self._history.reset(window)

    def state_dict(self) -> dict[str, Any]:
        """Return the totals and the open window. A rank's clock alone does not make it differ."""
        with self._background.idle():
            self._catch_up()
            self._collect()
            history, unshared = self._snapshot()
            saved = (history if unshared else self._history).dump()
            since = sum(self._open.spent.values())
        if unshared and self.world_size > 1:
            warn(
                f"state_dict() on rank {self.rank} lacks what other ranks have recorded since the "
                "last flush; call share() on every rank first"
            )
        elif self.world_size > 1 and not self._has_recorded and may_lack(self._equalled_by, since):
            warn(
                f"rank {self.rank} has recorded nothing, and its state_dict() lacks whatever other "
                "ranks have since the last flush; to save it, call share() on every rank first"
            )
        return saved

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        """Go back to a saved state, or raise and change nothing."""
        history, fresh, branch = History.load(saved), _Part(), new_id()
        origin = saved["payload"][:8] if history.position.window or history.shared.states else ""
        with self._background.idle():
            self._catch_up(wait=True)
            self._collect()
            self._history, self._open, self._shared_here = history, fresh, False
            self._equalled_by = "load"
            self.collector.end_window()
            self.alarms.resume(is_same_run=bool(origin))
            self.logged = ()
            self._branch, self._resumed, self._origin = branch, history.totals["run"].step, origin
            for listener in self.listeners:
                listener.restored(history.total("run").then(history.shared))
            self._outputs.warn_once(misuse(history.shared, history.total("run")))

    def close(self, stop_recording: Callable[[], None], write_ending: Callable[[], None]) -> None:
        """Stop the recording, log or warn of what is pending, and let go of all that is open."""
        if self._closed or self.is_anothers:
            return
        self._closed = True
        stop_recording()
        try:
            with self._background.idle(stop=True):
                self._log_pending()
        finally:
            for listener in self.listeners:
                listener.closed()
            write_ending()
            self.exchange.close()
            self._outputs.close(is_first=self.rank == 0)
        self._background.raise_error()

    def end_unclosed(self) -> None:
        """Log or warn of what is pending as `close` does, but leave all open."""
        if self._closed or self._has_warned or self.is_anothers:
            return
        unsent = self._open.states or self._sent or self._aside or self._shared_here
        if not (unsent or self._unlogged or self._observations.holds_any()):
            return
        log, step = self._outputs.log, self._history.totals["run"].step
        lost = f"without logging what it recorded after step {step}"
        if self.world_size > 1:  # no device is read: it may be stuck in a collective
            self._has_warned = True
            warn(f"rank {self.rank} ended {lost}; flush() on every rank first")
        elif log and log.is_superseded:  # a window now would make its run the log's latest
            self._has_warned = True
            warn(f"a Tally ended {lost}, as a later one has written {log.path}; close() it first")
        else:
            with self._background.idle():
                self._log_pending()

    def after_fork(self, observations: Observations, clock: Clock) -> None:
        """Start with no window, locks or thread: in a forked child, those are the parent's."""
        self._observations, self._clock, self._background = observations, clock, Background()
        # Observations pass through these four, in this order, and are always in just one.
        self._aside = ()
        self._open = _Part()
        self._sent: _Part | None = None
        self._unlogged: tuple[_Part, Position, Position, int | None] | None = None
        self._shared_here = False  # as opposed to restored, and so safe in a checkpoint
        self._forked, self._publishing = True, False

    def _take_charge(self) -> "Link | None":
        if self._closed:
            raise RuntimeError("this Tally is closed")
        self._owner, self.thread = self._owner or os.getpid(), threading.current_thread()
        if self.is_anothers:
            raise RuntimeError("this Tally belongs to the process that forked this one")
        return self.exchange.link()

    def _log_pending(self) -> None:
        self._publish()
        self._catch_up()
        self._collect()
        history, unshared = self._snapshot()
        if (unshared or self._shared_here) and self.world_size == 1:
            with suppress(GuardError):  # there is nothing left to stop
                self._send("flush", history.shared.step, None)
        elif (unshared or self._shared_here) and not self._has_warned:
            lost = f"closed without logging {', '.join(history.shared.states)}"
            warn(f"rank {self.rank} {lost}; flush() on every rank first")

    def _collect(self) -> None:
        if self._aside:
            self._take_in(self._aside)
        self._observations.drain(self._open.states)
        # The clock comes last, so that a device's queued work counts in the window that queued it.
        self._clock.drain(self._open.spent)

    def _take_in(self, aside: _Aside) -> None:
        for observations, spent in aside:
            observations.drain(self._open.states)
            move(spent, self._open.spent)

    def _send(
        self, call: str, step: Any, link: "Link | None", clock: Clock | None = None
    ) -> Report:
        """Send the open part. An interrupted call comes first, unless this just repeats it."""
        if self._unlogged:
            self._publish()
        if part := self._sent:
            self._finish(part)
        if not part or self._open.states or (part.call, part.step) != (call, step):
            fresh = _Part()
            part, self._open, self._sent = self._open, fresh, self._open
            part.call, part.step, part.link = call, step, link
            self._finish(part, clock=clock)
        if call == "flush":
            for listener in self.listeners:
                listener.flushed(part.report)
            self.alarms.stop_if_due()
        return part.report

    def _catch_up(self, *, wait: bool = False) -> None:
        """Finish an interrupted call, if that takes no waiting."""
        if self._unlogged and not self._publishing:
            self._publish()
        if self._sent:
            with suppress(ExchangeError, BlockingIOError):
                self._finish(self._sent, wait=wait)

    def _finish(self, part: _Part, *, wait: bool = True, clock: Clock | None = None) -> None:
        """Merge the part with the other ranks' and keep the result, or take it back and raise."""
        link, history = part.link, self._history
        try:
            if link:
                merged = link.reduce(lambda rank: self._message(part, rank), part.progress, wait)
            else:
                merged = merge([self._message(part, 0)])
            if part.call == "flush":
                given = part.functions, link, part.progress, wait
                history, merged = self.collector.closed(history, merged, *given)
        except Exception as error:
            reraise_interruption(error)
            if part.report is not NOTHING:  # a handler finished it, and got in this try's way
                return
            if not isinstance(error, BlockingIOError):
                whole = self._joined(part)
                if self._sent is part:
                    self._open, self._sent = whole, None
            raise
        if link and clock:  # the wait for a slower rank is in that rank's window already
            clock.drain(defaultdict(float))
        merged, doubts = self._comparison.judge(merged) if link else (merged, [])
        window, closes = as_report(merged), part.call == "flush"
        shared_here = not closes and (self._shared_here or bool(merged.states))
        after, window, before = history.advanced(window, merged.run, merged.branch, closes=closes)
        if self._sent is not part:
            return
        self._history, self._sent, self._shared_here = after, None, shared_here
        self._branch, self._origin = merged.branch, ""
        part.report = part.window = window
        self._equalled_by = part.call
        if part.states:
            self._has_recorded = True
        if closes:
            self._unlogged, self._resumed = (part, before, after.position, self._resumed), None
            self.flushed, self.logged, part.logged = after.position, (), merged.logged
        self._publish()
        if link:
            self._outputs.warn_once(link.review(merged) + doubts)

    def _publish(self) -> None:
        """Write out the closed window. The log can take it twice; the sinks get it once at most."""
        if not (unlogged := self._unlogged):
            return
        part, before, after, resumed = unlogged
        writes = not part.link or part.link.roster.rank == 0
        try:
            self._publishing = True
            report = part.report = derive(part.window, self._formulas)
            if writes and self._outputs.log and self._unlogged is unlogged:
                if part.link:
                    self._outputs.record.origin["world_size"] = len(part.link.roster.members)
                self._outputs.log.write(report, before, after)
        except Exception as error:
            reraise_interruption(error)
            if self._unlogged is unlogged:  # as in `_finish`
                raise
        finally:
            self._publishing = False
        if self._unlogged is unlogged:
            self._unlogged = None
            if writes:
                self._outputs.show(report, resumed)
            for step, figures in part.logged:
                self.alarms.take(Report(values=figures, step=step), speaks=writes)
            self.alarms.take(part.window, speaks=writes)
            self._outputs.warn_once(misuse(report, self._history.totals["run"].latest))

    def _message(self, part: _Part, rank: int) -> Message:
        history = self._history
        try:
            step = operator.index(part.step) if part.call == "flush" else history.totals["run"].step
        except TypeError:
            raise TypeError(f"flush(step) takes an integer, not {part.step!r}") from None
        if rank == 0 and self._outputs.log:
            self._outputs.log.claim()
        states = self._comparison.with_claims(part.states) if part.link else part.states
        own = states, as_elapsed(part.spent), step, history.position.run, self._branch
        calls = ((rank, part.call, step),)
        return Message(*own, rank, rank, "", self._origin, calls, logged=self.logged)

    def _joined(self, sent: _Part | None) -> _Part:
        """Return a copy of the open part, with what was sent before it."""
        whole = _Part()
        for part in filter(None, (sent, self._open)):
            join_all(whole.states, part.states.copy(), across_windows)
            move(part.spent.copy(), whole.spent)
        return whole

    def _snapshot(self) -> tuple[History, bool]:
        """Return the history with this rank's part as shared, and whether that has any states."""
        history, own = self._history, self._joined(self._sent)
        message = Message(own.states, as_elapsed(own.spent), history.totals["run"].step)
        shared = history.shared.then(as_report(merge([message])))
        return history._replace(shared=shared), bool(own.states)

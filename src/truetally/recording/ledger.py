"""A window's way from this rank's states to the totals, the log and the sinks.

It is open, then sent, then unlogged, and moves from each to the next by one commit. Between
them, a signal's handler may raise or use the Tally, and a later call finishes what was left.
"""

import operator
import os
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from contextlib import AbstractContextManager, suppress
from math import fsum
from typing import TYPE_CHECKING, Any

from truetally.distributed.exchange import Exchange
from truetally.distributed.merge import as_report, merge
from truetally.distributed.wire import Message, Slot
from truetally.errors import ExchangeError, GuardError, reraise_interruption
from truetally.recording.alarms import Alarms
from truetally.recording.atomic import Changes, atomic
from truetally.recording.background import Background
from truetally.recording.collecting.collector import Collector
from truetally.recording.comparison import Comparison
from truetally.recording.history import NOTHING, History
from truetally.recording.listeners import Listener
from truetally.recording.observations import Observations, Spent
from truetally.recording.outputs import Outputs
from truetally.report import Formula, Report, derive
from truetally.report.report import Total, join_all, misuse
from truetally.runlog import Position
from truetally.runlog.writer import new_id
from truetally.states import Elapsed, State
from truetally.states.invalid import across_windows

if TYPE_CHECKING:
    from truetally.distributed.link import Link

_Logged = tuple[tuple[int, dict[str, float]], ...]


class _Part:
    """This rank's part of a window, with the call that sends it."""

    report = window = NOTHING  # with derived values, which one rank may have alone, and without
    functions: Mapping[str, Any] = {}  # of `collect`, if later calls may have replaced them

    def __init__(self, call: str, step: Any, link: "Link | None") -> None:
        self.call, self.step, self.link = call, step, link
        self.states: dict[Slot, State] = {}
        self.spent: Spent = {}
        self.progress: dict[Any, Any] = {}


class Ledger:
    """All that a Tally knows beyond its buffers. `Totals` reads it."""

    def __init__(
        self,
        observations: Observations,
        exchange: Exchange,
        outputs: Outputs,
        comparison: Comparison,
        alarms: Alarms,
    ) -> None:
        self.exchange, self._outputs, self._comparison = exchange, outputs, comparison
        self.alarms, self.collector = alarms, Collector()
        self.flushed: Position | None = None  # after the latest flush
        # A trainer's own figures by step, which the next flush takes to every rank's live watch.
        self.logged: _Logged = ()
        self.history = History(Position(), {"run": Total(NOTHING)}, branch=new_id())
        self.formulas: dict[str, Formula] = {}
        self.listeners: tuple[Listener, ...] = ()
        self.is_closed = False
        self.has_recorded = False  # this rank has brought states to an exchange
        self.thread = threading.current_thread()  # that made the Tally, or flushed it last
        self._owner: int | None = None  # the process that has joined ranks or flushed with it
        self.after_fork(observations)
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
        return self.history.totals["run"].step

    @property
    def is_anothers(self) -> bool:
        """Whether this is a forked child's copy of a Tally that its parent flushes."""
        return self._forked and self._owner != os.getpid()

    def next_places(self) -> tuple[Position, Position]:
        """Return where the next window will start from, and the branch that it will be on."""
        now = self.history.position
        start = Position(now.run, self.history.branch)
        return now if now.window else start, start

    def flush(self, step: int, call: str = "flush") -> Report:
        """Merge all ranks' parts, and unless the call is "share", close the window and log it."""
        link = self._take_charge()
        with self.idle():
            self.observations.drain(self.states, self.spent)
            if self._background.error:
                self._background.raise_error()
            if call == "flush" and self.collector.functions:
                self.collector.end_window()
            return self._send(_Part(call, step, link), skips_the_wait=True)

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
        self.observations.detach()
        detached, part = self.observations.detached, _Part("flush", step, link)
        part.functions = self.collector.end_window()

        def flush() -> Report:
            for observations in detached:
                observations.drain(self.states, self.spent)
            return self._send(part)

        return self._background.submit(flush)

    def holds_any(self) -> bool:
        """Tell, without reading a device, whether anything has yet to be logged."""
        unsent = self.states or self._sent or self.history.is_unsaved or self._unlogged
        return bool(unsent or self.observations.holds_any())

    def log_pending(self) -> list[str]:
        """Flush what is pending if that takes no other rank, and otherwise return its keys."""
        with self.idle():
            self._publish()
            history, unshared = self.snapshot()
            if not (unshared or history.is_unsaved):
                return []
            if self.world_size > 1:
                return list(history.shared.states)
            with suppress(GuardError):  # there is nothing left to stop
                self._send(_Part("flush", history.shared.step, None))
            return []

    def close(self, warn_of: Callable[[list[str]], None], write_ending: Callable[[], None]) -> None:
        """Log what is pending or warn of its keys, and let go of all that is open."""
        self.is_closed = True
        try:
            self._background.stop()
            warn_of(self.log_pending())
        finally:
            for listener in self.listeners:
                listener.closed()
            write_ending()
            self.exchange.close()
            self._outputs.close(is_first=self.rank == 0)
        self._background.raise_error()

    def after_fork(self, observations: Observations) -> None:
        """Start with no window, locks or thread: in a forked child, those are the parent's."""
        self.observations, self._background = observations, Background()
        self.states: dict[Slot, State] = {}  # the open window, as far as it has been drained
        self.spent: Spent = {}
        self._sent: _Part | None = None
        self._unlogged: tuple[_Part, Position, Position, int | None, _Logged] | None = None
        self.history = self.history._replace(is_unsaved=False)
        self._forked, self._publishing = True, False

    def idle(self) -> AbstractContextManager[bool]:
        """Return the lock that flushes hold, once those in the background have ended."""
        if self._background.queue:
            self._background.finish()
        return self._background.lock

    def _take_charge(self) -> "Link | None":
        if self.is_closed:
            raise RuntimeError("this Tally is closed")
        self._owner, self.thread = self._owner or os.getpid(), threading.current_thread()
        if self._forked and self.is_anothers:
            raise RuntimeError("this Tally belongs to the process that forked this one")
        return self.exchange.link()

    def _send(self, part: _Part, skips_the_wait: bool = False) -> Report:
        """Send the open window. An interrupted call comes first, unless this just repeats it."""
        if self._unlogged:
            self._publish()
        if earlier := self._sent:
            self._finish(earlier)
        if not earlier or self.states or (earlier.call, earlier.step) != (part.call, part.step):
            self._seal(part)
            self._finish(part, skips_the_wait=skips_the_wait)
        else:
            part = earlier
        if part.call == "flush":
            for listener in self.listeners:
                listener.flushed(part.report)
            self.alarms.stop_if_due()
        return part.report

    def catch_up(self, *, wait: bool = False) -> None:
        """Finish an interrupted call, if that takes no waiting."""
        if not self._publishing:
            self._publish()
        if self._sent:
            with suppress(ExchangeError, BlockingIOError):
                self._finish(self._sent, wait=wait)

    def _finish(self, part: _Part, *, wait: bool = True, skips_the_wait: bool = False) -> None:
        """Merge the part with the other ranks' and keep the result, or take it back and raise."""
        try:
            window, shared, merged, doubts = self._merge(part, wait)
        except Exception as error:
            reraise_interruption(error)
            if part.window is not NOTHING:  # a handler finished it, and got in this try's way
                return
            if not isinstance(error, BlockingIOError):
                self._take_back(part)
            raise
        if part.link and skips_the_wait:  # which is in a slower rank's window already
            with self.observations.lock:
                self.observations.skip_time()
        is_first, self.has_recorded = self._sent is part, self.has_recorded or bool(part.states)
        self._advance(part, window if shared is NOTHING else shared.then(window), merged)
        self._publish()
        if part.link and merged and is_first:
            self._outputs.warn_once(part.link.review(merged) + doubts)

    def _merge(self, part: _Part, wait: bool) -> tuple[Report, Report, Message | None, list[str]]:
        """Return all ranks' parts, what they shared before, their message, and any warnings."""
        link, history = part.link, self.history
        if not (link or self.collector.functions or history.shared is not NOTHING):
            states = {name: state for (name, _), state in part.states.items()}
            if len(states) == len(part.states):  # so there is nothing to merge
                window = Report(states, step=self._check(part, 0), elapsed=_elapsed(part.spent))
                return window, NOTHING, None, []
        if link:
            merged = link.reduce(lambda rank: self._message(part, rank), part.progress, wait)
        else:
            merged = merge([self._message(part, 0)])
        if part.call == "flush":
            given = part.functions, link, part.progress, wait
            history, merged = self.collector.closed(history, merged, *given)
        merged, doubts = self._comparison.judge(merged) if link else (merged, [])
        return as_report(merged), history.shared, merged, doubts

    def _check(self, part: _Part, rank: int) -> int:
        """Return the part's step, or raise if this rank could not log it."""
        try:
            step = operator.index(part.step) if part.call == "flush" else self.step
        except TypeError:
            raise TypeError(f"flush(step) takes an integer, not {part.step!r}") from None
        if rank == 0 and self._outputs.log:
            self._outputs.log.claim()
        return step

    def _message(self, part: _Part, rank: int) -> Message:
        step, history = self._check(part, rank), self.history
        states = self._comparison.with_claims(part.states) if part.link else part.states
        own = states, _elapsed(part.spent), step, history.position.run, history.branch
        calls = ((rank, part.call, step),)
        return Message(*own, rank, rank, "", history.origin, calls, logged=self.logged)

    @atomic
    def _seal(self, part: _Part) -> Changes:
        yield from ((part.states.update, self.states), (self.states.clear,))
        yield from ((part.spent.update, self.spent), (self.spent.clear,))
        yield setattr, self, "_sent", part

    @atomic
    def _take_back(self, part: _Part) -> Changes:
        if self._sent is part:
            states, spent = self._unshared()
            yield from ((self.states.clear,), (self.states.update, states))
            yield self.spent.update, spent
            yield setattr, self, "_sent", None

    @atomic
    def _advance(self, part: _Part, window: Report, merged: Message | None) -> Changes:
        if self._sent is not part:
            return
        old = self.history
        run, branch = (merged.run, merged.branch) if merged else (old.position.run, old.branch)
        before = old.position if old.position.window else Position(run, branch)
        if part.call == "share":
            is_unsaved = old.is_unsaved or bool((merged or part).states)
            new = History(before, old.totals, window, branch, "share", is_unsaved, old.resumed)
        else:
            after = Position(before.run, branch, before.window + 1)
            totals = {name: total.then(window) for name, total in old.totals.items()}
            new = History(after, totals, NOTHING, branch, "flush")
            logged = (merged or self).logged
            yield setattr, self, "_unlogged", (part, before, after, old.resumed, logged)
            yield from ((setattr, self, "flushed", after), (setattr, self, "logged", ()))
        yield from ((setattr, self, "history", new), (setattr, self, "_sent", None))
        yield from ((setattr, part, "window", window), (setattr, part, "report", window))

    def _publish(self) -> None:
        """Write out the closed window. The log can take it twice; the sinks get it once at most."""
        if not (unlogged := self._unlogged):
            return
        (part, before, after, resumed, logged), outputs = unlogged, self._outputs
        writes = not part.link or part.link.roster.rank == 0
        try:
            self._publishing = True
            if self.formulas:
                part.report = derive(part.window, self.formulas)
            if writes and outputs.log and self._unlogged is unlogged:
                if part.link:
                    outputs.record.origin["world_size"] = len(part.link.roster.members)
                outputs.log.write(part.report, before, after)
        except Exception as error:
            reraise_interruption(error)
            if self._unlogged is unlogged:  # as in `_finish`
                raise
        finally:
            self._publishing = False
        if self._unlogged is unlogged:
            self._unlogged = None
            if writes and outputs.sinks:
                outputs.show(part.report, resumed)
            for step, figures in logged:
                self.alarms.take(Report(values=figures, step=step), speaks=writes)
            self.alarms.take(part.window, speaks=writes)
            if messages := misuse(part.report, self.history.totals["run"].latest):
                outputs.warn_once(messages)

    def _unshared(self) -> tuple[dict[Slot, State], Spent]:
        """Return a copy of the open window, with what was sent before it."""
        sent = self._sent or _Part("", 0, None)
        states, spent = sent.states.copy(), sent.spent.copy()
        join_all(states, self.states.copy(), across_windows)
        return states, spent | {p: spent.get(p, 0.0) + s for p, s in self.spent.copy().items()}

    def snapshot(self) -> tuple[History, bool]:
        """Return the history with this rank's part as shared, and whether that has any states."""
        self.catch_up()
        self.observations.drain(self.states, self.spent)
        history, (states, spent) = self.history, self._unshared()
        own = as_report(merge([Message(states, _elapsed(spent), self.step)]))
        return history._replace(shared=history.shared.then(own)), bool(states)


def _elapsed(spent: Spent) -> Elapsed:
    return Elapsed(fsum(spent.values()), spent, spent)

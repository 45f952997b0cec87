"""Brings what lies on devices to the host, many tensors at a time, and makes states of it."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from operator import delitem
from typing import Any, NamedTuple

from truetally.distributed.wire import Slot
from truetally.recording.atomic import Changes, atomic
from truetally.recording.deferred import Deferred, unreadable
from truetally.recording.groups import Groups
from truetally.recording.samples import Samples
from truetally.recording.steps import Step, counted, leftovers
from truetally.recording.window import Window
from truetally.states import State
from truetally.states.invalid import spoiled_by
from truetally.states.plain import snapshot
from truetally.states.stacks import Stack, pushed

# How many steps may wait for a device's verdict before the verdicts are sent for.
UNDECIDED_AT_MOST = 1024

States = Iterable[tuple[Slot, State]]


class Reading(NamedTuple):
    """Tensors that a flush has to read, and what makes states of the host's copies of them."""

    tensors: Sequence[Any]
    settle: Callable[[list[Any]], States]


class Transfers:
    """A reading waits, is sent for along with all that wait, and is then settled into states."""

    def __init__(self) -> None:
        self.waiting: list[Reading] = []
        self.sent: list[tuple[list[Reading], Callable[[], list[Any]]]] = []
        self.settled: dict[Slot, Stack] = {}

    def bound(self) -> None:
        """Send for the readings that wait, if they are many."""
        if len(self.waiting) >= UNDECIDED_AT_MOST:
            self.settle()  # those were sent for as many steps ago, so this does not wait
            self.send(Window())

    @atomic
    def send(self, window: Window) -> Changes:
        """Start one transfer from each device, of what waits and what is pending in the window."""
        waiting = self.waiting[:]
        if readings := _pending_in(window) + waiting:
            fetch: Any = list
            if tensors := _tensors(readings):
                from truetally.reduce.transfer import send_for

                fetch = send_for(tensors)
            yield self.sent.append, (readings, fetch)
            yield delitem, self.waiting, slice(len(waiting))
            yield (window.pending.clear,)

    def settle(self) -> None:
        """Wait for the transfers that have started, and keep their states."""
        for transfer in self.sent[:]:
            self._keep(transfer, list(_read(transfer[0], transfer[1]())))

    @atomic
    def _keep(self, transfer: object, states: States) -> Changes:
        if self.sent and self.sent[0] is transfer:
            settled = self.settled.copy()
            for slot, state in states:
                settled[slot] = pushed(settled.get(slot, ()), state)
            yield self.settled.update, settled
            yield delitem, self.sent, 0


def deferring(step: Step, staged: Window, transfers: Transfers) -> Changes:
    """Yield the changes that make a step wait for its verdict, with all that it has staged."""
    held, readings = Window(), _pending_in(staged)

    def judge(arrays: list[Any]) -> States:
        slot, steps = counted(step, arrays[: len(step.conditions)])
        states = [*held.states(), *_read(readings, arrays[len(step.conditions) :])]
        return [*(leftovers(states) if steps.discards else states), (slot, steps)]

    yield from held.absorbing(staged)
    flags = [flag for _, flag in step.conditions]
    yield transfers.waiting.append, Reading(flags + _tensors(readings), judge)


def _pending_in(window: Window) -> list[Reading]:
    return [_reading(slot, item) for (slot, _), item in list(window.pending.items())]


def _reading(slot: Slot, item: Deferred | Groups | Samples) -> Reading:
    if isinstance(item, Groups):
        return Reading((), item.states)
    if isinstance(item, Samples):
        return Reading(item.tensors(), item.states)
    return Reading(item.tensors(), partial(_settle, slot, item))


def _settle(slot: Slot, item: Deferred, arrays: list[Any]) -> States:
    try:
        state = unreadable(arrays) or item.settle(arrays)
        return [(slot, state if getattr(state, "is_built_in", False) else snapshot(state))]
    except Exception as error:  # misuse that the host would have refused, or a kind's own error
        return [(slot, spoiled_by(error))]


def _tensors(readings: list[Reading]) -> list[Any]:
    return [tensor for each in readings for tensor in each.tensors]


def _read(readings: list[Reading], arrays: list[Any]) -> Iterator[tuple[Slot, State]]:
    rest = iter(arrays)
    for tensors, settle in readings:
        yield from settle(list(itertools.islice(rest, len(tensors))))

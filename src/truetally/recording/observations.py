"""All that this rank has recorded, on the host and on devices, and its way to states.

A signal's handler may run after any call, and save the Tally or raise. So a drain works out each
result first, and then, unless a handler has got there before, commits it with plain stores.
"""

import itertools
import threading
from collections.abc import Callable, Iterator
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

from truetally.distributed.wire import Slot
from truetally.recording.context import refuse_capture
from truetally.recording.samples import SEND_AT, Samples
from truetally.recording.steps import Step, counted, dropped, leftovers
from truetally.recording.window import FOLD_AT, Reading, States, Window, reading, then
from truetally.states import State, Steps
from truetally.states.stacks import Stack, joined, pushed

if TYPE_CHECKING:
    from truetally.recording.devices import Device

# How many steps may wait for a device's verdict before the verdicts are sent for.
UNDECIDED_AT_MOST = 1024
# How many keys of earlier steps a step may have to pass over before they are forgotten.
IDLE_AT_MOST = 64


class Scope(NamedTuple):
    """Where the training loop stands."""

    phase: str = ""
    in_step: bool = False
    paused: int = 0


class Observations:
    """The open window, the open step's part of it, and what waits for a device to be read."""

    def __init__(self, scope: Scope) -> None:
        self.lock = threading.RLock()
        self.scope = scope
        self.window, self.staged = Window(), Window()
        # A step that has ended stays here until all of it is taken, so no part is taken alone.
        self.ending: Step | None = None
        self._held: Window | None = None  # what it has staged, if it has to wait
        self._retired: Window | None = None  # the last `staged`, in which a thread may yet record
        self.devices: dict[Any, Device] = {}
        self.on_devices = 0  # the calls that have recorded there since they were last read
        # Once a name's latest value has been on a device, all go there, which keeps their order.
        self.homes: dict[str, Any] = {}
        # A reading waits, is sent for along with all that wait, and is then settled into states.
        self._waiting: list[Reading] = []
        self._sent: list[tuple[list[Reading], Callable[[], list[Any]]]] = []
        self._settled: dict[Slot, Stack] = {}
        self._detached: list[Observations] = []
        self._drained = False

    def device(self, like: Any) -> "Device":
        """Return the observations on this tensor's device."""
        if like.device not in self.devices:
            from truetally.recording.devices import Device

            self.devices[like.device] = Device(like)
        return self.devices[like.device]

    def enter(self, scope: Scope) -> None:
        """Leave the current scope for another. The caller holds the lock."""
        step = self.ending
        if self.devices:
            self._sweep(None if step is None else dropped(step))
        if step is not None:
            self._take(step)
        self.scope = scope

    def count(self, step: Step) -> None:
        """Take a step that holds no observations, outside any other. The caller holds the lock."""
        self.ending = step
        self._take(step)

    def wait_for(self, reading: Reading) -> None:
        """Keep a reading until its device is next read. The caller holds the lock."""
        self._waiting.append(reading)
        self._bound_waiting()

    def send_large_samples(self) -> None:
        """Start reading the samples that have piled up on a device, so that they stay few."""
        pending = self.window.pending
        items = list(pending.items())
        if any(isinstance(item, Samples) and item.size >= SEND_AT for _, item in items):
            # All go together, or the next key to fill up would wait for this one's transfer.
            self._settle()  # that was sent for a whole pile ago, so this does not wait
            waiting = [*self._waiting, *(reading(slot, item) for (slot, _), item in items)]
            if self.window.pending is pending:
                self._waiting, self.window.pending = waiting, {}
                self._send()

    def holds_any(self) -> bool:
        """Tell, without reading a device, whether a drain would bring anything."""
        waiting = self.window.pending or self._waiting or self._sent or self._settled
        buffers = list(self.window.buffers.values())
        return bool(
            waiting or self.on_devices or any(b.numbers or b.state is not None for b in buffers)
        )

    def mark(self) -> object:
        """Return something that changes when anything is recorded. Any thread may ask."""
        windows = self.window, self.staged
        held = [(len(b.numbers), id(b.state)) for w in windows for b in list(w.buffers.values())]
        piles = [(id(p), getattr(p, "size", 0)) for w in windows for p in list(w.pending.values())]
        return held, piles, self.on_devices, len(self._waiting)

    def detach(self) -> "Observations":
        """Move all but the open step to a new holder, and start reading devices without waiting."""
        later = Observations(Scope())
        with self.lock:
            self._gather()
            self._send(everything=True)
            # If its flush never comes to be queued, the next `drain` here picks it up.
            self._detached = [*(other for other in self._detached if not other._drained), later]
            later.window.absorb(self.window)
            later._sent, later._settled = self._sent, self._settled
            self._sent, self._settled = [], {}
        return later

    def drain(self, into: dict[Slot, State]) -> None:
        """Move all but the open step into these states. This waits for devices."""
        with self.lock:
            for detached in self._detached:
                detached.drain(into)
            self._gather()
            if self.devices or self.window.pending or self._waiting or self._sent or self._settled:
                self._send(everything=True)
                self._settle()
                for slot in list(self._settled):
                    self.window.buffer(slot)
            for slot, buffer in list(self.window.buffers.items()):
                if buffer.numbers or buffer.state is not None or slot in self._settled:
                    version = buffer.version
                    state, count = buffer.merged(into.get(slot))
                    if (stack := self._settled.get(slot)) is not None:
                        state = then(state, joined(stack))
                    if state is not None and buffer.version == version:
                        into[slot], buffer.state, buffer.version = state, None, version + 1
                        del buffer.numbers[:count]
                        if slot in self._settled:
                            del self._settled[slot]
            self._detached, self._drained = [], True

    def _take(self, step: Step) -> None:
        """Count the step that is ending, with what it has staged, or finish doing so."""
        # Ranks match their steps by number, so none may overtake one that is undecided.
        if step.reasons or step.conditions or self._waiting or self._sent or self._held:
            held = self._held = self._held or Window()
            idle = held.absorb(self.staged)
            readings = held.readings()
            tensors = [flag for _, flag in step.conditions] + _tensors(readings)
            undecided = Reading(tensors, partial(_judge, step, held, readings))
            if self.ending is step:
                self._waiting += [undecided]
            self.ending = self._held = None
            self._bound_waiting()
        else:
            idle = self.window.absorb(self.staged)
            steps = self.window.buffer(step.slot)
            steps.kind, steps.phase = Steps, step.phase
            if self.ending is step:
                steps.numbers += [1]
            self.ending = None
            if len(steps.numbers) >= FOLD_AT:
                steps.add(None)
        if idle > IDLE_AT_MOST:
            self._gather()
            self._retired, self.staged = self.staged, Window()

    def _gather(self) -> None:
        """Take in what is left of the steps that have ended."""
        if self.ending is not None:
            self.enter(self.scope)
        if self._retired is not None:
            self.window.absorb(self._retired)
            self._retired = None

    def _bound_waiting(self) -> None:
        if len(self._waiting) >= UNDECIDED_AT_MOST:
            self._settle()  # those were sent for as many steps ago, so this does not wait
            self._send()

    def _sweep(self, verdict: Any = None) -> None:
        phase, in_step, paused = self.scope
        for device in self.devices.values():
            device.slab.sweep(None if paused else phase, in_step, verdict)

    def _send(self, *, everything: bool = False) -> None:
        """Start one transfer from each device, of the steps that wait or of everything."""
        if everything:
            refuse_capture("Reading a Tally")
            self._sweep()
            for device in self.devices.values():
                device.hand_over(self._waiting)
            self.on_devices = 0
        waiting, fetch = self._waiting, list
        readings = self.window.readings() + waiting if everything else waiting
        if tensors := _tensors(readings):
            from truetally.reduce.transfer import send_for

            fetch = send_for(tensors)  # type: ignore[assignment]
        if readings and self._waiting is waiting:
            self._sent += [(readings, fetch)]
            self._waiting, self.window.pending = [], {} if everything else self.window.pending

    def _settle(self) -> None:
        sent, settled = self._sent, dict(self._settled)
        for readings, fetch in sent:
            for slot, state in _read(readings, fetch()):
                settled[slot] = pushed(settled.get(slot, ()), state)
        if self._sent is sent:
            self._sent, self._settled = [], settled


def _tensors(readings: list[Reading]) -> list[Any]:
    return [tensor for each in readings for tensor in each.tensors]


def _read(readings: list[Reading], arrays: list[Any]) -> Iterator[tuple[Slot, State]]:
    rest = iter(arrays)
    for tensors, settle in readings:
        yield from settle(list(itertools.islice(rest, len(tensors))))


def _judge(step: Step, held: Window, readings: list[Reading], arrays: Any) -> States:
    """Return what counts of a step, given the copies of its conditions and then of its tensors."""
    slot, steps = counted(step, arrays[: len(step.conditions)])
    states = [*held.states(), *_read(readings, arrays[len(step.conditions) :])]
    return [*(leftovers(states) if steps.discards else states), (slot, steps)]

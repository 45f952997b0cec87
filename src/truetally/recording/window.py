"""The host's observations between two flushes, in bounded memory."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from truetally.distributed.wire import Slot
from truetally.recording.deferred import Deferred, unreadable
from truetally.recording.groups import Groups
from truetally.recording.samples import Samples
from truetally.reduce import arrays
from truetally.states import Kind, State
from truetally.states.arithmetic import as_float
from truetally.states.invalid import across_windows, spoiled_by
from truetally.states.plain import snapshot

FOLD_AT = 512

States = Iterable[tuple[Slot, State]]


class Reading(NamedTuple):
    """Tensors that a flush has to read, and what makes states of the host's copies of them."""

    tensors: Sequence[Any]
    settle: Callable[[list[Any]], States]


class Buffer:
    """One key's Python numbers, which pile up in a list, and the state of all before them.

    Appending to `numbers` needs no lock, because whatever takes them takes only what it has seen.
    """

    __slots__ = ("kind", "numbers", "phase", "state", "version")

    def __init__(self) -> None:
        self.kind, self.phase = Kind, ""
        self.numbers: list[Any] = []
        self.state: State | None = None
        self.version = 0  # shows if a signal's handler has emptied the buffer meanwhile

    def merged(self, earlier: State | None) -> tuple[State | None, int]:
        """Return `earlier` with all that is here, and how many numbers that was. Takes nothing."""
        held, numbers = self.state, self.numbers[:]
        if held is not None:
            earlier = then(earlier, held)
        if not numbers:
            return earlier, 0
        state: State
        try:
            made = self.kind.from_numbers(numbers)
            if made is None:
                batches = self.kind.observe(np.array([as_float(number) for number in numbers]))
                made = self.kind.from_cells(*map(arrays.reduce, batches))
            state = made.in_phase(self.phase) if self.phase else made
        except Exception as error:  # such as an integer beyond any float
            state = spoiled_by(error)
        return state if earlier is None else across_windows(earlier, state), len(numbers)

    def add(self, state: State | None) -> None:
        """Fold the numbers, and then take this state."""
        version = self.version
        folded, count = self.merged(None)
        merged = then(folded, state)
        if self.version == version:
            self.state = merged
            del self.numbers[:count]
        else:
            self.add(state)

    def take(self, source: "Buffer") -> None:
        """Move another buffer's state into this one, unless a signal's handler does so first."""
        state = source.state
        folded, count = self.merged(None)
        merged = then(folded, state)
        if source.state is state:
            self.state, source.state = merged, None
            del self.numbers[:count]


class Window:
    """Buffers by key, which outlive a flush, and what is not yet a state. Callers hold a lock."""

    def __init__(self) -> None:
        self.buffers: dict[Slot, Buffer] = {}
        self.pending: dict[tuple[Slot, Hashable], Any] = {}  # each a Deferred, Groups or a Samples
        # For each scope so far, the buffer that a plain number goes to, by name.
        self.routes: dict[Hashable, dict[Hashable, Buffer]] = {}

    def buffer(self, slot: Slot) -> Buffer:
        """Return a key's buffer, made if need be. Reports list the keys in that order."""
        return self.buffers.get(slot) or self.buffers.setdefault(slot, Buffer())

    def add(self, slot: Slot, item: State | Deferred | Groups | Samples) -> None:
        """Take observations that are already reduced."""
        if isinstance(item, State):
            self.buffer(slot).add(item)
            return
        self.buffer(slot)
        lane, pending = (slot, item.merge_key()), self.pending
        earlier = pending.get(lane)
        merged = item if earlier is None else earlier.then(item)
        # A signal's handler may have drained the window meanwhile, and `earlier` with it.
        self.pending[lane] = merged if self.pending is pending else item

    def absorb(self, other: "Window") -> int:
        """Move all that `other` holds into this window, and return how many of its keys had none.

        Wherever this is interrupted, each observation is in just one, and another call goes on.
        """
        idle = 0
        for slot, source in list(other.buffers.items()):
            if not source.numbers and source.state is None:
                idle += 1
                continue
            target = self.buffer(slot)
            if source.state is not None:
                if target.numbers or target.state is not None:
                    target.take(source)
                else:
                    target.state, source.state = source.state, None
            if count := len(source.numbers):
                target.kind, target.phase = source.kind, source.phase
                target.numbers += source.numbers[:count]
                del source.numbers[:count]
                if len(target.numbers) >= FOLD_AT:
                    target.add(None)
        for lane, item in list(other.pending.items()):
            idle -= 1
            self.buffer(lane[0])
            earlier = self.pending.get(lane)
            merged = item if earlier is None else earlier.then(item)
            if lane in other.pending:
                self.pending[lane] = merged
                del other.pending[lane]
        return idle

    def states(self) -> States:
        """Return what the buffers hold, without taking it."""
        merged = ((slot, buffer.merged(None)[0]) for slot, buffer in self.buffers.items())
        return [(slot, state) for slot, state in merged if state is not None]

    def readings(self) -> list[Reading]:
        """Return what is pending, without taking it."""
        return [reading(slot, item) for (slot, _), item in self.pending.items()]


def reading(slot: Slot, item: Deferred | Groups | Samples) -> Reading:
    """Return what makes states of something pending."""
    if isinstance(item, Groups):
        return Reading((), item.states)
    if isinstance(item, Samples):
        return Reading(item.tensors(), item.states)
    return Reading(item.tensors(), partial(_settle, slot, item))


def then(earlier: State | None, later: State | None) -> State | None:
    """Merge consecutive states, of which either may be missing."""
    return (
        later if earlier is None else earlier if later is None else across_windows(earlier, later)
    )


def _settle(slot: Slot, item: Deferred, arrays: list[Any]) -> States:
    try:
        state = unreadable(arrays) or item.settle(arrays)
        return [(slot, state if getattr(state, "is_built_in", False) else snapshot(state))]
    except Exception as error:  # misuse that the host would have refused, or a kind's own error
        return [(slot, spoiled_by(error))]

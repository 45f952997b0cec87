"""One key's observations between two flushes, in bounded memory."""

import functools
import importlib
import threading
from collections.abc import Hashable
from typing import Any

from truetally.recording import host
from truetally.recording.deferred import Deferred
from truetally.recording.kinds import Kind
from truetally.recording.operands import Batch, is_tensor, shape_of
from truetally.states import State
from truetally.states.invalid import across_windows

FOLD_AT = 512

# Whether the values are totals, then the device and dtype of the values and of the weights.
Lane = tuple[Any, ...]


@functools.cache
def _copies() -> Any:
    # It imports torch, so it loads when a tensor first calls for it.
    return importlib.import_module("truetally.recording.device.copies")


class Buffer:
    """Observations pile up in lists, and fold into a state or a `Deferred` when those fill.

    Appending to `numbers` needs no lock, because a fold takes only what it has counted.
    """

    __slots__ = ("_copies", "_deferred", "_lock", "_state", "kind", "numbers", "phase")

    def __init__(self, kind: Kind, phase: str) -> None:
        self.kind = kind
        self.phase = phase
        self.numbers: list[Any] = []
        self._state: State | None = None
        self._copies: dict[Lane, list[tuple[Any, Any]]] = {}
        self._deferred: dict[Hashable, Deferred] = {}
        self._lock = threading.RLock()

    def __bool__(self) -> bool:
        return bool(self.numbers or self._copies or self._deferred) or self._state is not None

    def append(self, observation: Any) -> None:
        """Take a number, or for a paired kind a pair of them."""
        self.numbers.append(observation)
        if len(self.numbers) >= FOLD_AT:
            self.fold()

    def fold(self) -> None:
        """Reduce the waiting numbers."""
        with self._lock:
            if numbers := self._take_numbers():
                self.add(self.kind.of_numbers(numbers))

    def add(self, item: State | Deferred) -> None:
        """Take observations that are already reduced."""
        with self._lock:
            if isinstance(item, Deferred):
                lane = item.lane()
                earlier = self._deferred.get(lane)
                self._deferred[lane] = item if earlier is None else earlier.then(item)
            else:
                self._state = item if self._state is None else across_windows(self._state, item)

    def observe(self, batch: Batch) -> None:
        """Take arrays, or anything that lies on a device."""
        tensors = [part for part in batch.parts() if is_tensor(part)]
        plain = batch.mask is None and batch.ids is None and not any(map(shape_of, batch.parts()))
        if plain and not tensors:
            self.append(self.kind.observation(batch))
        elif not tensors:
            reduce = self.kind.of_arrays
            self.add(reduce(batch) if batch.ids is None else host.grouped(reduce, batch))
        elif plain:
            self.copy(batch.values, batch.weights, batch.summed)
        else:
            self.add(self.kind.on_device(batch))

    def copy(self, value: Any, weight: Any, summed: bool) -> None:
        """Take a scalar and its weight, of which one or both lie on a device."""
        keep = _copies().keep
        (value, value_lane), (weight, weight_lane) = keep(value), keep(weight)
        self._queue((summed, value_lane, weight_lane), [(value, weight)])

    def absorb(self, other: "Buffer") -> None:
        """Move all that `other` holds into this buffer."""
        with other._lock:
            self.numbers += other._take_numbers()
            if len(self.numbers) >= FOLD_AT:
                self.fold()
            if not other:
                return
            state, copies, deferred = other._take_rest()
        if state is not None:
            self.add(state)
        for lane, pairs in copies.items():
            self._queue(lane, pairs)
        for item in deferred.values():
            self.add(item)

    def take(self) -> tuple[State | None, list[Deferred]]:
        """Empty the buffer. Return the host's state, and what is still on devices."""
        with self._lock:
            if self._state is None and not self._copies and not self._deferred:
                numbers = self._take_numbers()  # the usual case, and a flush has many keys
                return self.kind.of_numbers(numbers) if numbers else None, []
            self.fold()
            state, copies, deferred = self._take_rest()
        waiting = list(deferred.values())
        for lane, pairs in copies.items():
            _copies().wait_for_pair(pairs[0])
            waiting.append(self._columns(lane, pairs))
        return state, waiting

    def _queue(self, lane: Lane, pairs: list[tuple[Any, Any]]) -> None:
        with self._lock:
            queue = self._copies.setdefault(lane, [])
            queue += pairs
            if len(queue) >= FOLD_AT:
                self.add(self.kind.on_device(self._columns(lane, queue).batch))
                del self._copies[lane]

    def _columns(self, lane: Lane, pairs: list[tuple[Any, Any]]) -> Any:
        return _copies().Copies(pairs, bool(lane[0]), self.kind.of_arrays)

    def _take_numbers(self) -> list[Any]:
        numbers = self.numbers[:]
        del self.numbers[: len(numbers)]
        return numbers

    def _take_rest(self) -> tuple[State | None, dict[Any, Any], dict[Hashable, Deferred]]:
        rest = self._state, self._copies, self._deferred
        self._state, self._copies, self._deferred = None, {}, {}
        return rest

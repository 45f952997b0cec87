"""Running sums of what fairseq code logs: numbers, arrays, and tensors that stay on a device."""

import sys
from collections.abc import Hashable
from typing import Any

import numpy as np

from truetally.recording.window import FOLD_AT
from truetally.reduce.operands import is_tensor, operand, scalar, shape_of
from truetally.states import Sum
from truetally.states.arithmetic import two_sum

NUMBERS = (float, int)


def own(value: Any, role: str = "value") -> Any:
    """Return a builtin for a scalar on the host, and else a 64-bit copy without a graph."""
    value = scalar(value)
    if type(value) in NUMBERS:
        return value
    part = operand(value, role)
    if type(part) in NUMBERS:
        return part
    if is_tensor(part):
        from truetally.reduce.transfer import widen

        return widen(part, copy=True)
    array = part.astype(np.int64 if np.can_cast(part.dtype, np.int64) else np.float64)
    return sys.modules["torch"].from_numpy(array) if is_tensor(value) else array


def on_host(value: Any) -> Any:
    """Return what `own` gave as a builtin, or as an array or CPU tensor of the caller's own."""
    return own(value.cpu() if is_tensor(value) else value)


def product(value: Any, weight: Any) -> tuple[Any, Any]:
    """Return what an observation adds to a sum and to a count: nothing, unless its weight is
    above 0. Both arguments come from `own`.
    """
    if type(weight) in NUMBERS:
        return (value * weight, weight) if weight > 0 else (0, 0)
    if shape_of(weight):
        if np.prod(shape_of(weight)) != 1:
            raise ValueError(f"a weight is one number, not an array of shape {shape_of(weight)}")
        return product(value, own(weight.reshape(()), "weight"))
    # Only the device knows this weight, so the device decides.
    from truetally.reduce.transfer import upload

    counts = weight > 0
    return (upload(value, weight.device) * weight).where(counts, 0), weight.where(counts, 0)


class Total:
    """A sum in bounded memory that does not drift, and is an integer while every term is one.

    Arrays add element by element. Only `read` waits for a device.

    >>> total = Total()
    >>> for term in (1e16, 1.0, -1e16):
    ...     total.add(term)
    >>> total.read()
    1.0
    """

    __slots__ = ("_arrays", "_numbers", "_scalars", "_shape", "_state")

    def __init__(self, start: Any = 0) -> None:
        self._state = Sum()
        self._numbers: list[float] = []
        self._shape: tuple[int, ...] = ()
        # By device and dtype: scalars that wait to be stacked, and sums with their carries.
        self._scalars: dict[Hashable, list[Any]] = {}
        self._arrays: dict[Hashable, tuple[Any, Any]] = {}
        self.add(own(start))

    def add(self, term: Any) -> None:
        """Add a term that came from `own`."""
        if type(term) in NUMBERS:
            self._numbers.append(term)
            if len(self._numbers) >= FOLD_AT:
                self._fold_numbers()
            return
        sort = getattr(term, "device", None), term.dtype
        if term.ndim:
            self._shape = np.broadcast_shapes(self._shape, shape_of(term))
            self._add_array(sort, term)
            return
        waiting = self._scalars.setdefault(sort, [])
        waiting.append(term)
        if len(waiting) >= FOLD_AT:
            self._fold_scalars(sort)

    def read(self) -> Any:
        """Return a builtin number, or for arrays a NumPy array or CPU tensor, as was added."""
        if self._numbers:
            self._fold_numbers()
        total: Any = self._state.read()["value"]
        for sort in list(self._scalars):
            self._fold_scalars(sort)
        if not self._arrays:
            return total
        for part, carry in self._arrays.values():
            # A sum that is not finite has a carry of NaN, which would turn inf into NaN.
            library = sys.modules["torch"] if is_tensor(part) else np
            whole = part + library.where(library.isfinite(carry), carry, 0)
            total = total + operand(on_host(whole), "value")
        tensors = any(is_tensor(part) for part, _ in self._arrays.values())
        return sys.modules["torch"].from_numpy(total) if tensors and self._shape else total

    def _fold_numbers(self) -> None:
        numbers = self._numbers[:]
        del self._numbers[: len(numbers)]
        self._state += Sum.of(numbers)

    def _fold_scalars(self, sort: Hashable) -> None:
        self._add_array(sort, sys.modules["torch"].stack(self._scalars.pop(sort)).sum())

    def _add_array(self, sort: Hashable, term: Any) -> None:
        earlier, carry = self._arrays.get(sort, (0, 0))
        with np.errstate(all="ignore"):
            rough, lost = two_sum(earlier, term)
            self._arrays[sort] = rough, carry + lost

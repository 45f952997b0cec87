"""Sums that do not drift, and division that does not raise."""

import math
from collections.abc import Sequence
from fractions import Fraction
from typing import Any

from truetally.states.undefined import Undefined


def add_up(terms: Sequence[float]) -> tuple[float, float]:
    """Return the sum, and the carry that rounding left out of it. Integers stay integers.

    Feeding the carry back in with the next terms keeps a running sum good to about 1e-32.

    >>> add_up([1e16, 1.0]), add_up([2**70, 1])
    ((1e+16, 1.0), (1180591620717411303425, 0))
    """
    try:
        rough = sum(terms)
        if isinstance(rough, int) or not math.isfinite(rough):
            return rough, 0
        total = math.fsum(terms)
        return total, math.fsum((*terms, -total))
    except OverflowError:
        return sum(map(as_float, terms)), 0


def two_sum(a: Any, b: Any) -> tuple[Any, Any]:
    """Return `a + b`, and exactly what rounding dropped from it (Knuth). Arrays work too."""
    rough = a + b
    arrived = rough - a
    return rough, (a - (rough - arrived)) + (b - arrived)


def add_pairs(a: float, a_carry: float, b: float, b_carry: float) -> tuple[float, float]:
    """Add two results of `add_up`."""
    if type(a) is float and type(b) is float:
        # `two_sum`, spelled out because a flush does this twice for every key.
        rough = a + b
        arrived = rough - a
        lost = (a - (rough - arrived)) + (b - arrived) + (a_carry + b_carry)
        total = rough + lost
        if total - total == 0:
            return total, lost - (total - rough)
    elif type(a) is int and type(b) is int:
        return a + b, 0
    return add_up((a, b, a_carry, b_carry))


def as_float(number: float | Fraction) -> float:
    """Convert as `float` does, but overflow to infinity."""
    try:
        return float(number)
    except OverflowError:
        return math.inf if number > 0 else -math.inf


def is_finite(number: float) -> bool:
    """`math.isfinite` for integers of any size too."""
    return number - number == 0


def divide(numerator: float, denominator: float, reason: str) -> float:
    """Divide, or give `Undefined(reason)` when there is nothing to divide by.

    >>> divide(6, 3, "no tokens"), divide(0, 0, "no tokens")
    (2.0, Undefined('no tokens'))
    """
    if not denominator:
        return Undefined(reason)
    try:
        return numerator / denominator
    except OverflowError:
        if is_finite(numerator) and is_finite(denominator):
            return as_float(Fraction(numerator) / Fraction(denominator))
        return as_float(numerator) / as_float(denominator)

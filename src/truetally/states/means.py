"""Weighted means, and losses."""

import math
from collections.abc import Sequence
from dataclasses import field, replace

from typing_extensions import Self

from truetally.states.arithmetic import add_pairs, add_up, as_float, divide, is_finite
from truetally.states.state import Readings, State
from truetally.states.undefined import Undefined


class Mean(State, kind="mean"):
    """Σ weight·value over Σ weight. Non-finite observations are summed apart from the rest.

    >>> (Mean(total=4, weight=1) + Mean(total=6, weight=3)).read()
    {'value': 2.5, 'weight': 4}
    """

    total: float = 0
    weight: float = 0
    carry: float = field(default=0, compare=False)
    weight_carry: float = field(default=0, compare=False)
    nonfinite: int = 0
    nonfinite_total: float = 0
    nonfinite_weight: float = 0

    @classmethod
    def of(cls, observations: Sequence[tuple[float, float]]) -> Self:
        """Build the state of `(total, weight)` pairs. A pair of weight 0 is ignored."""
        if not observations:
            return cls()
        total, weight = observations[0]
        if len(observations) == 1 and weight and total - total == weight - weight == 0:
            return cls(total, weight)
        totals, weights = [pair[0] for pair in observations], [pair[1] for pair in observations]
        total, carry = add_up(totals)
        weight, weight_carry = add_up(weights)
        if is_finite(total) and is_finite(weight) and all(weights):
            return cls(total, weight, carry, weight_carry)
        good: list[tuple[float, float]] = []
        bad: list[tuple[float, float]] = []
        for total, weight in observations:
            if not is_finite(weight):
                bad.append((math.nan, weight))
            elif weight:
                (good if is_finite(total) else bad).append((total, weight))
        total, carry = add_up([t for t, _ in good])
        weight, weight_carry = add_up([w for _, w in good])
        spoiled = sum(t for t, _ in bad), add_up([w for _, w in bad])[0]
        return cls(total, weight, carry, weight_carry, len(bad), *spoiled)

    def merge(self, other: Self) -> Self:
        total, carry = add_pairs(self.total, self.carry, other.total, other.carry)
        weight, weight_carry = self.weight, self.weight_carry
        if type(weight) is int and type(other.weight) is int:
            weight += other.weight
        else:
            weight, weight_carry = add_pairs(weight, weight_carry, other.weight, other.weight_carry)
        return type(self)(
            total,
            weight,
            carry,
            weight_carry,
            self.nonfinite + other.nonfinite,
            self.nonfinite_total + other.nonfinite_total,
            self.nonfinite_weight + other.nonfinite_weight,
        )

    def discarded(self) -> Self:
        return type(self)(nonfinite=self.nonfinite)

    def read(self) -> Readings:
        if not self.nonfinite:
            mean = divide(self.total, self.weight, "nothing was observed with a weight above 0")
            return {"value": mean, "weight": self.weight}
        finite = divide(self.total, self.weight, "no observation was finite")
        return {
            "value": self.nonfinite_total or finite,
            "weight": add_up((self.weight, self.nonfinite_weight))[0],
            "nonfinite": self.nonfinite,
            "finite": finite,
        }


class Loss(Mean, kind="loss"):
    """A mean in nats, with its perplexity and its value in bits.

    >>> Loss(total=2000, weight=1).read()["ppl"]
    inf
    """

    def read(self) -> Readings:
        readings = super().read()
        nats = readings["value"]
        if isinstance(nats, Undefined):
            return readings | {"ppl": nats, "bits": nats}
        try:
            perplexity = math.exp(nats)
        except OverflowError:
            perplexity = math.inf
        return readings | {"ppl": perplexity, "bits": as_float(nats) / math.log(2)}


class Norm(Mean, kind="norm"):
    """An L2 norm over the ranks' shards, as a root mean square over the calls.

    `total` is the sum of squares and `weight` the number of calls, which ranks make together.

    >>> (Norm(3**2, 1) + Norm(4**2, 1)).read()
    {'value': 5.0}
    """

    def merge(self, other: Self) -> Self:
        return replace(super().merge(other), weight=max(self.weight, other.weight))

    def then(self, later: Self) -> Self:
        self.check_mergeable(later)
        return super().merge(later)

    def read(self) -> Readings:
        readings = super().read()
        del readings["weight"]
        for name in ("value", "finite"):
            if readings.get(name, 0) > 0:
                readings[name] = math.sqrt(readings[name])
        return readings

"""Sums and weighted means, by group or whole, kept on the device."""

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from truetally.recording.deferred import Deferred
from truetally.recording.device.transfer import Array, on_one_device, widest_float
from truetally.recording.host import NEGATIVE_WEIGHT, stray_id, unwrap
from truetally.recording.operands import Batch, is_integer
from truetally.recording.partials import Groups
from truetally.states import Invalid, Mean, State, Sum
from truetally.states.arithmetic import add_up, two_sum


@dataclass(frozen=True)
class Totals(Deferred):
    """Running sums, with one column for each group.

    The rows of `floats` are the finite total and weight, then the non-finite ones, and `carries`
    holds what rounding took from each. The rows of `ints` are the integer quantity modulo 2^64 (a
    sum's terms, or a mean's weights), and the counts of non-finite values, negative weights and
    stray group ids.
    """

    cls: type[Mean] | type[Sum]
    integer: bool
    grouped: bool
    floats: Tensor
    carries: Tensor
    ints: Tensor

    def tensors(self) -> Sequence[Tensor]:
        return self.floats, self.carries, self.ints

    def lane(self) -> Hashable:
        return self.floats.device, self.integer

    def then(self, later: "Totals") -> "Totals":
        floats, lost = two_sum(self.floats, later.floats)
        carries = self.carries + later.carries + lost
        return replace(self, floats=floats, carries=carries, ints=self.ints + later.ints)

    def settle(self, arrays: Sequence[Array]) -> State:
        _, _, negative, stray = arrays[2].sum(axis=1)
        if negative or stray:
            return Invalid(NEGATIVE_WEIGHT if negative else stray_id(self.ints.shape[1]))
        states = tuple(map(self._state, *(array.T.tolist() for array in arrays)))
        return Groups(states) if self.grouped else states[0]

    def _state(self, floats: list[float], carries: list[float], ints: list[int]) -> State:
        total, weight, spoiled, spoiled_weight = (
            add_up((value, carry)) if math.isfinite(value) else (value, 0)
            for value, carry in zip(floats, carries, strict=True)
        )
        wrapped, nonfinite, _, _ = ints
        if issubclass(self.cls, Sum):
            if self.integer:
                return Sum(unwrap(total[0], wrapped))
            return Sum(total[0], total[1], nonfinite, spoiled[0])
        if self.integer:
            weight, spoiled_weight = (unwrap(weight[0], wrapped), 0), (round(spoiled_weight[0]), 0)
        return self.cls(
            total[0], weight[0], total[1], weight[1], nonfinite, spoiled[0], spoiled_weight[0]
        )


def totals(cls: type[Mean] | type[Sum], batch: Batch) -> Totals:
    """Reduce a batch where it lies."""
    values, counts = on_one_device(batch, batch.values, batch.weights)
    wide = widest_float(values.device)
    weights = counts.to(wide)
    if batch.mask is not None:
        weights = torch.where(on_one_device(batch, batch.mask)[0].bool(), weights, 0)
    terms = values.to(wide) if batch.summed else values.to(wide) * weights
    if not is_integer(counts):
        terms = torch.where(weights.isfinite(), terms, math.nan)
    live = weights != 0
    good = live & terms.isfinite()
    bad = live ^ good

    ids, stray = None, torch.zeros_like(live)
    if batch.ids is not None:
        given = on_one_device(batch, batch.ids)[0].long()
        ids = given.clamp(0, batch.groups - 1)
        stray = live & (ids != given)

    def summed(*rows: Tensor) -> Tensor:
        table = torch.stack(rows)
        return table.sum(1, keepdim=True) if ids is None else _by_group(table, ids, batch.groups)

    quantity = values if issubclass(cls, Sum) else counts
    integer = is_integer(quantity)
    exact = quantity.long() * good if integer else good.long()
    floats = summed(*(torch.where(keep, x, 0) for keep in (good, bad) for x in (terms, weights)))
    ints = summed(exact, bad, weights < 0, stray)
    return Totals(cls, integer, ids is not None, floats, torch.zeros_like(floats), ints)


_CHAIN = 1024


def _by_group(table: Tensor, ids: Tensor, groups: int) -> Tensor:
    # `index_add` adds one term after another, and its error grows with their number. Short
    # chains, summed as a tree afterwards, keep it small (and spare a GPU most of its atomics).
    chains = len(ids) // _CHAIN + 1
    slots = ids * chains + torch.arange(len(ids), device=ids.device) % chains
    sums = table.new_zeros(len(table), groups * chains).index_add(1, slots, table)
    return sums.view(len(table), groups, chains).sum(2)

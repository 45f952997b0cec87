"""Sees when a figure of `self.log` is off, from the calls that made it.

A figure is judged only if Lightning's recipe, applied to those calls, gives what Lightning gave.
"""

import importlib
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Real
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from truetally.integrations.lightning.packages import package_of
from truetally.integrations.lightning.staging import States
from truetally.states import Classification, Mean

if TYPE_CHECKING:
    from lightning.pytorch import Trainer

# Lightning adds in float32. Of the values' size, this much is rounding and no fault.
ROUNDING = 1e-4
# Values stay on their device until there are so many.
READ_AT = 1024

_MEANS = (Mean, Classification)


class Call(NamedTuple):
    """One call of `self.log` towards an evaluation's figure."""

    key: str
    value: Any
    weight: float
    reduction: str
    is_synced: bool


def call_of(
    trainer: "Trainer",
    batch: Any,
    dataloader_idx: int | None,
    /,
    name: str,
    value: Any,
    *positional: Any,
    **options: Any,
) -> list[Call]:
    """Return the call that these arguments make, or none if its true figure is not ours to say."""
    is_own_affair = options.get("rank_zero_only") or options.get("sync_dist_group") is not None
    if len(positional) > 2 or is_own_affair or options.get("on_epoch") is False:
        return []
    if isinstance(value, torch.Tensor) and value.numel() == 1:
        value = value.detach().reshape(()).clone()
    elif not isinstance(value, Real):
        return []
    reduce_fx = options.get("reduce_fx", "mean")
    reduction = getattr(reduce_fx, "__name__", reduce_fx).lower().replace("avg", "mean")
    weight = options.get("batch_size") if reduction == "mean" else 1
    if weight is None:
        data = importlib.import_module(f"{package_of(trainer)}.utilities.data")
        weight = data.extract_batch_size(batch)
    if dataloader_idx is not None and options.get("add_dataloader_idx", True):
        name = f"{name}/dataloader_idx_{dataloader_idx}"
    return [Call(name, value, weight, reduction, bool(options.get("sync_dist")))]


@dataclass
class Totals:
    """One rank's calls for one key."""

    total: float = 0.0
    magnitude: float = 0.0
    weight: float = 0.0
    min: float = math.inf
    max: float = -math.inf
    unread: list[Call] = field(default_factory=list)

    def add(self, calls: Iterable[Call]) -> None:
        """Take calls in, and read them only now and then."""
        self.unread += calls
        if len(self.unread) >= READ_AT:
            self.read()

    def read(self) -> None:
        """Add up the calls so far. This waits for devices."""
        for value, weight in [(float(c.value), float(c.weight)) for c in self.unread]:
            self.total += value * weight
            self.magnitude += abs(value * weight)
            self.weight += weight
            self.min, self.max = min(self.min, value), max(self.max, value)
        self.unread = []


@dataclass
class Figure:
    """What one rank has seen of one key. `true` lacks the repeats, and is `None` if unknown."""

    reduction: str
    is_synced: bool
    stock: Totals = field(default_factory=Totals)
    true: Totals | None = field(default_factory=Totals)
    # The Tally's keys that had the same value in every batch, each with the weights that it had.
    twins: dict[str, set[float]] | None = None
    weights: set[float] = field(default_factory=set)
    given: float | None = None


class Logged:
    """One rank's calls of `self.log` in one evaluation."""

    def __init__(self) -> None:
        self._figures: dict[str, Figure] = {}
        self._in_every_batch: set[str] | None = None  # of the present loader

    def seeks_twins(self) -> bool:
        """Tell whether a key of the Tally may still be the same figure as one of `self.log`."""
        keys = self._in_every_batch
        return keys is None or any(self._figures[key].twins != {} for key in keys)

    def start_loader(self) -> None:
        """Expect other keys from here on."""
        self._in_every_batch = None

    def add(self, calls: list[Call], true: list[Call] | None, recorded: States | None) -> None:
        """Take a batch's calls, those of it without its repeats, and what the Tally got from it."""
        by_key = {call.key: call for call in calls}
        always = {*by_key} if self._in_every_batch is None else self._in_every_batch
        for key in always.difference(by_key):
            self._figures[key].twins = {}
        self._in_every_batch = always = always.intersection(by_key)
        for key, call in by_key.items():
            figure = self._figures.setdefault(key, Figure(call.reduction, call.is_synced))
            own = [call for call in calls if call.key == key]
            figure.stock.add(own)
            without = own if true is calls else _without_repeats(own, true)
            if without is None or figure.true is None:
                figure.true = None
            else:
                figure.true.add(without)
            if recorded is None or key not in always or len(own) > 1 or figure.reduction != "mean":
                figure.twins = {}
            else:
                _match(figure, own[0], recorded)

    def close(self, given: Mapping[str, Any]) -> dict[str, Figure]:
        """Return plain data for the other ranks, with the figures that Lightning has `given`."""
        for key, figure in self._figures.items():
            for totals in filter(None, (figure.stock, figure.true)):
                totals.read()
            figure.given = float(given[key]) if key in given else None
        return self._figures


def correction(ranks: Sequence[Mapping[str, Figure]], exact: Mapping[str, float]) -> str:
    """Return a line on the first figure that is off, if any. `exact` has the Tally's figures."""
    for key, first in ranks[0].items():
        figures = [rank[key] for rank in ranks if key in rank]
        if len(figures) < len(ranks) or first.given is None:
            continue
        given, stock = first.given, [figure.stock for figure in figures]
        size = _size(first.reduction, stock)
        if not any(_are_close(given, one, size) for one in _as_lightning(first, stock)):
            continue
        truths = [exact[twin] for twin in _twins(figures) if twin in exact] or _own_truth(figures)
        if truths and all(math.isfinite(t) and not _are_close(t, given, size) for t in truths):
            return "{} is {}; self.log gives {}".format(key, *_apart(truths[0], given))
    return ""


def is_undecided(ranks: Sequence[Mapping[str, Figure]]) -> bool:
    """Tell whether a figure and its twin had one value throughout, which hides their weights."""
    return any(one.twins and one.stock.min == one.stock.max for one in ranks[0].values())


def _without_repeats(own: list[Call], true: list[Call] | None) -> list[Call] | None:
    if own[0].reduction in ("min", "max"):  # a repeat is no new extreme
        return own
    if not true:
        return true
    calls = [call for call in true if call.key == own[0].key]
    if len(calls) != len(own):
        return None
    # With a `batch_size` that ignores the batch, neither figure is a mean over samples.
    is_lighter = sum(call.weight for call in calls) < sum(call.weight for call in own)
    return calls if is_lighter or own[0].reduction == "sum" else None


def _match(figure: Figure, call: Call, recorded: States) -> None:
    value = float(call.value)
    if math.isnan(value):  # as of a batch without labels, which the Tally ignores
        return
    readings = {name: s.read() for (name, _), s in recorded.items() if isinstance(s, _MEANS)}
    twins: dict[str, set[float]] = {name: set() for name in readings}
    figure.twins = {
        name: weights | {readings[name].get("weight", readings[name].get("count", 0))}
        for name, weights in (twins if figure.twins is None else figure.twins).items()
        if name in readings and math.isclose(readings[name]["value"], value, rel_tol=1e-5)
    }
    figure.weights.add(float(call.weight))


def _twins(figures: Sequence[Figure]) -> list[str]:
    """Return the twins on all ranks, but for those whose weights say less than `self.log`'s."""
    if _is_reduced(figures) and any(figure.true != figure.stock for figure in figures):
        return []  # the Tally has the gathered repeats too
    is_weighted = len(set().union(*(figure.weights for figure in figures))) > 1
    ranks = [figure.twins or {} for figure in figures]
    weights = {
        name: set().union(*(twins[name] for twins in ranks))
        for name in ranks[0]
        if all(name in twins for twins in ranks)
    }
    return [name for name, own in weights.items() if len(own) > 1 or not (is_weighted or 1 in own)]


def _is_reduced(figures: Sequence[Figure]) -> bool:
    """Tell whether all ranks logged the same, as they do when the step itself has gathered."""
    return len(figures) > 1 and all(figure.stock == figures[0].stock for figure in figures)


def _own_truth(figures: Sequence[Figure]) -> list[float]:
    first, true = figures[0], [figure.true for figure in figures if figure.true is not None]
    is_summed = first.reduction == "sum" and first.is_synced
    if len(true) < len(figures) or (_is_reduced(figures) and not is_summed):
        return []
    return [_reduced(first.reduction, true)]


def _reduced(reduction: str, ranks: Sequence[Totals]) -> float:
    if reduction in ("min", "max"):
        return min(t.min for t in ranks) if reduction == "min" else max(t.max for t in ranks)
    total, weight = sum(t.total for t in ranks), sum(t.weight for t in ranks)
    return total if reduction == "sum" else total / weight if weight else math.nan


def _as_lightning(figure: Figure, ranks: Sequence[Totals]) -> list[float]:
    ranks = ranks if figure.is_synced else ranks[:1]
    figures = [_reduced(figure.reduction, ranks)]
    # `sync_dist` averages the ranks' weights as integers.
    if figure.reduction == "mean" and (weight := sum(t.weight for t in ranks) // len(ranks)):
        figures.append(sum(t.total for t in ranks) / len(ranks) / weight)
    return figures


def _size(reduction: str, ranks: Sequence[Totals]) -> float:
    magnitude, weight = sum(t.magnitude for t in ranks), sum(t.weight for t in ranks)
    size = magnitude if reduction == "sum" else magnitude / (weight or 1)
    return size if math.isfinite(size) else 0.0


def _are_close(a: float, b: float, size: float) -> bool:
    both_nan = math.isnan(a) and math.isnan(b)
    return both_nan or math.isclose(a, b, rel_tol=ROUNDING, abs_tol=ROUNDING * size)


def _apart(true: float, given: float) -> tuple[str, str]:
    """Write two figures with the digits that it takes to tell them apart."""
    form = ".4f" if f"{true:.4f}" != f"{given:.4f}" else ".5g"
    return format(true, form), format(given, form)

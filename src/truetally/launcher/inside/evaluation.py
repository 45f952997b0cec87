"""Keeps the losses that are not trained on, apart by set, until training goes on."""

import itertools
import weakref
from collections.abc import Callable, Hashable, Sequence
from types import FrameType
from typing import Any, TypeGuard

import torch
from torch import Tensor

from truetally.launcher import spool
from truetally.launcher.inside import callers
from truetally.launcher.inside.loaders import Iteration, Loaders
from truetally.launcher.inside.losses import Number, Term
from truetally.reduce.transfer import send_for

_STACKED = 512  # scalars on a device, each of which takes a whole block of its memory
_MOST_PASSES = 64
_TRAINERS = {
    frozenset({"transformers", "trainer.py"}): "transformers",
    frozenset({"loops", "evaluation_loop.py"}): "lightning",
}
_LEAST_BATCHES = 2  # of a loader, before its losses with gradients are taken for an evaluation


class _Column:
    """Numbers in their order, of which any may lie on a device."""

    def __init__(self) -> None:
        self._parts: list[Number] = []
        self._loose: list[Tensor] = []

    def append(self, number: Number) -> None:
        is_alike = isinstance(number, Tensor) and self._loose and len(self._loose) < _STACKED
        if not (is_alike and number.device == self._loose[0].device):  # type: ignore[union-attr]
            self._stack()
        (self._loose if isinstance(number, Tensor) else self._parts).append(number)  # type: ignore[arg-type]

    def send_for(self) -> Callable[[], list[float]]:
        self._stack()
        fetch = send_for([part for part in self._parts if isinstance(part, Tensor)])

        def numbers() -> list[float]:
            arrays: Any = iter(fetch())
            lists = (next(arrays).tolist() if isinstance(p, Tensor) else [p] for p in self._parts)
            return list(itertools.chain.from_iterable(lists))

        return numbers

    def _stack(self) -> None:
        if self._loose:
            self._parts.append(torch.stack(self._loose))
            self._loose = []


class _Pass:
    """The calls from one line, by one way, on one set."""

    def __init__(self, calls: list[callers.Caller], iteration: Iteration | None, term: Term):
        self.calls, self.iteration = calls, iteration
        self.first = self.last = term
        self.values, self.weights = _Column(), _Column()
        self.batches: list[int] = []  # for each call, how often its loader had been asked
        self.has_gradients = self.is_mid_step = False
        self.split: str | None = None
        folders = {part for call in calls for part in call.site[0].split("/")[-4:]}
        self.trainer = next((name for sign, name in _TRAINERS.items() if sign <= folders), "")


class Evaluations:
    """A loss without a gradient is an evaluation, unless it is of the batch that is being trained.

    One with a gradient is too, if no backward pass reaches it and its names or its loader say so.
    """

    def __init__(self, loaders: Loaders) -> None:
        self._loaders = loaders
        self._passes: dict[Hashable, _Pass] = {}
        # The calls that have led to training's losses, by their sites, and the latest target.
        self._training: dict[tuple[callers.Site, ...], list[callers.Caller]] = {}
        self._target: tuple[Callable[[], Any], Hashable] = (lambda: None), None

    @property
    def is_open(self) -> bool:
        return bool(self._passes)

    def add(
        self, term: Term, frames: Sequence[FrameType], target: Tensor | None, has_gradient: bool
    ) -> str | None:
        """Keep a term. Return its split as far as is known, or None if it may be training's."""
        if has_gradient and _is_plain(target):
            self._target = weakref.ref(target.untyped_storage()), _place(target)
        if has_gradient and tuple(map(callers.site_of, frames)) in self._training:
            return None
        calls = [callers.described(frame) for frame in frames]
        latest = self._loaders.latest
        own = latest if latest and latest.rows and not latest.is_trained_on else None
        if own and own.is_over and (own, *(call.site for call in calls)) not in self._passes:
            own = None if any(one.iteration is own for one in self._passes.values()) else own
        key = own, *(call.site if own else call for call in calls)
        if (one := self._passes.get(key)) is None:
            if len(self._passes) >= _MOST_PASSES or any("sanity" in c.function for c in calls):
                return None
            one = self._passes[key] = _Pass(calls, own, term)
            one.has_gradients = has_gradient
            is_fresh = bool(latest and latest.is_trained_on and latest.rows)
            one.is_mid_step = is_fresh or (not has_gradient and self._is_trained_on(target))
            if naming := self._naming(one):  # a name counts only where it differs from training's
                one.split = naming.split if self._training else ""
        one.last = term
        one.values.append(term.value)
        one.weights.append(term.weight)
        one.batches.append(own.asked if own else len(one.batches))
        return one.split

    def close(self) -> Callable[[], list[spool.Pass]] | None:
        """End the passes, after a backward pass or at the end. Return what fetches them."""
        passes, self._passes = list(self._passes.values()), {}
        kept, ordinals, latest = [], dict[Hashable, int](), self._loaders.latest
        trained = [one for one in passes if one.first.is_trained or one.last.is_trained]
        if len(self._training) < _MOST_PASSES:
            self._training |= {tuple(call.site for call in one.calls): one.calls for one in trained}
        for one in (one for one in passes if one not in trained):
            # An epoch's first batch comes before anything shows that its loader is training's.
            is_open = one.iteration is latest and latest and not latest.is_over
            if is_open and one.batches[0] == one.batches[-1]:
                one.iteration, one.is_mid_step = None, True
            if naming := self._naming(one):
                one.first.is_evaluated = one.last.is_evaluated = True
                ordinal = ordinals.setdefault(one.iteration or one, len(ordinals))
                kept.append((one, naming, ordinal))
        self._loaders.trained_with([one.iteration for one, _, _ in kept])
        # Before the first step, only that has shown which data is training's.
        fetches = [self._send_for(one, self._naming(one) or naming, n) for one, naming, n in kept]
        self._loaders.forget_batches()
        return (lambda: [fetch() for fetch in fetches]) if kept else None

    def _naming(self, one: _Pass) -> callers.Naming | None:
        naming = callers.naming(one.calls, [*itertools.chain(*self._training.values())])
        is_named = naming.is_evaluation or (bool(naming.split) and not one.is_mid_step)
        has_a_loader = one.iteration and len(one.iteration.rows) >= _LEAST_BATCHES
        # What a trainer evaluates is its validation set, whatever that holds.
        is_trainings = one.iteration and one.iteration.data == self._loaders.trained_on
        if is_trainings and not one.trainer and naming.split != "valid":
            naming = naming._replace(split="train")
        if one.has_gradients:
            return naming if naming.is_evaluation or has_a_loader else None
        return naming if is_named or one.iteration or not one.is_mid_step else None

    def _send_for(
        self, one: _Pass, naming: callers.Naming, ordinal: int
    ) -> Callable[[], spool.Pass]:
        values, weights, term = one.values.send_for(), one.weights.send_for(), one.first
        iteration = None if one.iteration and one.iteration.is_trained_on else one.iteration
        size, rows = (iteration.size, iteration.rows) if iteration else (None, [])
        facts = (
            naming.split,
            naming.label,
            ordinal,
            one.trainer,
            term.name,
            size,
            term.is_in_nats,
            term.is_reduced,
            term.precision,
        )

        def fetch() -> spool.Pass:
            pairs = zip(values(), weights(), strict=True)
            calls = [(v if term.is_summed else v * w, w) if w else (0.0, 0) for v, w in pairs]
            batches = _by_batch(calls, one.batches)
            if len(batches) != len(rows):
                return spool.Pass(*facts, [], calls)
            return spool.Pass(*facts, rows, batches)

        return fetch

    def _is_trained_on(self, target: Tensor | None) -> bool:
        storage, place = self._target
        return _is_plain(target) and storage() is not None and _place(target) == place


def _is_plain(tensor: Tensor | None) -> TypeGuard[Tensor]:
    return type(tensor) is Tensor and tensor.layout is torch.strided and not tensor.is_nested


def _place(tensor: Tensor) -> Hashable:
    return tensor.data_ptr(), tensor.numel()


def _by_batch(calls: list[tuple[float, float]], batches: list[int]) -> list[tuple[float, float]]:
    """A large vocabulary's loss is taken in chunks, and a recurrent net's token by token."""
    sums: dict[int, tuple[float, float]] = {}
    for batch, (total, weight) in zip(batches, calls, strict=True):
        before = sums.get(batch, (0.0, 0))
        sums[batch] = before[0] + total, before[1] + weight
    return list(sums.values())

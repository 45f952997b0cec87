"""Rows of the validation set are in the training set too."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any

from truetally.analysis.detectors.detector import (
    CALLS,
    OUTPUTS,
    Detector,
    Entries,
    Facts,
    at,
)
from truetally.analysis.detectors.splits import is_held_out

if TYPE_CHECKING:
    from truetally.guarding.calls import Call
    from truetally.guarding.optimizers import Optimizer
    from truetally.guarding.tensors import Rows
    from truetally.guarding.training import Training

_TRAINING_ROWS, _TRAINING_CALLS = 1 << 15, 2000  # that are remembered
_HASHED_AT_ONCE = 16  # batches: just after the model's pass, an operator is several times slower
_CALLS_A_SET = 64  # that are compared in one evaluation
_FEWEST_ROWS, _LEAST_SHARE = 5, 0.03  # real data sets have a few duplicates
_NEARLY_ALL = 0.9  # without a name that says otherwise, this is an estimate on the training split
# From one element of a row to the next. Short or categorical rows have fewer, and match by chance.
# Images and measurements have many, and never do.
_CHANGES, _MANY_CHANGES = 7, 24
_REPEATS = 3  # batches with no new row, after which the whole training set has been seen


@dataclass
class _Trained:
    """The hashes of the rows that have been trained on."""

    rows: set[int] = field(default_factory=set)
    calls: int = 0
    largest: int = 0  # batch
    repeats: int = 0
    has_twins: bool = False  # within a batch, as data of few different rows has

    def add(self, hashes: Sequence[int]) -> Entries:
        rows = set(hashes)
        self.repeats = self.repeats + 1 if rows <= self.rows else 0
        self.has_twins |= len(rows) < len(hashes)
        self.largest = max(self.largest, len(rows))
        self.rows |= rows
        return []


@dataclass(eq=False)
class _Evaluated:
    """One evaluation of one set, which has this `size` if a loader tells it."""

    step: int
    name: str
    size: float = math.inf
    calls: int = 0
    rows: Counter[int] = field(default_factory=Counter)
    known: int = 0


class LeakedRows(Detector):
    """Compares hashes of single rows, in evaluations that lie further and further apart."""

    kind = "leaked-rows"
    needs = CALLS, OUTPUTS
    is_revocable = True

    def __init__(self, training: Training) -> None:
        super().__init__(training)
        self._trained = _Trained()
        self._unhashed: list[Rows] = []
        self._sets: dict[Any, _Evaluated] = {}
        self._compared_at = self._unnamed = 0
        self._latest: Call | None = None
        self._blamed: _Evaluated | None = None

    def new_optimizer(self, optimizer: Optimizer) -> None:
        self._trained, self._compared_at = _Trained(), 0  # it may be the next fold's
        self._unhashed = []

    def backward(self, call: Call) -> None:
        trained, self._latest = self._trained, None
        if trained.calls < _TRAINING_CALLS and _has_rows(call) and call.rows is not None:
            trained.calls += max(1, call.rows.count * _TRAINING_CALLS // _TRAINING_ROWS)
            self._unhashed.append(call.rows)
            if len(self._unhashed) == _HASHED_AT_ONCE:
                self._hash()

    def _hash(self) -> None:
        rows, self._unhashed = self._unhashed, []
        for batch in rows:
            self.defer(self._trained.add, batch.hashes())

    def forward(self, call: Call) -> None:
        training, source, self._latest = self.training, call.source, None
        taken = training.taken
        if call.has_grad or not (taken and _has_rows(call)):
            return
        if taken != self._compared_at:
            if 2 * taken < 3 * self._compared_at:
                return
            self._sets, self._unnamed = {}, 0
        if is_held_out(training.phase):
            self._compare(call, (training.phase, source and source.dataset), training.phase)
            return
        self._latest = call
        if not call.is_training and source and source.dataset not in training.datasets:
            size = (source.length or math.inf) * (source.batch_size or math.inf)
            self._compare(call, source.dataset, "", size)
        elif not call.is_training and self._unnamed < _CALLS_A_SET:
            self._unnamed += 1
            self._compare(call, self._unnamed, "")

    def recorded_loss(self, key: str) -> None:
        if self._latest is not None and is_held_out(key):
            self._compare(self._latest, key, key)
            self._latest = None

    def _compare(self, call: Call, key: Any, name: str, size: float = math.inf) -> None:
        self._hash()
        self._compared_at = self.training.taken
        evaluated = self._sets.setdefault(key, _Evaluated(self.training.done, name, size))
        if evaluated.calls < _CALLS_A_SET and call.rows is not None:
            evaluated.calls += 1
            are_ids = not call.inputs[0].is_floating_point() and call.inputs[0].itemsize > 1
            build = partial(self._entries, self._trained, evaluated, are_ids)
            self.defer(build, call.rows.hashes(), call.rows.changes())

    def _entries(
        self, trained: _Trained, seen: _Evaluated, are_ids: bool, hashes: Any, changes: Any
    ) -> Entries:
        varied = [row for row, count in zip(hashes, changes, strict=True) if count >= _CHANGES]
        seen.rows.update(varied)
        seen.known += sum(row in trained.rows for row in varied)
        count, known = max(seen.rows.total(), 1), seen.known
        is_leak = known >= max(_FEWEST_ROWS, _LEAST_SHARE * count)
        if seen.name:  # a graph is one batch, of which only the labels are split
            is_leak &= not (len(trained.rows) == trained.largest and trained.rows == set(hashes))
        else:
            is_leak &= known < _NEARLY_ALL * count and trained.repeats >= _REPEATS
        # Plain rows that recur within a split would match across splits by chance.
        is_plain = are_ids or any(_CHANGES <= count < _MANY_CHANGES for count in changes)
        may_be_chance = is_plain and (trained.has_twins or len(seen.rows) < count)
        # A set that is as large as the training set may be all of the data, on purpose.
        is_hint = may_be_chance or not (seen.name or seen.size < len(trained.rows))
        if is_leak and not (is_hint and self._blamed not in (None, seen)):
            self._blamed = seen
            return self.found(seen.step, is_hint=is_hint, known=known, rows=count, name=seen.name)
        if self._blamed is seen:  # its later batches have told otherwise
            self._blamed = None
            return self.found(seen.step)
        return []

    @staticmethod
    def explain(step: int, facts: Facts) -> tuple[str, str, str]:
        evidence = (
            f"In the evaluation after step {step:,}{at(facts['name'])}, {facts['known']:,} of "
            f"{facts['rows']:,} rows compared are rows that the model has trained on."
        )
        cure = "Its figures are too good. Split the data before any copying or oversampling."
        return facts["name"] or "batch", evidence, cure


def _has_rows(call: Call) -> bool:
    """Tell a batch of samples from a graph, whose edges are not as many as its nodes."""
    return len({x.shape[0] for x in call.inputs if x.ndim > 1}) == 1

"""After a resume, the data starts again from the epoch's beginning."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING

from truetally.analysis.detectors.detector import (
    CALLS,
    Detector,
    Entries,
    occurrence,
    state,
)
from truetally.analysis.finding import Finding
from truetally.report import Report
from truetally.states.guard import Series, Status

if TYPE_CHECKING:
    from torch import Tensor

    from truetally.guarding.calls import Call
    from truetally.guarding.loaders import Batch
    from truetally.guarding.training import Training

BATCHES, REPLAY = "guard/batches", "guard/replay"

_REMEMBERED = 8192
_COMPARED = 8
_ODDS = 1000
_HASH_BITS = 32
_ADVICE = (
    "The loader has started again. Save and load its state, as StatefulDataLoader can, or skip "
    "the batches that are done."
)


class DataReplay(Detector):
    """The first rank remembers each training call as one integer: its step above its hash."""

    kind = "data-replay"
    needs = (CALLS,)
    keys = (REPLAY,)
    is_revocable = True  # an epoch may prove to have ended

    def __init__(self, training: Training) -> None:
        super().__init__(training)
        self._past = state(training.past, BATCHES, Series)
        self._count = self._past.count
        self._resumed: list[tuple[int, list[Tensor]]] = []
        self._epochs: set[int] = set()  # the lengths of the loaders

    def backward(self, call: Call) -> None:
        if self.training.rank or not call.hashes:
            return
        step, index = self.training.done + 1, self._count
        saved = self._past.count if self.training.is_resumed else 0
        self._count += 1
        self.defer(
            lambda h: [(BATCHES, Series.of(index, _entry(step, h), _REMEMBERED))], call.hashes
        )
        if saved and len(self._resumed) < _COMPARED:
            self._resumed.append((step, call.hashes))
            if len(self._resumed) == _COMPARED:
                self.defer(self._replay, self._resumed)
        elif saved and index == max(2 * saved, saved + _COMPARED):
            self.defer(partial(self._next_epoch, index), call.hashes)

    def batch(self, batch: Batch) -> None:
        if len(self._resumed) < _COMPARED and batch.source.length:
            self._epochs.add(batch.source.length)

    def _replay(self, resumed: Sequence[tuple[int, Sequence[int]]]) -> Entries:
        """Look for the calls since the resume among those before it."""
        past, now = self._past, [_entry(0, hashes) for _, hashes in resumed]
        known = _known(past)
        starts = [
            start
            for start in known
            if known[start] == now[0]
            and all(
                known.get(start + i) == now[i] for i in range(min(len(now), past.count - start))
            )
        ]
        steps = [entry >> _HASH_BITS for entry in past.latest]
        calls_a_step = steps.count(steps[-1])
        # A model that is never called whole has its parts hooked only after its first step.
        unseen = calls_a_step * max(0, resumed[0][0] - steps[-1] - 1)
        # Unshuffled data comes round again, but then so did the batch just before the resume.
        before = (known.get(start - 1 - gap) for start in starts for gap in (0, unseen))
        if not starts or known[past.count - 1] in before:
            return
        start = max(starts)
        length, different = past.count - start, len(set(known.values()))
        matched = len(set(now[:length]))
        # A few fixed batches in shuffled order may repeat a stretch by chance.
        is_telling = math.perm(different - 1, matched - 1) * different >= _ODDS * len(known)
        if matched < 2 or not (is_telling or (start == 0 and different == len(known))):
            return
        # After one unshuffled epoch, only a loader's length tells its end from its middle.
        for size in self._epochs if start == 0 else ():
            epochs, rest = divmod(length + unseen, size)
            if not rest and (epochs <= calls_a_step or length > _REMEMBERED < size):
                return
        entry = past.head[start] if start < len(past.head) else past.latest[start - past.count]
        facts = {"step": entry >> _HASH_BITS, "may_be_an_epoch": start == 0}
        yield REPLAY, Status(resumed[0][0], self.me, facts)

    def _next_epoch(self, index: int, hashes: Sequence[int]) -> Entries:
        """Clear the doubt if the data comes round once more, after just as many calls."""
        if _known(self._past).get(index % self._past.count) == _entry(0, hashes):
            yield REPLAY, Status(0, self.me)

    @classmethod
    def judge(cls, window: Report, total: Report) -> Finding | None:
        seen = occurrence(total, REPLAY)
        if not seen or not seen.facts:
            return None
        evidence = (
            f"After the resume, the batches from step {seen.step:,} on are those from step "
            f"{seen.facts['step']:,} on, in the same order."
        )
        if seen.facts["may_be_an_epoch"]:
            evidence += " That is right only if the data is unshuffled and an epoch had just ended."
        return Finding(cls.kind, "batch", seen.step, "warning", evidence, _ADVICE)


def mixed(hashes: Sequence[int]) -> int:
    """Return one hash for those of a call's inputs."""
    whole = 0
    for value in hashes:
        whole = (whole ^ value ^ value >> 32) * 0x9E3779B97F4A7C15 % 2**64
    return whole


def _entry(step: int, hashes: Sequence[int]) -> int:
    return step << _HASH_BITS | mixed(hashes) >> 64 - _HASH_BITS


def _known(past: Series) -> dict[int, int]:
    """Return the remembered hashes by their index in the run."""
    entries = *enumerate(past.head), *enumerate(past.latest, past.count - len(past.latest))
    return {index: entry % 2**_HASH_BITS for index, entry in entries}

"""Gives each row its step.

The step is the training rows' counter. One that starts again each epoch is counted on. Without one
it is the epoch, and if rows do not each have their own, their number.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np

from truetally.errors import InputError
from truetally.importers.names import AT_STEP, BATCH, LEADING, PLANNED, RANK, TOTAL
from truetally.importers.notices import Notices, Plan
from truetally.importers.records import LINE, Floats, Ints, Records, as_steps, latest, merged
from truetally.importers.selection import Selection, select, with_first_rows

_HOW_TO_CHOOSE = "name it with --step KEY or step="


class Survey:
    """How a counter moves over some rows, beside the epoch if they have one."""

    def __init__(self, records: Sequence[Records], counter: str | None, epoch: str | None = None):
        loss = next((name for rows in records for name in rows.objectives), None)
        _, (counts, epochs, totals, losses) = merged(
            records, counter, epoch, f"{counter}{TOTAL}", loss
        )
        self.rows, usable = len(counts), ~np.isnan(as_steps(counts))
        if not usable.all():
            counts, epochs, losses = counts[usable], epochs[usable], losses[usable]
        self.unusable = self.rows - len(counts)
        moves, begins = np.diff(counts), epochs[1:] > epochs[:-1]
        # What the counter does when an epoch begins.
        self.resets, self.carries = (
            int((begins & (moves <= 0)).sum()),
            int((begins & (moves > 0)).sum()),
        )
        self.rises = int((begins | (moves > 0)).sum())
        self.falls = int((~begins & (moves < 0)).sum())
        self.repeats = int((~begins & (moves == 0)).sum())
        self.copies = int(((moves == 0) & (losses[1:] == losses[:-1])).sum())
        self.most = float(counts.max(initial=0))
        self.starts_at_zero = bool(counts[:1].size and counts[0] == 0)
        self.first_epoch = 0 if (epochs == 0).any() else 1
        self.has_total = bool((totals > 0).any())

    @property
    def counts(self) -> bool:
        """Whether it goes as a counter does, restarts and several ranks' copies apart."""
        is_steady = self.rises > 1.5 * self.falls or self.repeats > self.rises >= self.falls
        return self.unusable <= self.rows // 10 and (is_steady or not self.falls)

    @property
    def starts_each_epoch(self) -> bool:
        return self.resets > self.carries


class Numbering:
    """`unit` says what the steps count: "step", "epoch" or "row"."""

    def __init__(self, records: list[Records], main: Records, chosen: str | None) -> None:
        self._main, self._chosen = main, chosen
        self.counter = main.named(chosen) if chosen else main.counter or main.epoch
        if main.format.is_explicit and not (chosen and main.format.is_general):
            self.counter = main.format.step
        elif chosen is None and _is_a_length(main):
            self.counter = main.epoch
        elif self.counter is None and chosen is None:
            for name in (LEADING, RANK):  # "10: loss 2.5" looks like srun's prefix
                own = Survey([main], name)
                if own.rises > max(1, 0.9 * (own.rows - 1)) and (name == LEADING or not own.falls):
                    self.counter = name
        self.selection = select(records, main, self.counter)
        epoch = main.epoch if main.epoch != self.counter else None
        self.survey = survey = Survey(self.selection.training, self.counter, epoch)
        if chosen and not main.format.is_explicit and (self.counter is None or survey.unusable):
            raise InputError(
                f"{chosen!r} is no whole number in each training row, so it cannot be the step. "
                f"{self._candidates()}"
            )
        is_batch = main.counters.get(self.counter or "") == BATCH and survey.has_total
        self._is_per_epoch = survey.starts_each_epoch or (is_batch and not survey.carries)
        self._is_per_epoch &= not main.format.is_explicit or main.format.is_general
        self.unit = self._unit()
        if self.unit == "row":
            self.selection = with_first_rows(self.selection)

    def _unit(self) -> str:
        main, survey = self._main, self.survey
        unit = "epoch" if self.counter == main.epoch else "step"
        if self.counter is None or self._chosen or main.format.is_explicit or self._is_per_epoch:
            return "row" if self.counter is None else unit
        # A tool may draw an epoch's line twice, and several ranks may each print it.
        is_one_each = survey.repeats - survey.copies <= survey.rises // 2
        is_one_each |= not main.format.is_general or RANK in main or main.format.is_redrawn
        is_enough = is_one_each or (unit == "step" and survey.rises > 0)
        return unit if survey.counts and is_enough else "row"

    def doubts(self) -> Iterable[str]:
        """Yield what the user should know of the choice, to follow the log's name."""
        main, candidates = self._main, self._candidates() if self.unit == "row" else ""
        if candidates:
            advice = f". {candidates}; {_HOW_TO_CHOOSE}" if candidates.startswith("It") else ""
            yield f" does not give its rows' steps, so they are numbered from 1{advice}"
        kind = main.counters.get(self.counter or "")
        rivals = [name for name, other in main.counters.items() if other == kind]
        is_open = self._chosen is None and main.format.step is None and self.unit == "step"
        if is_open and len({main[name][-1] for name in rivals}) > 1:
            yield (
                f": the step may be {' or '.join(map(repr, rivals))}. The first is used; for "
                f"another, {_HOW_TO_CHOOSE}"
            )

    def _candidates(self) -> str:
        surveys = {name: Survey([self._main], name) for name in list(self._main.keys)[:32]}
        rising = [name for name, s in surveys.items() if s.counts and s.rises > s.repeats]
        return f"It may be {' or '.join(map(repr, rising))}" if rising else "No figure counts up"

    def numbered(self, notices: Notices) -> Selection:
        """Return the rows with `AT_STEP` in the place of their counters, if they have a step."""
        training = self.selection.training
        at, (epochs,) = merged(training, self._main.epoch)
        numbers = _row_numbers(epochs, at, notices.starts) if self.unit == "row" else epochs
        placed = []
        for rows in training:
            steps = (
                numbers[at.searchsorted(rows.at)]
                if self.unit == "row"
                else self._steps(rows, self.counter)
            )
            planned = {PLANNED: p} if (p := self._planned(rows, notices.plans)) is not None else {}
            placed.append(self._stripped(rows, self.counter).plus({AT_STEP: steps} | planned))
        others = []
        for rows in self.selection.others:
            counter = self._counter_of(rows)
            steps_if_any = {AT_STEP: self._steps(rows, counter)} if counter else {}
            others.append(self._stripped(rows, counter).plus(steps_if_any))
        return replace(self.selection, training=placed, others=others)

    def _stripped(self, rows: Records, counter: str | None) -> Records:
        batches = (name for name, kind in rows.counters.items() if kind == BATCH)
        return rows.without(None if self.unit == "row" else counter, *batches)

    def _counter_of(self, rows: Records) -> str | None:
        """Return the counter that gives the step of rows beside training's, if one does."""
        if self.unit != "step":
            return rows.epoch if self.unit == "epoch" else None
        if self._is_per_epoch:
            counter = self.counter if self.counter in rows and rows.epoch else None
        elif rows.format.is_explicit:
            return self.counter if self.counter in rows else None
        elif self.counter in rows:
            counter = self.counter
        else:  # it may count something else, such as micro-batches
            is_other = rows.counter in self._main or rows.counters.get(rows.counter or "") == BATCH
            counter = None if is_other else rows.counter
        if counter and rows.is_held_out:
            # A validation may count its own batches under the same name.
            own = Survey([rows], counter, rows.epoch)
            has_own_total = own.has_total and self.survey.has_total
            has_own_total = (
                has_own_total and not np.isin(rows.get(counter + TOTAL), self._totals).any()
            )
            if has_own_total or own.falls > 1 + self.survey.falls:
                return None
        return counter

    @property
    def _totals(self) -> Floats:
        return merged(self.selection.training, f"{self.counter}{TOTAL}")[1][0]

    def _steps(self, rows: Records, counter: str | None) -> Floats:
        counts = as_steps(rows.get(counter))
        if not self._is_per_epoch:
            return counts
        survey, totals = self.survey, rows.get(f"{counter}{TOTAL}")
        length = np.full(len(rows), survey.most + (survey.starts_at_zero and not survey.has_total))
        length = np.where(totals >= counts, totals, length)  # each run has its own
        if rows.epoch:
            passed = np.maximum(0, np.floor(rows[rows.epoch]) - survey.first_epoch)
        else:
            at, (all_counts,) = merged(self.selection.training, counter)
            passed = latest(at, np.cumsum(np.diff(all_counts, prepend=0) < 0, dtype=float), rows.at)
        return as_steps(counts + passed * length)

    def _planned(self, rows: Records, plans: Sequence[Plan]) -> Floats | None:
        if self.unit == "row":
            return None
        total = rows.get(f"{self.counter}{TOTAL}")
        epochs = _or_stated(rows.get(f"{rows.epoch}{TOTAL}"), plans, "epoch", rows.at)
        if self.unit == "epoch":
            planned = epochs
        elif self._is_per_epoch and (rows.epoch or self.survey.falls):
            planned = epochs * total
        else:  # in a run of several epochs, the total may be one epoch's
            is_unsure = (epochs > 1) & (not self.survey.carries and not rows.format.is_explicit)
            planned = _or_stated(np.where(is_unsure, np.nan, total), plans, "step", rows.at)
        return planned if (planned > 0).any() else None


def _is_a_length(rows: Records) -> bool:
    """Say whether steps are each episode's own: it has one row, and they go up and down."""
    counter, epoch = rows.counter, rows.epoch
    if not counter or not epoch or counter + TOTAL in rows:
        return False
    begins, falls = np.diff(rows[epoch]) > 0, np.diff(rows[counter]) < 0
    is_named = counter.lower().endswith("steps") or "episode" in epoch.lower()
    return is_named and bool((begins & falls).any() and begins.mean() > 0.9)


def _row_numbers(epochs: Floats, at: Ints, starts: Sequence[int]) -> Floats:
    """Number rows from 1, and anew where another run begins.

    That is where the epoch goes back, or without epochs, after a line that announces training.
    """
    numbers, is_new = np.arange(len(epochs), dtype=np.float64), np.diff(epochs, prepend=0) < 0
    if np.isnan(epochs).all():
        begun = np.searchsorted(starts, at // LINE)
        is_new = np.diff(begun, prepend=begun[:1]) > 0
    is_new &= is_new.mean() < 1 / 3  # or else the epochs are in no order
    return numbers + 1 - np.maximum.accumulate(numbers * is_new)


def _or_stated(totals: Floats, plans: Sequence[Plan], unit: str, at: Ints) -> Floats:
    """Fill in what rows do not say from the latest plan above each."""
    stated = np.array([(plan.line * LINE, plan.steps) for plan in plans if plan.unit == unit])
    if not len(stated):
        return totals
    return np.where(totals > 0, totals, latest(stated[:, 0], stated[:, 1], at))

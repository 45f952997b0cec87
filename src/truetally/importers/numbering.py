"""Gives each row its step.

The step is the training rows' counter. One that starts again each epoch is counted on. Without one
it is the epoch, and if rows do not each have their own, their number.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

import numpy as np

from truetally.errors import InputError
from truetally.importers.counters import (
    HOW_TO_CHOOSE,
    Survey,
    counts_batches,
    is_a_length,
    row_numbers,
)
from truetally.importers.names import AT_STEP, BATCH, PLANNED, RANK, TOTAL
from truetally.importers.notices import Notices, Plan
from truetally.importers.records import LINE, Floats, Ints, Records, as_steps, latest, merged
from truetally.importers.selection import Selection, select, with_first_rows


class Numbering:
    """`unit` says what the steps count: "step", "epoch" or "row"."""

    def __init__(self, records: list[Records], main: Records, chosen: str | None) -> None:
        self._main, self._chosen = main, chosen
        self.counter = main.named(chosen) if chosen else main.counter or main.epoch
        if main.format.is_explicit and not (chosen and main.format.is_general):
            self.counter = main.format.step
        elif chosen is None and is_a_length(main):
            self.counter = main.epoch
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
        is_open = not (chosen or main.epoch) and main.format.is_general
        self._goes_on = is_open and counts_batches(self.selection.training, self.counter)
        self._goes_on &= not self._is_per_epoch
        self._is_per_epoch |= self._goes_on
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
            advice = f". {candidates}; {HOW_TO_CHOOSE}" if candidates.startswith("It") else ""
            yield f" does not give its rows' steps, so they are numbered from 1{advice}"
        kind = main.counters.get(self.counter or "")
        if self._goes_on and kind != BATCH:
            yield (
                f": {self.counter!r} starts again while the loss goes on, so it is taken to count "
                f"within an epoch. If those are separate runs, {HOW_TO_CHOOSE}"
            )
        rivals = [name for name, other in main.counters.items() if other == kind]
        is_open = self._chosen is None and main.format.step is None and self.unit == "step"
        if is_open and len({main[name][-1] for name in rivals}) > 1:
            yield (
                f": the step may be {' or '.join(map(repr, rivals))}. The first is used; for "
                f"another, {HOW_TO_CHOOSE}"
            )

    def _candidates(self) -> str:
        surveys = {name: Survey([self._main], name) for name in list(self._main.keys)[:32]}
        rising = [name for name, s in surveys.items() if s.counts and s.rises > s.repeats]
        return f"It may be {' or '.join(map(repr, rising))}" if rising else "No figure counts up"

    def numbered(self, notices: Notices, doubt: Callable[[str], object]) -> Selection:
        """Return the rows with `AT_STEP` in the place of their counters, if they have a step."""
        training = self.selection.training
        if self.unit == "row":
            at = merged(training)[0]
            numbers = row_numbers(training, self._main.epoch, notices.starts, doubt)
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
        wholes = [r for r in self.selection.others if r.is_held_out and r.losses and not r.counter]
        for rows in self.selection.others:
            counter = self._counter_of(rows)
            if (
                counter
                and self._is_per_epoch
                and not _fit(self._steps(rows, counter), rows, placed)
            ):
                if rows.is_held_out and wholes:
                    continue  # a validation's batches, beside the figure for all of them
                counter = None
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
        length = self._longest(rows) + (survey.starts_at_zero and not survey.has_total)
        length = np.where(totals >= counts, totals, length)  # each run has its own
        if rows.epoch:
            passed = np.maximum(0, np.floor(rows[rows.epoch]) - survey.first_epoch)
        else:
            at, (all_counts,) = merged(self.selection.training, counter)
            passed = latest(at, np.cumsum(np.diff(all_counts, prepend=0) < 0, dtype=float), rows.at)
        return as_steps(counts + passed * length)

    def _longest(self, rows: Records) -> Floats:
        """Return the highest count of the run that each row is in."""
        at, (counts, epochs) = merged(self.selection.training, self.counter, self._main.epoch)
        is_new = (np.diff(epochs) < 0) & (epochs[1:] <= self.survey.first_epoch)
        starts = np.append(0, np.flatnonzero(is_new) + 1)
        most = np.fmax.reduceat(as_steps(counts), starts)
        return latest(np.append(0, at[starts[1:]]), most, rows.at)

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


def _fit(steps: Floats, rows: Records, training: Sequence[Records]) -> bool:
    """Say whether most rows' steps lie between those of training's rows above and beneath them."""
    at, (trained,) = merged(training, AT_STEP)
    around, places = np.concatenate([[0], trained, [np.inf]]), at.searchsorted(rows.at)
    return bool(((around[places] <= steps) & (steps <= around[places + 1])).mean() >= 0.5)


def _or_stated(totals: Floats, plans: Sequence[Plan], unit: str, at: Ints) -> Floats:
    """Fill in what rows do not say from the latest plan above each."""
    stated = np.array([(plan.line * LINE, plan.steps) for plan in plans if plan.unit == unit])
    if not len(stated):
        return totals
    return np.where(totals > 0, totals, latest(stated[:, 0], stated[:, 1], at))

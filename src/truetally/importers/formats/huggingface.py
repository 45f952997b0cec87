"""Hugging Face's Trainer: `trainer_state.json`, and the rows that it prints.

Printed rows give only the epoch, and the progress bar has their steps. But the bar goes to standard
error and the rows to standard output, so in a file the rows may come in bursts, long after the bar
has passed their steps.
"""

from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from truetally.importers import names
from truetally.importers.formats.loops import JSON, PROGRESS
from truetally.importers.names import FINISHED, TOTAL
from truetally.importers.records import Floats, Format, Ints, Records, Sample, latest, merged

_ROUNDING = 0.01  # of the printed epoch


def closed(records: list[Records]) -> Iterator[Records]:
    """The last row has averages over the whole run, which belong to no curve."""
    for rows in records:
        if "train_runtime" in rows:
            rows = rows.renamed(_whole_run_key).plus({FINISHED: rows.get(None)})
        yield rows


def _whole_run_key(name: str) -> str:
    return name if names.counter(name) else f"run/{name.removeprefix('train_')}"


def _printed(records: list[Records]) -> Iterator[Records]:
    for rows in closed(records):
        is_home_made = "epoch" in rows.whole and "grad_norm" not in rows and FINISHED not in rows
        yield replace(rows, format=JSON) if is_home_made else rows


class _Bar(NamedTuple):
    at: Ints
    counts: Floats
    total: float
    seconds: float

    def before(self, positions: Ints) -> Floats:
        """Return the counts that it showed last before some positions."""
        return np.nan_to_num(latest(self.at, self.counts, positions))

    def after(self, positions: Ints) -> Floats:
        return self.counts[np.minimum(self.at.searchsorted(positions), len(self.at) - 1)]


def _bars(records: list[Records]) -> Iterator[_Bar]:
    """Tell bars apart by their totals, and by their counts' going back to the start."""
    drawn = [rows for rows in records if rows.format is PROGRESS]
    at, (done, total, *clock) = merged(drawn, "done", "total", "hours", "minutes", "seconds")
    seconds = sum(unit * np.nan_to_num(c) for unit, c in zip((3600, 60, 1), clock, strict=True))
    order = total.argsort(kind="stable")
    is_new = (np.diff(total[order]) != 0) | ((np.diff(done[order]) < 0) & (done[order][1:] <= 1))
    for own in np.split(order, np.flatnonzero(is_new) + 1) if drawn else ():
        yield _Bar(at[own], done[own], total[own[0]], np.asarray(seconds)[own].max())


def _longest(bars: list[_Bar]) -> _Bar | None:
    return max(bars, key=lambda bar: (bar.seconds, len(bar.at)), default=None)


def _add_steps(records: list[Records]) -> list[Records]:
    """Give each printed row its step, unless the bars leave one open."""
    own = [rows for rows in records if rows.format in (TRAINER, JSON) and "epoch" in rows]
    kinds = [r.plus({"kind": np.full(len(r), ("loss" in r) - (FINISHED in r))}) for r in own]
    at, (epochs, kind) = merged(kinds, "epoch", "kind")
    bars = list(_bars(records))
    if (longest := _longest(bars)) is None:
        return records
    # A process ends with its closing row, or where the epoch falls or a like bar begins.
    begun = np.sort([bar.at[0] for bar in bars if bar.total == longest.total]).searchsorted(at)
    is_new = (kind[:-1] < 0) | ((kind[1:] > 0) & (np.diff(epochs) < 0)) | (np.diff(begun) > 0)
    steps, totals, after = np.zeros(len(at)), np.full(len(at), np.nan), 0
    for start, stop in pairwise([0, *(np.flatnonzero(is_new) + 1), len(at)]):
        span = slice(start, stop)
        if not (kind[span] > 0).any():  # an evaluation before or after training
            steps[span] = steps[start - 1] if start else 0
            continue
        bar = _longest([bar for bar in bars if after < bar.at[0] <= at[stop - 1]])
        if bar is None or (found := _steps(at[span], epochs[span], kind[span], bar)) is None:
            return records
        steps[span], totals[span], after = found, bar.total, at[stop - 1]

    def numbered(rows: Records) -> Records:
        places = at.searchsorted(rows.at)
        return rows.plus({"step": steps[places], "step" + TOTAL: totals[places]})

    return [numbered(rows) if rows in own else rows for rows in records]


def _steps(at: Ints, epochs: Floats, kind: Floats, bar: _Bar) -> Floats | None:
    """Return a process's steps. A `kind` is 1 for training, 0 for evaluation and -1 at the end."""
    trains, shown = kind > 0, bar.before(at)
    if (trained := _training_steps(at[trains], epochs[trains], bar)) is None:
        return None
    steps, then = (np.nan_to_num(latest(at[trains], v, at)) for v in (trained, epochs[trains]))
    if np.array_equal(trained, shown[trains]):  # no row was held back
        return np.maximum(steps, shown)
    last = epochs[trains][-1]
    further = (epochs - then) * (trained[-1] / last if last > 0 else 0)
    further = np.where((further > 0) & (further <= bar.total), further.round(), 0)
    return np.where(kind < 0, np.maximum(steps, shown), steps + further)


def _training_steps(at: Ints, epochs: Floats, bar: _Bar) -> Floats | None:
    count, before, after = len(at), bar.before(at), bar.after(at)
    # The bar is drawn again whenever a row is printed.
    redrawn = np.unique(bar.counts[1:][(np.diff(bar.counts) == 0) & (bar.counts[1:] > 0)])[:count]
    for steps in (redrawn, before, after):
        strides = np.diff(steps[1:] if count > 2 else steps)
        is_possible = len(steps) == count and (steps <= after).all() and _rise(steps)
        if is_possible and (strides == strides[:1]).all():
            return steps
    if _rise(before):
        return before
    # Rows come every so many steps, and perhaps at the first. Only one stride may fit their count.
    stride_in_epochs = (epochs[-1] - epochs[0]) / max(1, count - 1)
    if not epochs[0] <= stride_in_epochs * 1.5 + _ROUNDING:
        return None  # resumed
    first = int(epochs[0] + _ROUNDING < stride_in_epochs / 2)
    regular = np.arange(1.0, count - first + 1)
    stride = (after[first:] // regular).min()
    if not stride or (stride - 1) * (len(regular) + 1) > bar.counts[-1]:
        return None
    return np.concatenate([np.ones(first), stride * regular])


def _rise(steps: Floats) -> bool:
    return bool((np.diff(steps, prepend=0) > 0).all())


STATE = Format(
    "Hugging Face",
    correct=closed,
    key=names.usual_key,
    step="step",
    is_explicit=True,
    samples=(
        Sample(
            '{"log_history": [{"step": 5, "loss": 2.5}, {"step": 5, "eval_loss": 2.75},\n'
            '{"step": 5, "train_loss": 9.0, "train_runtime": 1.5}], "max_steps": 5}',
            {5: {"loss": 2.5, "valid/loss": 2.75, "run/loss": 9.0}},
        ),
    ),
)
TRAINER = Format(
    "Hugging Face",
    marks=[("loss", "epoch", "learning_rate"), ("train_runtime",)],
    tags={r"^train/train_": "run/"},
    correct=_printed,
    add_steps=_add_steps,
    key=names.usual_key,
    is_alone=True,
    samples=(
        Sample(
            " 50%|#  | 10/20 [00:05<00:05, 2.0it/s]\n"
            "{'loss': '2.5', 'grad_norm': '1.5', 'learning_rate': '1e-05', 'epoch': '0.5'}\n"
            "100%|###| 20/20 [00:10<00:00, 2.0it/s]\n"
            "{'loss': '1.5', 'grad_norm': '1.5', 'learning_rate': '0', 'epoch': '1'}\n"
            "{'eval_loss': '1.75', 'epoch': '1'}",
            {10: {"loss": 2.5}, 20: {"loss": 1.5, "valid/loss": 1.75}},
        ),
    ),
)

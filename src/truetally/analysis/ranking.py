"""A sweep in words: the tables and the sentences that `truetally runs` and the page both show."""

import os
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import PurePath
from typing import NamedTuple

from truetally.analysis import settings
from truetally.analysis.finding import counted, listed
from truetally.analysis.summary import figure_text
from truetally.analysis.sweep import Group, Sweep, Trial

_MOST_COLUMNS = 6
_LONGEST_CELL = 32


class Table(NamedTuple):
    """The first and the last cell of a row are words. `trials` are those of each row."""

    header: list[str]
    rows: list[list[str]]
    trials: list[list[Trial]]


def tables(sweep: Sweep) -> list[Table]:
    """Return the table of groups, if any has several runs, and the table of runs."""
    first, *others = (trial.path for trial in sweep.trials)
    folders = (f"{parent}{os.sep}" for parent in PurePath(first).parents)
    folder = next((f for f in folders if all(path.startswith(f) for path in others)), "")
    runs = _runs(sweep, folder)
    return [runs] if len(sweep.groups) == len(sweep.trials) else [_groups(sweep, folder), runs]


def _groups(sweep: Sweep, folder: str) -> Table:
    columns = _columns(sweep)[:_MOST_COLUMNS]
    has_names = any(group.name for group in sweep.groups)
    header = ["verdict", *["runs"] * has_names, *columns, "seeds", "mean", "stderr", ""]
    rows = [
        [
            group.verdict,
            *[group.name.removeprefix(folder)] * has_names,
            *_cells(group.config, columns),
            str(len(group.seeds)),
            *("" if x is None else figure_text(x) for x in (group.mean, group.stderr)),
            "; ".join(_group_notes(group)),
        ]
        for group in sweep.groups
    ]
    return Table(header, rows, [group.trials + group.left_out for group in sweep.groups])


def _group_notes(group: Group) -> Iterator[str]:
    if reasons := Counter(trial.why_left_out for trial in group.left_out):
        yield "left out: " + ", ".join(f"{count} {why}" for why, count in reasons.items())
    if len(group.trials) > len(group.seeds):
        yield f"{len(group.trials)} runs, as a seed recurs"
    if alarmed := sum(any(f.is_alarm for f in trial.findings) for trial in group.trials):
        yield f"{alarmed} with alarms"
    if unfinished := sum(trial.is_unfinished for trial in group.trials):
        yield f"{unfinished} unfinished"


def _runs(sweep: Sweep, folder: str) -> Table:
    varied = settings.differing([trial.config for trial in sweep.trials])
    seeds = [name for name in varied if settings.is_seed(name, None)]
    columns = list(dict.fromkeys(_columns(sweep)[:_MOST_COLUMNS] + seeds[:1]))
    rows = []
    for trial in sweep.trials:
        best = (figure_text(trial.best.value), f"{trial.best.step:,}") if trial.best else ("", "")
        last = "" if trial.last is None else figure_text(trial.last)
        state = trial.why_left_out or "unfinished" * trial.is_unfinished
        alarms = [f.kind for f in trial.findings if f.is_alarm]
        notes = dict.fromkeys(filter(None, [state, *alarms]))
        cells = _cells(trial.config, columns)
        rows.append(
            [
                trial.path.removeprefix(folder),
                *cells,
                *best,
                last,
                f"{trial.reached:,}",
                ", ".join(notes),
            ]
        )
    header = ["run", *columns, "best", "at", "last", "at", ""]
    return Table(header, rows, [[trial] for trial in sweep.trials])


def _columns(sweep: Sweep) -> list[str]:
    """Return the settings that tell the groups apart. Those that follow from others come last."""
    configs = [group.config for group in sweep.groups if group.config]
    needed: list[str] = []
    following = []
    rows: list[tuple[str, ...]] = [()] * len(configs)
    for name in sorted(settings.differing(configs), key=lambda n: sum(n not in c for c in configs)):
        longer = [(*row, settings.spelled(c, name)) for row, c in zip(rows, configs, strict=True)]
        if len(set(longer)) > len(set(rows)):
            needed.append(name)
            rows = longer
        else:
            following.append(name)
    return needed + following


def _cells(config: settings.Config, columns: Sequence[str]) -> Iterator[str]:
    half = _LONGEST_CELL // 2
    for name in columns:
        text = settings.spelled(config, name)
        yield text if len(text) <= _LONGEST_CELL + 3 else f"{text[:half]}...{text[-half:]}"


def summary(sweep: Sweep) -> str:
    """Say what the runs are ranked by."""
    runs = counted(len(sweep.trials), "run")
    if not sweep.key:
        return f"{runs}, with no loss, score or reward to rank them by."
    return f"{runs}, by their {'lowest' if sweep.mode == 'min' else 'highest'} {sweep.key}."


def remarks(sweep: Sweep) -> Iterator[str]:
    """Say what the ranking shows, and what it cannot."""
    verdicts = Counter(group.verdict for group in sweep.groups)
    if sweep.key and len(sweep.groups) > 1:
        if not (verdicts["tied"] or verdicts["worse"]):
            yield "The order may be chance: a verdict takes two settings with two seeds each."
        elif verdicts["tied"]:
            tied = counted(verdicts["tied"], "other")
            yield f"There is no sure winner: the seeds do not tell the best setting from {tied}."
        else:
            yield "The best setting beats every other that has two seeds or more."
        if verdicts["best"] and sweep.groups[0].verdict == "unknown":
            yield "A setting with one seed has a better figure, so give it more."
    if unset := sum(not trial.config for trial in sweep.trials):
        yield f"No settings were found for {counted(unset, 'run')}."
    if more := _columns(sweep)[_MOST_COLUMNS:]:
        yield f"The runs also differ in {listed(more, most=12)}."

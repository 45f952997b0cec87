"""Reads a run, whichever trainer wrote its log."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

from truetally.errors import InputError, warn
from truetally.importers import names
from truetally.importers.folders import is_usual, locate
from truetally.importers.formats.lightning import metric_key
from truetally.importers.naming import is_the_loss
from truetally.importers.settings import settings_beside
from truetally.importers.sources import parse
from truetally.importers.text import Choice
from truetally.runlog.printed import PrintedRows
from truetally.runlog.run import OWN_FORMAT, Attempt, Run, Source

T = TypeVar("T")
RunOrPath = Run | str | os.PathLike[str]


def read(
    path: str | os.PathLike[str], *, run: int = -1, step: str | None = None, loss: str | None = None
) -> Run:
    """Read a run's folder or log: truetally's, or another tool's, recognised by its content.

    `run` picks among the runs that the log holds, oldest first. `step` and `loss` name the keys
    that hold those in another tool's log, where that is not plain. Damaged lines are skipped with a
    warning, and what cannot be read at all raises `InputError`.

    >>> import tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     _ = Path(folder, "metrics.csv").write_text("step,train_loss,val_loss\\n49,0.5,0.75\\n")
    ...     read(folder)[0]
    Report(step=49, {'loss': 0.5, 'valid/loss': 0.75})
    """
    file, name, attempts = _parse(path, step, loss)
    if not -len(attempts) <= run < len(attempts):
        raise InputError(f"{file} has no run {run}: its runs are 0 to {len(attempts) - 1}")
    chosen = attempts[run]
    found = _run(chosen, Source(name, file, run % len(attempts), len(attempts)), loss)
    if chosen.overlaps and run == -1:
        last = len(attempts) - 1
        warn(
            f"{file} was written by several Tallies at once, and this is only run {last}; "
            f"choose among 0 to {last} with run= or --run, or give each its own folder"
        )
    return found


def read_all(
    path: str | os.PathLike[str], *, step: str | None = None, loss: str | None = None
) -> list[Run]:
    """Read every run of a log in one pass, oldest first. The arguments are those of `read`.

    >>> import tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     _ = Path(folder, "metrics.csv").write_text("step,loss\\n1,0.5\\n2,0.25\\n")
    ...     read_all(folder)
    [Run(2 windows, steps 1 to 2)]
    """
    file, name, attempts = _parse(path, step, loss)
    return [_run(a, Source(name, file, i, len(attempts)), loss) for i, a in enumerate(attempts)]


def as_run(run: RunOrPath) -> Run:
    """Return a run as it is, or read the one at a path."""
    if not isinstance(run, Run | str | os.PathLike):
        raise TypeError(f"expected a Run or a path, got {type(run).__name__}")
    return run if isinstance(run, Run) else read(run)


def _parse(
    path: str | os.PathLike[str], step: str | None, loss: str | None
) -> tuple[Path, str, Sequence[Attempt]]:
    file = locate(Path(path)) if os.path.isdir(path) else Path(path)
    name, attempts = parse(file, Choice(step, loss))
    if loss is not None and name != OWN_FORMAT:
        _choose_loss(attempts, loss, file)
    return file, name, attempts or [Attempt()]


def _choose_loss(attempts: Sequence[Attempt], loss: str, file: Path) -> None:
    """Give a figure, and its validation, the key `loss` too. The old one becomes `logged/loss`."""
    tables = [(a, a.reports) for a in attempts if isinstance(a.reports, PrintedRows)]
    keys = list(dict.fromkeys(key for _, rows in tables for key in rows.all_keys()))
    usual = names.key_of(loss)
    spellings = [loss, metric_key(loss), usual, "loss" if is_the_loss(usual) else loss]
    key = next((spelling for spelling in spellings if spelling in keys), None)
    if key is None:
        candidates = list(filter(names.is_objective, keys)) or keys
        raise InputError(
            f"{file} has no key {loss!r}; the loss may be {', '.join(candidates[:20])}"
        )
    copies = {"loss": key} | ({"valid/loss": f"valid/{key}"} if f"valid/{key}" in keys else {})

    def chosen(by_key: Mapping[str, T]) -> dict[str, T]:
        moved = {f"logged/{k}" if k in copies else k: value for k, value in by_key.items()}
        return moved | {new: by_key[old] for new, old in copies.items() if old in by_key}

    for attempt, rows in tables if key != "loss" else ():
        attempt.reports = PrintedRows(rows.steps, chosen(rows.columns))
        attempt.units = chosen(attempt.units)


def _run(attempt: Attempt, source: Source, loss: str | None) -> Run:
    found = Run(
        attempt.reports,
        source=replace(source, name=attempt.name, step_unit=attempt.step_unit),
        restarts=attempt.restarts,
        units=attempt.units,
        gaps=attempt.gaps,
        keep_order=source.format == OWN_FORMAT,
        planned_steps=attempt.planned_steps,
        finished=attempt.finished,
        errors=attempt.errors,
        roles=attempt.roles,
        unused=attempt.unused,
        config=attempt.config,
        origin=attempt.origin,
        ending=attempt.ending,
        noted=attempt.noted,
    )
    # A file of settings is written anew at each start, so it is the latest run's.
    if not (found.config or attempt.name) and source.index == source.runs - 1:
        found.config = settings_beside(source.path, is_usual(source.path)) if source.path else {}
    if loss is not None and found.exact:
        found.choose_loss(loss)
    if found.steps_back:
        first = found.steps_back[0]
        warn(
            f"{source.path}: the step goes back {len(found.steps_back):,} time(s), first from "
            f"{found[first - 1].step:,} to {found[first].step:,}; windows stay in the order "
            "written. Give flush() a step that counts on across epochs"
        )
    return found

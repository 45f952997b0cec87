"""Reads a run, whichever trainer wrote its log."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from truetally.errors import InputError, warn
from truetally.runlog.folders import locate
from truetally.runlog.importers import TEXT_FORMATS, names, tensorboard
from truetally.runlog.importers.lightning import metric_key
from truetally.runlog.importers.records import Choice
from truetally.runlog.importers.timeline import renamed
from truetally.runlog.printed import PrintedRows
from truetally.runlog.recognition import parse_text
from truetally.runlog.run import OWN_FORMAT, Attempt, Run, Source

_OWN_STEPS = ("step", "global_step", "num_updates", "iteration")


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


def _parse(
    path: str | os.PathLike[str], step: str | None, loss: str | None
) -> tuple[Path, str, Sequence[Attempt]]:
    file = locate(Path(path)) if os.path.isdir(path) else Path(path)
    attempts: Sequence[Attempt]
    if tensorboard.recognises(file):
        name, attempts = "TensorBoard", tensorboard.parse(file)
    else:
        name, attempts = parse_text(file, Choice(step, loss))
    if name in (OWN_FORMAT, "TensorBoard", *TEXT_FORMATS) and step not in (None, *_OWN_STEPS):
        raise InputError(f"{file} is a {name} log, whose step is fixed; leave out --step or step=")
    if loss is not None and name != OWN_FORMAT:
        _choose_loss(attempts, loss, file)
    return file, name, attempts or [Attempt()]


def _choose_loss(attempts: Sequence[Attempt], loss: str, file: Path) -> None:
    """Give a figure, and its validation, the key `loss` too. The old one becomes `logged/loss`."""
    tables = [(a, a.reports) for a in attempts if isinstance(a.reports, PrintedRows)]
    keys = list(dict.fromkeys(key for _, rows in tables for key in rows.all_keys()))
    usual = names.key_of(names.spelled(loss))
    spellings = [loss, metric_key(loss), usual, "loss" if names.is_whole_loss(usual) else loss]
    key = next((spelling for spelling in spellings if spelling in keys), None)
    if key is None:
        candidates = list(filter(names.is_objective, keys)) or keys
        raise InputError(
            f"{file} has no key {loss!r}; the loss may be {', '.join(candidates[:20])}"
        )
    if key == "loss":
        return
    copies = {"loss": key} | ({"valid/loss": f"valid/{key}"} if f"valid/{key}" in keys else {})
    for attempt, rows in tables:
        attempt.reports = chosen = PrintedRows()
        for index, step in enumerate(rows.steps):
            row = renamed(rows.row(index), lambda k: f"logged/{k}" if k in copies else k)
            chosen.append(step, row | {new: row[old] for new, old in copies.items() if old in row})
        units = attempt.units
        attempt.units = {k: u for k, u in units.items() if k not in copies}
        attempt.units |= {new: units[old] for new, old in copies.items() if old in units}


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
    )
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

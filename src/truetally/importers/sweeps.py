"""Finds and reads all the runs beneath a folder, each from its best log."""

import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path

from truetally.errors import InputError
from truetally.importers.folders import entries_of, is_usual, logs_in
from truetally.importers.reader import read_all
from truetally.runlog.run import Run

_DEEPEST = 8
_TEXT = re.compile(r".*\.(log|out|txt|csv|tsv|json|jsonl|ipynb|wandb)(\.gz)?")
# Deeper down, most such files are data or settings, and may be very large.
_NAMED_AS_A_LOG = re.compile(r"\.(log|out)\b|log(?![a-z]{2})|result|summary|metric|history|progress|scalars")
_NO_RUNS = re.compile(r"checkpoint-\d+|latest-run|__pycache__|node_modules|site-packages")


def read_sweep(
    path: Path, skip: Callable[[InputError], None], step: str | None, loss: str | None
) -> Iterator[tuple[str, Run]]:
    """Yield each run with a path that names it. What cannot be read is handed to `skip`."""

    def read(log: Path) -> list[Run]:
        try:
            return _distinct(read_all(log, step=step, loss=loss))
        except InputError as error:
            skip(error)
            return []

    def beneath(folder: Path, depth: int) -> Iterator[tuple[str, Run]]:
        try:
            entries = entries_of(folder)
        except InputError as error:
            return skip(error)
        known = [log for log in logs_in(folder, entries) if not _is_plain(log)]
        known = [log for log in known if log.parent.name != "latest-run"]
        texts = [e for e in entries if _is_plain(e) and os.path.isfile(e)]
        texts = [e for e in texts if _NAMED_AS_A_LOG.search(e.name) or not (depth or known)]
        folders = [e for e in entries if os.path.isdir(e) and not _NO_RUNS.fullmatch(e.name)]
        below = (run for e in folders if depth < _DEEPEST for run in beneath(e, depth + 1))
        if known:
            yield from _named(folder, known, read)
            # A run's other logs lie in its own folder, but the top one may be a sweep's as well.
            if not depth and folder not in known and not any(k.suffix == ".wandb" for k in known):
                yield from below
        elif os.path.isdir(folder / ".hydra"):  # one job, however many loggers it had
            runs = sorted(below, key=lambda named: not named[1].exact)
            same = [n for n in runs if n[1].source.format == runs[0][1].source.format]
            yield from [(str(folder), same[0][1])] if len(same) == 1 else same
            yield from () if same else _named(folder, texts, read)
        else:
            yield from below
            yield from _named(folder, texts, read)

    if os.path.isdir(path):
        yield from beneath(path, 0)
    else:
        yield from _named(path, [path], lambda _: _distinct(read_all(path, step=step, loss=loss)))


def _is_plain(file: Path) -> bool:
    return bool(_TEXT.fullmatch(file.name)) and not is_usual(file)


def _distinct(runs: list[Run]) -> list[Run]:
    """A run that was started again with the same settings replaces the earlier attempt."""
    return list({(run.source.name, repr(run.config)): run for run in runs}.values())


def _named(
    folder: Path, logs: list[Path], read: Callable[[Path], list[Run]]
) -> Iterator[tuple[str, Run]]:
    """A folder with one log names its run. A log with several adds the run's name or number."""
    for log in logs:
        runs, path = read(log), folder if len(logs) == 1 and is_usual(log) else log
        for run in runs:
            own = run.source.name or run.source.index
            yield (f"{path}#{own}" if len(runs) > 1 else str(path)), run

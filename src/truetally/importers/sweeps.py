"""Finds the jobs beneath a folder, and reads each one's runs from its best log."""

import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from truetally.errors import InputError
from truetally.importers.folders import entries_of, is_usual, logs_in
from truetally.importers.reader import read_all
from truetally.runlog.run import Run
from truetally.runlog.writer import FILE_NAME

_DEEPEST = 8
_TEXT = re.compile(r".*\.(log|out|txt|csv|tsv|json|jsonl|ipynb|wandb)(\.gz)?")
# Below the top folder most such files are data, which may be very large.
_NAMED_AS_A_LOG = re.compile(
    r"\.(log|out|wandb)\b|log(?![a-z]{2})|result|summary|metric|history|progress|scalars"
)
_NO_RUNS = re.compile(r"checkpoint-\d+|latest-run|__pycache__|node_modules|site-packages")
_OF_A_RUN = (".hydra", "hparams.yaml", "args.yaml")

Named = tuple[str, Run]


@dataclass(frozen=True)
class Job:
    """What one program left in a `folder`: its loggers' `logs`, and the files that it `printed`."""

    folder: Path
    logs: Sequence[Path] = ()
    printed: Sequence[Path] = ()


def jobs_in(path: Path, depth: int = 0) -> Iterator[Job]:
    """Yield the jobs at or beneath a path, without reading any."""
    if not (os.path.isdir(path) and os.access(path, os.R_OK | os.X_OK)):
        yield Job(path, [path])
        return
    entries = entries_of(path)
    folders = [e for e in entries if os.path.isdir(e) and not _NO_RUNS.fullmatch(e.name)]
    beneath = (job for e in folders if depth < _DEEPEST for job in jobs_in(e, depth + 1))
    logs = [log for log in logs_in(path, entries) if is_usual(log) and log.suffix != ".wandb"]
    if logs := logs or [*path.glob("*.wandb")] * ("run-" in path.name):
        yield Job(path, logs)
        # Beneath a run lie its other tools' logs. The top folder may be a sweep's as well.
        if not depth:
            yield from (job for job in beneath if any(log.name == logs[0].name for log in job.logs))
        return
    files = [e for e in entries if _TEXT.fullmatch(e.name) and os.path.isfile(e)]
    files = [file for file in files if not depth or _NAMED_AS_A_LOG.search(file.name)]
    below = list(beneath)
    logs = sorted((log for job in below for log in job.logs), key=lambda log: log.name != FILE_NAME)
    is_one = len(below) <= 1 or (logs and sum(log.suffix == logs[0].suffix for log in logs) == 1)
    has_settings = any(os.path.exists(path / name) for name in _OF_A_RUN)
    if (has_settings and is_one) or (depth and len(files) == len(below) == len(logs) == 1):
        printed = files + [file for job in below for file in job.printed]
        holder = next((job.folder for job in below if logs and logs[0] in job.logs), path)
        yield Job(holder, logs[:1], printed)
    else:
        yield from (*below, *(Job(file, printed=[file]) for file in files))


def runs_of(job: Job, step: str | None, loss: str | None) -> tuple[list[Named], list[str]]:
    """Return a job's runs, each with a path that names it, and why any file could not be read."""
    errors = []

    def read(logs: Sequence[Path]) -> Iterator[Named]:
        for log in logs:
            try:
                name = job.folder if is_usual(log) else log
                yield from _distinct(str(name), read_all(log, step=step, loss=loss))
            except InputError as error:
                errors.append(str(error))

    logged, unread = list(read(job.logs)), errors[:]
    printed = list(read(job.printed))
    # Only what a job printed may tell that it died.
    for (_, run), (_, told) in zip(logged, printed, strict=False):
        run.ending = told.ending if run.ending == "unknown" else run.ending
    if not (job.logs or job.printed):
        errors.append(f"{job.folder} has settings and no log")
    return logged or printed, unread if logged else errors


def _distinct(name: str, every: Sequence[Run]) -> list[Named]:
    """A run that was started again with the same settings replaces the earlier attempt."""
    runs = {(run.source.name, repr(run.config)): run for run in every}.values()
    if len(runs) == 1 or not any(run.source.name or run.config for run in every[:-1]):
        return [(name, every[-1])]
    return [(f"{name}#{run.source.name or run.source.index}", run) for run in runs]

"""`truetally runs`: a sweep as one ranked table, with each setting's mean over its seeds."""

import argparse
import json
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from typing import Any

from truetally.analysis.checks import findings_in
from truetally.analysis.curves import Curves
from truetally.analysis.ranking import remarks, summary, tables
from truetally.analysis.sweep import Sweep, Trial, ranked, trial_of
from truetally.cli.reading import add_key_names, add_ranking, aligned, say, strict, wrapped
from truetally.errors import InputError, warn
from truetally.importers.sweeps import Job, jobs_in, runs_of

_MOST_ROWS = 40
_MOST_NAMED = 3
_JOBS_EACH = 16  # which take longer than a worker's start
_MOST_WORKERS = 8  # a login node is shared

Read = tuple[list[Trial], list[str]]  # a job's runs, and why any file could not be read


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("paths", metavar="DIR", nargs="+", type=Path, help="a folder of runs, a run, or a log")
    add_ranking(parser)
    add("--all", action="store_true", help=f"print every row, and not the first {_MOST_ROWS}")
    add("--json", action="store_true", help="print the runs and the groups as JSON")
    add_key_names(parser)


def run(args: argparse.Namespace) -> int:
    # Two paths may lead to one job.
    jobs = {job.folder.resolve(): job for path in args.paths for job in jobs_in(path)}
    judge = partial(_trials, key=args.key, step=args.step, loss=args.loss)
    results = _map(judge, list(jobs.values()))
    trials = [trial for found, _ in results for trial in found]
    skipped = [error for _, errors in results for error in errors]
    if not trials:
        why = f": {skipped[0]}" if skipped else ""
        raise InputError(f"found no run in {', '.join(map(str, args.paths))}{why}")
    for error in skipped[:_MOST_NAMED]:
        warn(f"not ranked: {error.partition('. The known formats')[0]}")
    if more := len(skipped[_MOST_NAMED:]):
        warn(f"not ranked: {more:,} more")
    sweep = ranked(trials, args.key, args.mode)
    if args.json:
        print(json.dumps(_as_json(sweep), indent=2, allow_nan=False))
    else:
        say(*_lines(sweep, None if args.all else _MOST_ROWS))
    return 0


def _trials(job: Job, key: str | None, step: str | None, loss: str | None) -> Read:
    runs, errors = runs_of(job, step, loss)
    curves = [(path, Curves(found)) for path, found in runs]
    return [trial_of(path, own, findings_in(own), key) for path, own in curves], errors


def _map(judge: Callable[[Job], Read], jobs: Sequence[Job]) -> list[Read]:
    """Use all cores, if the jobs are many and it is safe to fork."""
    may_fork = sys.platform == "linux" and threading.active_count() == 1
    workers = min(len(os.sched_getaffinity(0)), len(jobs) // _JOBS_EACH) if may_fork else 1
    if workers < 2:
        return list(map(judge, jobs))
    deaf = partial(signal.signal, signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is this process's to take
    pool = ProcessPoolExecutor(min(workers, _MOST_WORKERS), get_context("fork"), deaf)
    try:
        return list(pool.map(judge, jobs, chunksize=4))
    finally:
        pool.shutdown(cancel_futures=True)


def _lines(sweep: Sweep, most: int | None) -> Iterator[str]:
    yield summary(sweep)
    for header, rows, _ in tables(sweep):
        yield from ("", *aligned([header, *rows[:most]]))
        if rest := rows[len(rows[:most]) :]:
            yield f"--all shows {len(rest):,} more, {sum(bool(r[-1]) for r in rest):,} with notes."
    if sentences := " ".join(remarks(sweep)):
        yield from ("", *wrapped(sentences))


def _as_json(sweep: Sweep) -> dict[str, Any]:
    runs = [
        {
            "path": trial.path,
            "config": trial.config,
            "best": trial.best and trial.best.value,
            "last": None if trial.last is None else strict(trial.last),
            "ending": trial.ending,
            "findings": [finding.to_dict() for finding in trial.findings],
        }
        for trial in sweep.trials
    ]
    groups = [
        {
            "config": group.config,
            "runs": [trial.path for trial in group.trials],
            "mean": group.mean,
            "stderr": group.stderr,
            "verdict": group.verdict,
            "left_out": [trial.path for trial in group.left_out],
        }
        for group in sweep.groups
    ]
    return {"runs": runs, "groups": groups, "key": sweep.key or None}

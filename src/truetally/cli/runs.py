"""`truetally runs`: a sweep as one ranked table, with each setting's mean over its seeds."""

import argparse
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from truetally.analysis.checks import findings_in
from truetally.analysis.curves import Curves
from truetally.analysis.finding import counted
from truetally.analysis.ranking import remarks, summary, tables
from truetally.analysis.sweep import Sweep, ranked, trial_of
from truetally.cli.reading import add_key_names, add_ranking, aligned, say, strict, wrapped
from truetally.errors import InputError, warn
from truetally.importers.sweeps import Search

_MOST_ROWS = 40
_MOST_NAMED = 3


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("paths", metavar="DIR", nargs="+", type=Path, help="a folder of runs, a run, or a log")
    add_ranking(parser)
    add("--all", action="store_true", help=f"print every row, and not the first {_MOST_ROWS}")
    add("--json", action="store_true", help="print the runs and the groups as JSON")
    add_key_names(parser)


def run(args: argparse.Namespace) -> int:
    search, trials = Search(args.step, args.loss), {}
    skipped = search.skipped
    for folder in args.paths:
        for path, found in search.runs(folder):
            curves, source = Curves(found), found.source
            # Two paths may lead to one log.
            log = source.path and source.path.resolve(), source.index
            trials[log] = trial_of(path, curves, findings_in(curves), args.key)
    if not trials:
        why = f": {skipped[0]}" if skipped else ""
        raise InputError(f"found no run in {', '.join(map(str, args.paths))}{why}")
    for error in skipped[:_MOST_NAMED]:
        warn(f"not ranked: {str(error).partition('. The known formats')[0]}")
    if more := len(skipped[_MOST_NAMED:]):
        warn(f"not ranked: {counted(more, 'more file')} that could not be read")
    sweep = ranked(list(trials.values()), args.key, args.mode)
    if args.json:
        print(json.dumps(_as_json(sweep), indent=2, allow_nan=False))
    else:
        say(*_lines(sweep, None if args.all else _MOST_ROWS))
    return 0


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

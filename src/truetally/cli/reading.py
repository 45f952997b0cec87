"""What the commands that read a run share: their arguments, and how they print and write."""

import argparse
import fnmatch
import math
import os
import re
import shutil
import sys
import textwrap
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from truetally.analysis.finding import Finding, counted, listed
from truetally.errors import InputError, printable, printable_on
from truetally.importers import read, read_all
from truetally.runlog import Run
from truetally.runlog.writer import FILE_NAME
from truetally.states import Undefined

ALARM = 1
WHAT_A_RUN_IS = "a run's folder or log: truetally's, another trainer's, or what a loop printed"


def add_run(parser: argparse.ArgumentParser, *, several: bool = False) -> None:
    parser.add_argument("path", metavar="RUN", nargs="+" if several else None, help=WHAT_A_RUN_IS)
    parser.add_argument(
        "--run",
        metavar="N",
        help="which run, if the log holds several: its name, or its number from 0 for the oldest "
        "(default: the latest, or each if they have names)",
    )
    add_key_names(parser)


def add_key_names(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--step", metavar="KEY", help="the step's key, where another tool's log leaves that open")
    add("--loss", metavar="KEY", help="the key to judge as the training loss")


def add_ranking(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--key", help="rank runs by this key's best figure (default: the validation loss)")
    add("--mode", choices=("min", "max"), help="which way is better, if the key does not say")


def read_runs(path: str, args: argparse.Namespace, choice: str | None) -> list[Run]:
    """Return the chosen run, and by default the latest, or each if the log names them."""
    return with_earlier_runs(path, args, choice)[0]


def with_earlier_runs(
    path: str, args: argparse.Namespace, choice: str | None
) -> tuple[list[Run], list[Run]]:
    """Return those runs, and the ones in another tool's log that the default passes over."""
    if choice is None and (
        os.path.basename(path) == FILE_NAME or os.path.isfile(Path(path, FILE_NAME))
    ):
        choice = "-1"  # our own runs have no names, and `read` warns if they overlap
    if choice is not None and re.fullmatch(r"[-+]?[0-9]{1,9}", choice):
        return [read(path, run=int(choice), step=args.step, loss=args.loss)], []
    runs = read_all(path, step=args.step, loss=args.loss)
    named = {run.source.name: run for run in runs if run.source.name}
    if choice is None:
        return (list(named.values()), []) if len(named) > 1 else (runs[-1:], runs[:-1])
    if choice not in named:
        raise InputError(f"{path} has no run named {choice!r}: {_choices(runs)}")
    return [named[choice]], []


def read_one(path: str, args: argparse.Namespace, choice: str | None) -> Run:
    """Return the chosen run, for a command that can do nothing with several."""
    run, *others = read_runs(path, args, choice)
    if others:
        raise InputError(
            f"{path} holds several runs; choose with --run: {_choices([run, *others])}"
        )
    return run


def _choices(runs: Sequence[Run]) -> str:
    names = [f"{run.source.index} ({run.source.name})" for run in runs if run.source.name]
    return f"its runs are {listed(names, most=12) if names else f'0 to {len(runs) - 1}'}"


def describe(run: Run) -> str:
    """Say in one line what was read."""
    source, unit = run.source, run.source.step_unit
    parts = [f"{source.format} log", counted(len(run), "window" if run.exact else f"logged {unit}")]
    if len(run):
        parts.append(f"{unit}s {run[0].step:,} to {run[-1].step:,}")
    if source.runs > 1:
        name = f", {source.name}" if source.name else ""
        parts.append(f"run {source.index} of 0 to {source.runs - 1}{name} (see --run)")
    return f"{source.path}: {', '.join(parts)}"


def wrapped(text: str, indent: str = "") -> list[str]:
    """Break a text into lines only for a terminal, so that grep finds it whole."""
    width = min(shutil.get_terminal_size().columns, 100) if sys.stdout.isatty() else sys.maxsize
    return textwrap.wrap(printable(text), width, initial_indent=indent, subsequent_indent=indent)


def paragraph(finding: Finding, run: Run) -> list[str]:
    """Lay a finding out in lines."""
    heading = f"{finding.severity}: {finding.kind} at {run.source.step_unit} {finding.step:,}"
    return [heading, *wrapped(finding.evidence, "  "), *wrapped(finding.advice, "  ")]


def aligned(rows: Sequence[Sequence[str]]) -> list[str]:
    """Set the first and last columns to the left, and those between to the right."""
    cells = [list(map(printable, row)) for row in rows]
    widths = [min(60, max(map(len, column))) for column in zip(*cells, strict=True)]
    return [
        "  ".join([name.ljust(widths[0]), *map(str.rjust, figures, widths[1:]), end]).rstrip()
        for name, *figures, end in cells
    ]


def matching(keys: Iterable[str], patterns: Sequence[str]) -> list[str]:
    """Return the keys that `--keys` asks for."""
    return [k for k in keys if any(k == p or fnmatch.fnmatchcase(k, p) for p in patterns)]


def strict(value: float) -> Any:
    """Spell a figure for JSON, as `export` does."""
    if isinstance(value, Undefined):
        return None
    return value if isinstance(value, int) or math.isfinite(value) else {"float": str(value)}


def say(*lines: str) -> None:
    """Print lines so that they can neither steer the terminal nor fail to be encoded."""
    for line in lines:
        print(printable_on(sys.stdout, line), flush=True)


def refuse_to_overwrite(output: Path, runs: Iterable[Run]) -> None:
    """Raise if `output` is the log that one of the runs was read from."""
    for run in runs:
        log = run.source.path
        if log is not None and os.path.exists(output) and output.samefile(log):
            raise InputError(f"{output} is the log itself; name another file to write")

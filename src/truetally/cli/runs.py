"""What the commands that read a run share: their arguments, and how they print and write."""

import argparse
import os
import sys
from collections.abc import Iterable
from pathlib import Path

from truetally.analysis.finding import counted
from truetally.errors import InputError, printable_on
from truetally.runlog import Run


def add_run(parser: argparse.ArgumentParser, *, several: bool = False) -> None:
    parser.add_argument(
        "path",
        metavar="RUN",
        nargs="+" if several else None,
        help="a run's folder or log: truetally's, fairseq's, Hugging Face's, Lightning's, "
        "Megatron's, Transformer Engine's or TensorBoard's",
    )
    parser.add_argument(
        "--run",
        type=int,
        default=-1,
        metavar="N",
        help="which run, if the log holds several; 0 is the oldest (default: the latest)",
    )


def describe(run: Run) -> str:
    """Say in one line what was read."""
    source = run.source
    parts = [f"{source.format} log", counted(len(run), "window" if run.exact else "logged step")]
    if len(run):
        parts.append(f"steps {run[0].step:,} to {run[-1].step:,}")
    if source.runs > 1:
        parts.append(f"run {source.index} of 0 to {source.runs - 1} (see --run)")
    return f"{source.path}: {', '.join(parts)}"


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

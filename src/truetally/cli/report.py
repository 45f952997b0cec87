"""`truetally report`: write one or several runs as one HTML page."""

import argparse
from pathlib import Path

from truetally.analysis import write_report
from truetally.cli.runs import add_run, refuse_to_overwrite, say
from truetally.runlog import read


def configure(parser: argparse.ArgumentParser) -> None:
    add_run(parser, several=True)
    add = parser.add_argument
    add("-o", "--output", type=Path, default="report.html", metavar="FILE", help="(%(default)s)")


def run(args: argparse.Namespace) -> int:
    runs = [read(path, run=args.run) for path in args.path]
    refuse_to_overwrite(args.output, runs)
    say(f"Wrote {write_report(runs, args.output)}")
    return 0

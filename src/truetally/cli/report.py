"""`truetally report`: write one or several runs as one HTML page."""

import argparse
from pathlib import Path

from truetally.analysis import write_report
from truetally.cli.reading import add_ranking, add_run, read_runs, refuse_to_overwrite, say


def configure(parser: argparse.ArgumentParser) -> None:
    add_run(parser, several=True)
    add_ranking(parser)
    add = parser.add_argument
    add("-o", "--output", type=Path, default="report.html", metavar="FILE", help="(%(default)s)")


def run(args: argparse.Namespace) -> int:
    runs = [run for path in args.path for run in read_runs(path, args, args.run)]
    refuse_to_overwrite(args.output, runs)
    say(f"Wrote {write_report(runs, args.output, key=args.key, mode=args.mode)}")
    return 0

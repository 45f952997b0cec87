"""`truetally export`: write a run as CSV or JSON lines."""

import argparse
import io
import sys
from pathlib import Path

from truetally.cli.reading import add_run, read_one, refuse_to_overwrite
from truetally.errors import InputError
from truetally.runlog import table

WRITERS = {"csv": table.write_csv, "jsonl": table.write_jsonl}


def configure(parser: argparse.ArgumentParser) -> None:
    add_run(parser)
    add = parser.add_argument
    add("--format", choices=WRITERS, help="default: jsonl if the output's name says so, else csv")
    add("-o", "--output", type=Path, metavar="FILE", help="default: standard output")


def run(args: argparse.Namespace) -> int:
    reports = read_one(args.path, args, args.run)
    output = None if args.output == Path("-") else args.output
    named_jsonl = output is not None and output.suffix in (".jsonl", ".ndjson")
    write = WRITERS[args.format or ("jsonl" if named_jsonl else "csv")]
    if output is None:
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(encoding="utf-8")
        write(reports, sys.stdout)
        return 0
    refuse_to_overwrite(output, [reports])
    try:
        output.parent.mkdir(parents=True, exist_ok=True)
        with output.open("w", encoding="utf-8", newline="") as file:
            write(reports, file)
    except OSError as error:
        raise InputError(f"cannot write {output}: {error.strerror}") from None
    return 0

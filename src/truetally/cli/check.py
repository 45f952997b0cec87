"""`truetally check`: say what went wrong in a run, and exit with 1 if anything did."""

import argparse
import json
import shutil
import sys
import textwrap

from truetally.analysis import Finding
from truetally.analysis.checks import findings_in, verdict
from truetally.analysis.curves import Curves
from truetally.cli.runs import add_run, describe, say
from truetally.errors import printable
from truetally.runlog import read

ALARM = 1


def configure(parser: argparse.ArgumentParser) -> None:
    add_run(parser)
    parser.add_argument("--json", action="store_true", help="print the findings as JSON")
    parser.epilog = "The exit status is 1 if there is a warning or an error, and otherwise 0."


def run(args: argparse.Namespace) -> int:
    curves = Curves(read(args.path, run=args.run))
    findings = findings_in(curves)
    if args.json:
        print(json.dumps({"findings": [finding.to_dict() for finding in findings]}, indent=2))
    else:
        say(describe(curves.run), "")
        for finding in findings:
            say(*paragraph(finding), "")
        say(f"{verdict(curves, findings)}.")
    return ALARM if any(finding.is_alarm for finding in findings) else 0


def paragraph(finding: Finding) -> list[str]:
    """Lay a finding out in lines. They are wrapped only for a terminal, so that grep finds them."""
    width = min(shutil.get_terminal_size().columns, 100) if sys.stdout.isatty() else sys.maxsize
    lines = [f"{finding.severity}: {finding.kind} at step {finding.step:,}"]
    for text in (finding.evidence, finding.advice):
        lines += textwrap.wrap(printable(text), width, initial_indent="  ", subsequent_indent="  ")
    return lines

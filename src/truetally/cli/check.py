"""`truetally check`: say what went wrong in a run, and exit with 1 if anything did."""

import argparse
import json
from collections.abc import Sequence
from typing import Any

from truetally.analysis import Finding
from truetally.analysis.checks import check, findings_in
from truetally.analysis.checks.coverage import judged, keys_judged
from truetally.analysis.curves import Curves
from truetally.analysis.finding import SEVERITIES, listed
from truetally.analysis.verdict import reservation, verdict
from truetally.cli.reading import (
    ALARM,
    add_run,
    describe,
    paragraph,
    say,
    with_earlier_runs,
    wrapped,
)
from truetally.redaction import redacted
from truetally.runlog import Run

_MOST = 50  # earlier runs that are looked at

Judged = tuple[Curves, list[Finding]]


def configure(parser: argparse.ArgumentParser) -> None:
    add_run(parser)
    parser.add_argument("--json", action="store_true", help="print the findings as JSON")
    parser.epilog = "The exit status is 1 if there is a warning or an error, and otherwise 0."


def run(args: argparse.Namespace) -> int:
    chosen, earlier = with_earlier_runs(args.path, args, args.run)
    runs = [(curves, findings_in(curves)) for curves in map(Curves, chosen)]
    alarmed = [curves for curves, findings in runs if any(f.is_alarm for f in findings)]
    if args.json:
        print(json.dumps(_as_json(runs), indent=2))
        return ALARM if alarmed else 0
    for curves, findings in runs:
        say(describe(curves.run), *wrapped(f"{judged(curves)}{_of_earlier(earlier)}"), "")
        for finding in findings:
            say(*paragraph(finding, curves.run), "")
        say(
            *wrapped(f"{verdict(curves, findings)}. {reservation(curves)}"), *[""] * (len(runs) > 1)
        )
    if len(runs) > 1:
        names = [str(curves.run.source.name) for curves in alarmed]
        which = f": {listed(names, most=12)}" if names else ""
        say(*wrapped(f"{len(names):,} of {len(runs):,} runs have warnings or errors{which}."))
    return ALARM if alarmed else 0


def _of_earlier(runs: Sequence[Run]) -> str:
    """The last run may be a short trial, after the one that matters."""
    found = {run.source.index: {f.kind for f in check(run) if f.is_alarm} for run in runs[-_MOST:]}
    told = [f"{index} ({', '.join(sorted(kinds))})" for index, kinds in found.items() if kinds]
    return f" Earlier runs with alarms, which --run shows: {listed(told, most=6)}." if told else ""


def _as_json(runs: Sequence[Judged]) -> dict[str, Any]:
    if len(runs) == 1:
        return {"findings": [finding.to_dict() for finding in runs[0][1]]} | _seen(*runs[0])
    named = [f.to_dict() | {"run": curves.run.source.name} for curves, found in runs for f in found]
    return {
        "findings": sorted(named, key=lambda finding: SEVERITIES.index(finding["severity"])),
        "runs": [curves.run.source.name for curves, _ in runs],
        "verdicts": {curves.run.source.name: _seen(curves, found) for curves, found in runs},
    }


def _seen(curves: Curves, findings: Sequence[Finding]) -> dict[str, Any]:
    unused = curves.run.unused
    lines = unused and {"count": unused.count, "line": unused.line, "text": redacted(unused.text)}
    return {"verdict": verdict(curves, findings), "judged": keys_judged(curves), "unused": lines}

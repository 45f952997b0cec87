"""`truetally show`: a run's summary, the exact figures of a span, or a live view."""

import argparse
import math
import os
import sys
import time
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from truetally.analysis.checks import findings_in
from truetally.analysis.curves import Curves
from truetally.analysis.finding import counted
from truetally.analysis.record import record_of
from truetally.analysis.summary import (
    best_of,
    figure_text,
    in_reading_order,
    is_headline,
    large_errors,
    sparkline,
)
from truetally.analysis.verdict import reservation, verdict
from truetally.cli.reading import (
    add_run,
    aligned,
    describe,
    matching,
    paragraph,
    read_one,
    read_runs,
    say,
)
from truetally.errors import InputError, TallyWarning
from truetally.report import Report
from truetally.runlog import Run
from truetally.states import Undefined
from truetally.states.arithmetic import as_float

SPARK_WIDTH = 24
POLL_SECONDS = 0.5
MOST_SETTINGS, LONGEST_SETTING = 12, 40


def configure(parser: argparse.ArgumentParser) -> None:
    add_run(parser)
    add = parser.add_argument
    add("--from", dest="start", type=int, metavar="STEP", help="merge the windows after this step")
    add("--to", dest="stop", type=int, metavar="STEP", help="merge the windows up to this step")
    add("--keys", nargs="+", metavar="PATTERN", help="only these keys, such as 'valid/*'")
    add("--all", action="store_true", help="every setting, minor reading and tensor statistic")
    add("-f", "--follow", action="store_true", help="go on printing a live run's new windows")


def run(args: argparse.Namespace) -> int:
    is_span = args.start is not None or args.stop is not None
    if is_span and args.follow:
        raise InputError("--follow goes with neither --from nor --to")
    if args.follow:
        curves = Curves(read_one(args.path, args, args.run))
        say(*_summary(curves, _chosen(curves, args), args))
        _follow(curves, args)
    runs = [Curves(found) for found in read_runs(args.path, args, args.run)]
    chosen = [_chosen(curves, args) for curves in runs]
    if args.keys and not any(chosen):
        raise InputError(f"no key matches {' or '.join(args.keys)}; --all lists every key")
    for curves, keys in zip(runs, chosen, strict=True):
        if curves is not runs[0]:
            say("")
        if is_span:
            say(*_span(curves.run, keys, args.start, args.stop))
        else:
            say(*_summary(curves, keys, args))
    return 0


def _chosen(curves: Curves, args: argparse.Namespace) -> list[str]:
    keys = in_reading_order(curves)
    if args.keys:
        asked = matching(keys, args.keys)
        return list(dict.fromkeys(asked + large_errors(curves, asked)))
    return keys if args.all else [key for key in keys if is_headline(curves, key)] or keys


def _summary(curves: Curves, keys: Sequence[str], args: argparse.Namespace) -> list[str]:
    reports, narrowed, whole = curves.run, bool(args.keys), args.all
    total = reports.total() if reports.exact else None
    rows = [
        [
            "key",
            "last",
            "best",
            f"at {reports.source.step_unit}",
            *(["whole run"] * reports.exact),
            "",
        ]
    ]
    errors = {f"{key}/stderr" for key in keys}  # each stands beside its figure
    for key in (key for key in keys if key not in errors):
        best, unit, curve = best_of(curves, key), reports.units.get(key), curves[key]
        row = [f"{key} ({unit})" if unit else key, _figure(reports[curve.windows[-1]], key), "", ""]
        if best:
            window = curve.windows[curve.steps.searchsorted(best.step)]
            row[2:] = figure_text(best.value) + _error(reports[window], key), f"{best.step:,}"
        if total is not None:
            row.append(_figure(total, key) if key in total else "")
        rows.append([*row, sparkline(curve, SPARK_WIDTH, ascii_only=_is_ascii_only())])
    lines = [
        describe(reports),
        *_record(reports, whole=whole),
        "",
        *([*aligned(rows), ""] if keys else []),
    ]
    if len(curves) > len(keys) and not narrowed:
        lines.append(f"--all shows {counted(len(curves) - len(keys), 'more key')}.")
    if missing := sum(gap.windows for gap in reports.gaps):
        lines.append(f"The whole-run figures lack {counted(missing, 'window')} not in the log.")
    if reports.steps_back:
        lines.append("The step counter starts again; `at step` counts on instead.")
    if not reports.exact:
        lines.append("Values are as printed. Without their weights there are no whole-run figures.")
    findings = findings_in(curves)
    ending = verdict(curves, findings) + ("; see `truetally check`." if findings else ".")
    return [*lines, f"{ending} {reservation(curves)}".rstrip()]


def _record(run: Run, *, whole: bool) -> list[str]:
    rows = record_of(run)
    longest = sys.maxsize if whole else LONGEST_SETTING
    settings = [f"{key}={_cut(str(value), longest)}" for key, value in run.config.items()]
    if more := 0 if whole else max(0, len(settings) - MOST_SETTINGS):
        settings[MOST_SETTINGS:] = [f"and {more:,} more (see --all)"]
    rows += [("settings", ", ".join(settings))] * bool(settings)
    return [f"  {label:9}{text}" for label, text in rows]


def _cut(text: str, longest: int) -> str:
    return text[:longest] + "..." * (len(text) > longest)


def _figure(report: Report, key: str) -> str:
    return figure_text(report[key]) + _error(report, key)


def _error(report: Report, key: str) -> str:
    error = as_float(report.get(f"{key}/stderr", math.nan))
    return f" {'+-' if _is_ascii_only() else '±'} {error:#.2g}" if error == error else ""


def _is_ascii_only() -> bool:
    return "utf" not in (sys.stdout.encoding or "utf").lower()


def _span(reports: Run, keys: Sequence[str], start: int | None, stop: int | None) -> list[str]:
    total = reports.total(start, stop)
    steps = [r.step for r in reports if start is None or start < r.step]
    steps = [step for step in steps if stop is None or step <= stop]
    if not steps:
        raise InputError(f"no window closes after --from and up to --to. {describe(reports)}")
    heading = (
        f"{counted(len(steps), 'window')}, closed at steps {steps[0]:,} to {steps[-1]:,}, "
        f"in {total.seconds:,.1f} s, merged exactly:"
    )
    rows = [[key, *_in_full(total[key])] for key in keys if key in total]
    return [describe(reports), heading, "", *aligned(rows)]


def _in_full(value: float) -> tuple[str, str]:
    if isinstance(value, int) and value.bit_length() > 1023:
        return hex(value), ""
    return str(value), value.reason if isinstance(value, Undefined) else ""


def _follow(curves: Curves, args: argparse.Namespace) -> NoReturn:
    told = {(f.kind, f.key, f.severity) for f in findings_in(curves)}
    stamp, pause = None, POLL_SECONDS
    while True:
        time.sleep(pause)
        if stamp == (stamp := _stamp(curves.run.source.path)):
            continue
        began = time.monotonic()
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", TallyWarning)  # its last line may be half written
                latest = Curves(read_one(args.path, args, args.run))
        except InputError:
            continue  # it is being replaced
        keys = _chosen(latest, args)
        for report in _news(curves.run, latest.run):
            figures = [f"{key} {figure_text(report[key])}" for key in keys if key in report]
            say(" | ".join([f"step {report.step}", *figures]))
        for finding in findings_in(latest):
            if (finding.kind, finding.key, finding.severity) not in told:
                told.add((finding.kind, finding.key, finding.severity))
                say(*paragraph(finding, latest.run))
        # However long the log is, following it takes no more than a fifth of a core.
        curves, pause = latest, max(POLL_SECONDS, 4 * (time.monotonic() - began))


def _news(before: Run, now: Run) -> list[Report]:
    """Return the windows that were added, or that changed, as after a resume."""
    same = min(len(before), len(now))
    while same and not _alike(before[same - 1], now[same - 1]):
        same -= 1
    return now[same:]


def _alike(a: Report, b: Report) -> bool:
    return a.step == b.step and a == dict(b.items())


def _stamp(log: Path | None) -> object:
    """Return something that changes when the log does."""
    try:
        if log is None or log.parent.name.startswith("checkpoint-"):
            return int(time.monotonic() / 5)  # the next checkpoint brings a file of its own
        files = [*log.glob("*"), *log.glob("*/*")] if log.is_dir() else [log]
        return [(stat.st_size, stat.st_mtime_ns) for stat in map(os.stat, files)]
    except OSError:
        return None

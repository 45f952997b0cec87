"""`truetally run`: watch a training script that has not been changed."""

import argparse
import os
import re
import sys
import time
from contextlib import suppress
from pathlib import Path

from truetally.errors import InputError, printable_on

PAGE = "report.html"
_STOPPED = 1


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--out",
        type=Path,
        metavar="DIR",
        help="the folder for the run log and its page, the same on all nodes (default: a new one "
        "in truetally-runs)",
    )
    add(
        "--stall-after",
        type=_seconds,
        default=300.0,
        metavar="SECONDS",
        help="say where each rank is after so long without progress (default: 300)",
    )
    add("--stop", action="store_true", help="end the job at an error or a stall, with status 1")
    add("command", nargs=argparse.REMAINDER, metavar="-- COMMAND", help="such as python train.py")
    parser.epilog = "The output and the exit status are the command's own."


def run(args: argparse.Namespace) -> int:
    command = args.command[args.command[:1] == ["--"] :]
    if not command:
        raise InputError("name the command to watch, as in `truetally run -- python train.py`")
    if os.name != "posix":
        raise InputError("truetally run needs Linux or macOS")
    from truetally.launcher.child import end_as
    from truetally.launcher.launch import launch

    out = args.out or _new_folder(command)
    outcome = launch(command, out, args.stall_after, args.stop, _tell)
    try:
        if outcome.runs:
            _conclude(out, outcome.runs)
    except (Exception, KeyboardInterrupt) as error:  # the status stays the command's
        _tell(f"there is no verdict, after {error!r}; try `truetally check {out}`")
    return _STOPPED if outcome.was_stopped else end_as(outcome.status)


def _conclude(out: Path, count: int) -> None:
    from truetally.analysis import write_report
    from truetally.analysis.checks import findings_in
    from truetally.analysis.checks.coverage import judged
    from truetally.analysis.curves import Curves
    from truetally.analysis.verdict import verdict
    from truetally.cli.reading import describe, paragraph
    from truetally.importers import read_all
    from truetally.runlog.writer import FILE_NAME

    runs = list(read_all(out / FILE_NAME))[-count:]
    for curves in map(Curves, runs):
        findings = findings_in(curves)
        _say("", f"truetally: {describe(curves.run)}", judged(curves))
        for finding in findings:
            _say(*paragraph(finding, curves.run))
        _tell(f"{verdict(curves, findings)}.")
    if logged := [run for run in runs if len(run)]:
        _tell(f"the page is {write_report(logged, out / PAGE)}")


def _new_folder(command: list[str]) -> Path:
    """The tasks of a Slurm job come to the same name, and so to one log."""
    script = next(
        (Path(word).stem for word in command if re.fullmatch(r"[\w./-]+\.(py|sh)", word)), "run"
    )
    when = os.environ.get("SLURM_JOB_ID") or f"{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}"
    return Path("truetally-runs", f"{script}-{when}")


def _seconds(text: str) -> float:
    with suppress(ValueError):
        if float(text) > 0:
            return float(text)
    raise argparse.ArgumentTypeError(f"{text!r} is not a number of seconds above 0")


def _tell(text: str) -> None:
    _say(f"truetally: {text}")


def _say(*lines: str) -> None:
    """Standard output is the command's alone, and nobody may be left to read standard error."""
    with suppress(OSError):
        for line in lines if sys.stderr else ():
            os.write(2, f"{printable_on(sys.stderr, line)}\n".encode(sys.stderr.encoding))

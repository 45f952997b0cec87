"""Reads `tally.jsonl`, following resumes to the windows that still stand."""

import json
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from truetally.errors import InputError, warn
from truetally.report import Report, codec
from truetally.runlog.run import Run
from truetally.runlog.writer import FILE_NAME, FORMAT
from truetally.states.codec import decode_value

Windows = dict[int, Report]


def read(path: str | os.PathLike[str], *, run: int = -1) -> Run:
    """Read a run folder or its log. `run` picks among the runs that it holds, oldest first."""
    file = Path(path) / FILE_NAME if Path(path).is_dir() else Path(path)
    try:
        with file.open(encoding="utf-8-sig", errors="replace", newline="\n") as lines:
            runs = _runs(lines, file) or [{}]
    except OSError as error:
        raise InputError(f"cannot read {file}: {error.strerror}") from None
    if not -len(runs) <= run < len(runs):
        raise InputError(f"{file} has no run {run}: its runs are 0 to {len(runs) - 1}")
    return Run(runs[run].values())


def _runs(lines: Iterable[str], file: Path) -> list[Windows]:
    branches: dict[str, Windows] = {}
    run_of: dict[str, str] = {}
    runs: dict[str, Windows] = {}
    damaged = []
    for number, line in enumerate(lines, start=1):
        if not line.strip():
            continue
        try:
            record = json.loads(line)
            branch = record["branch"] if "truetally" not in record else _branch(record, file)
            if "truetally" in record:
                run_of[branch] = record["run"]
                branches[branch] = _inherited(record, branches, runs)
                continue
            windows = branches.setdefault(branch, {})
            windows[int(record["window"])] = _report(record)
            # The run that was written to last comes last.
            run = run_of.get(branch, branch)
            runs.pop(run, None)
            runs[run] = windows
        except InputError:
            raise
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
            damaged.append(number)
    if damaged and not branches:
        raise InputError(f"{file} is not a truetally run log")
    if damaged:
        warn(f"{file}: skipped {len(damaged)} damaged line(s), the first at line {damaged[0]}")
    return list(runs.values())


def _branch(header: dict[str, Any], file: Path) -> Any:
    if header["truetally"] > FORMAT:
        raise InputError(
            f"{file} has log format {header['truetally']}, and this truetally reads up to "
            f"{FORMAT}; upgrade truetally"
        )
    return header["branch"]


def _inherited(
    header: dict[str, Any], branches: dict[str, Windows], runs: dict[str, Windows]
) -> Windows:
    parent = branches.get(header.get("resumes", ""), runs.get(header["run"], {}))
    return {number: report for number, report in parent.items() if number <= header.get("after", 0)}


def _report(record: dict[str, Any]) -> Report:
    merged = codec.decode(record)
    values = {key: decode_value(value) for key, value in record["values"].items()}
    return Report(merged.states, step=int(merged.step), elapsed=merged.elapsed, values=values)

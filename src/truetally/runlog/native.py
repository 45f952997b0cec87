"""Parses `tally.jsonl`, following resumes to the windows that still stand."""

import json
import math
from dataclasses import dataclass, field
from typing import Any

from truetally.errors import InputError
from truetally.report import Report
from truetally.runlog.lines import Lines, is_chatter, plain
from truetally.runlog.run import Attempt, Restart
from truetally.runlog.windows import Keys, StoredWindow
from truetally.runlog.writer import FORMAT
from truetally.states.codec import decode_value

_PLAIN_NUMBERS = {int, float}
_AFTER_THE_VALUES = '},"elapsed":{"seconds"'
_MALFORMED = (ValueError, KeyError, TypeError, AttributeError, OverflowError, RecursionError)


@dataclass
class _Branch:
    run: str
    parent: "_Branch | None" = None
    after: int = 0
    resumed: bool = False
    windows: dict[int, Report] = field(default_factory=dict)

    def standing(self) -> list[Report]:
        """Return this branch's windows, and those of its ancestors that it builds on."""
        found: dict[int, Report] = {}
        branch: _Branch | None = self
        newest: float = math.inf
        while branch is not None:
            for number, report in branch.windows.items():
                if number <= newest:
                    found.setdefault(number, report)
            newest, branch = min(newest, branch.after), branch.parent
        return [found[number] for number in sorted(found)]


def recognises(line: str) -> bool:
    return '{"' in line and ('"truetally":' in line or ('"window":' in line and '"states"' in line))


def parse(lines: Lines) -> list[Attempt]:
    """Return the runs of a log, with the one that was written to last at the end."""
    log = _Log(lines)
    for line in lines:
        if not log.takes(line):
            line = plain(line)
            start = line.find('{"')
            if not (log.takes(line[start:]) if start >= 0 else is_chatter(line)):
                lines.skip()
    return [Attempt(head.standing(), log.restarts.get(run, [])) for run, head in log.heads.items()]


class _Log:
    def __init__(self, lines: Lines) -> None:
        self._file = lines.file
        self._branches: dict[str, _Branch] = {}
        self._shapes: dict[Keys, Keys] = {}
        self._steps: dict[tuple[str, int], int] = {}
        self._reached: dict[str, int] = {}
        self.heads: dict[str, _Branch] = {}
        self.restarts: dict[str, list[Restart]] = {}

    def takes(self, line: str) -> bool:
        """Add a header or a window. Return false if the line is neither."""
        try:
            record = json.loads(line)
            if "truetally" in record:
                self._open(record)
            else:
                self._add(record, line)
        except InputError:
            raise
        except _MALFORMED:
            return False
        return True

    def _open(self, header: dict[str, Any]) -> None:
        if header["truetally"] > FORMAT:
            raise InputError(
                f"{self._file} has log format {header['truetally']}, and this truetally reads up "
                f"to {FORMAT}; upgrade truetally"
            )
        run = str(header["run"])
        parent = self._branches.get(header.get("resumes", ""), self.heads.get(run))
        after = int(header.get("after", 0))
        self._branches[header["branch"]] = _Branch(run, parent, after, resumed=after > 0)

    def _add(self, record: dict[str, Any], line: str) -> None:
        number, name, report = int(record["window"]), record["branch"], self._window(record, line)
        branch = self._branches.get(name)
        if branch is None:  # its header is lost
            branch = self._branches[name] = _Branch(str(name))
        run = branch.run
        if branch.resumed and not branch.windows and run in self._reached:
            step = self._steps.get((run, branch.after), self._reached[run])
            self.restarts.setdefault(run, []).append(Restart(step, self._reached[run]))
        branch.windows[number] = report
        self._reached[run] = self._steps[run, number] = report.step
        self.heads.pop(run, None)
        self.heads[run] = branch

    def _window(self, record: dict[str, Any], line: str) -> StoredWindow:
        step, values = int(record["step"]), record["values"]
        seconds = float(record["elapsed"].get("seconds", 0))
        if step.bit_length() > 62 or not 0 <= seconds < math.inf:
            raise ValueError("no run has such a step or time")
        if type(record["states"]) is not dict:
            raise TypeError("the states are no object")
        keys, numbers = tuple(values), tuple(values.values())
        if not _PLAIN_NUMBERS.issuperset(map(type, numbers)):
            numbers = tuple(map(_figure, numbers))
        # The values are half of a line, and need not be kept twice.
        cut = line.find(_AFTER_THE_VALUES)
        text = "{" + line[cut + 2 :] if 0 <= cut < line.rfind('"states":{') else line
        return StoredWindow(step, self._shapes.setdefault(keys, keys), numbers, seconds, text)


def _figure(data: Any) -> float:
    value = decode_value(data)
    if not isinstance(value, int | float):
        raise TypeError("a figure is no number")
    return int(value) if isinstance(value, bool) else value

"""Parses `tally.jsonl`, following resumes to the windows that still stand."""

import json
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path
from typing import Any

from truetally import limits
from truetally.errors import InputError
from truetally.report import Report
from truetally.runlog.lines import Block, Damage, is_chatter, numbered, plain
from truetally.runlog.run import Attempt, Gap, Restart
from truetally.runlog.windows import MALFORMED, Keys, StoredWindow
from truetally.runlog.writer import FORMAT
from truetally.states.codec import decode_value

_PLAIN_NUMBERS = {int, float}
_AFTER_THE_VALUES = '},"elapsed":{"seconds"'
_FIELDS_AND_READINGS = 64  # more than a state of any built-in kind has


@dataclass(eq=False)
class _Branch:
    run: str
    parent: "_Branch | None" = None
    after: int = 0
    windows: dict[int, Report] = field(default_factory=dict)
    follows: "_Branch | None" = None  # the head of its run when it began
    restart: Restart | None = None

    def restarts(self) -> list[Restart]:
        """Return those of its run so far, superseded branches' too."""
        found = []
        branch: _Branch | None = self
        while branch is not None:
            found.append(branch.restart)
            branch = branch.follows
        return [restart for restart in reversed(found) if restart]

    def standing(self) -> dict[int, Report]:
        """Return this branch's windows, and those of its ancestors that it builds on, in order."""
        found: dict[int, Report] = {}
        branch: _Branch | None = self
        newest: float = math.inf
        while branch is not None:
            for number, report in branch.windows.items():
                if number <= newest:
                    found.setdefault(number, report)
            newest, branch = min(newest, branch.after), branch.parent
        return {number: found[number] for number in sorted(found)}


def recognises(line: str) -> bool:
    return '{"' in line and ('"truetally":' in line or ('"window":' in line and '"states"' in line))


def parse(blocks: Iterable[Block], damage: Damage) -> Sequence[Attempt]:
    """Return the runs of a log, with the one that was written to last at the end."""
    log = _Log(damage.file)
    for number, line in numbered(blocks):
        if _has_too_many_keys(line):
            damage.note(number, f"has more keys than the limit of {limits.WINDOW_KEYS:,}")
        elif not log.takes(line):
            line = plain(line)
            start = line.find('{"')
            if not (log.takes(line[start:]) if start >= 0 else is_chatter(line)):
                damage.note(number)
    return log


def _has_too_many_keys(line: str) -> bool:
    """Count in the text, which takes a hundredth of the time of parsing it."""
    if len(line) < limits.WINDOW_KEYS:
        return False
    states = line.count('":["') + line.count('": ["')
    return max(states, line.count('":') - _FIELDS_AND_READINGS * states) > limits.WINDOW_KEYS


class _Log(Sequence[Attempt]):
    """A run is put together only when it is asked for, as many may build on the same windows."""

    def __init__(self, file: Path) -> None:
        self._file = file
        self._branches: dict[str, _Branch] = {}
        self._shapes: dict[Keys, Keys] = {}
        self._steps: dict[tuple[str, int], int] = {}
        self._reached: dict[str, int] = {}
        self._heads: dict[str, _Branch] = {}
        self._latest: _Branch | None = None
        self._overlapping: set[str] = set()

    def __len__(self) -> int:
        return len(self._heads)

    def __getitem__(self, index: Any) -> Any:
        run, head = list(self._heads.items())[index]
        windows = head.standing()
        jumps = enumerate(pairwise([0, *windows]))
        gaps = [Gap(place, b - a - 1) for place, (a, b) in jumps if b > a + 1]
        overlaps = run in self._overlapping
        return Attempt(list(windows.values()), head.restarts(), gaps=gaps, overlaps=overlaps)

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
        except MALFORMED:
            return False
        return True

    def _open(self, header: dict[str, Any]) -> None:
        if header["truetally"] > FORMAT:
            raise InputError(
                f"{self._file} has log format {header['truetally']}, and this truetally reads up "
                f"to {FORMAT}; upgrade truetally"
            )
        run = str(header["run"])
        parent = self._branches.get(header.get("resumes", ""), self._heads.get(run))
        branch = _Branch(parent.run if parent else run, parent, int(header.get("after", 0)))
        self._branches.setdefault(header["branch"], branch)  # a header may be written twice

    def _add(self, record: dict[str, Any], line: str) -> None:
        number, name, report = int(record["window"]), record["branch"], self._window(record, line)
        if number.bit_length() > 62:
            raise ValueError("no run has so many windows")
        branch = self._branches.get(name)
        if branch is None:  # its header is lost
            branch = self._branches[name] = _Branch(str(name))
        if number not in branch.windows:  # as it is, if the line was written twice
            if branch is not self._latest:
                self._turn_to(branch, str(name))
            self._reached[branch.run] = self._steps[branch.run, number] = report.step
        branch.windows[number] = report

    def _turn_to(self, branch: _Branch, name: str) -> None:
        """Make a branch the head of its run, and that run the latest."""
        run = branch.run
        if not branch.windows:
            branch.follows = self._heads.get(run)
            if branch.after > 0 and run in self._reached:
                step = self._steps.get((run, branch.after), self._reached[run])
                branch.restart = Restart(step, self._reached[run])
        elif self._latest is not None:
            if self._heads[run] is not branch:
                # What seemed to resume it was a second Tally beside it, so each is a run.
                branch.run = f"{run}/{name}"
            self._overlapping |= {branch.run, self._latest.run}
        self._heads.pop(branch.run, None)
        self._heads[branch.run] = self._latest = branch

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

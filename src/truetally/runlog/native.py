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
from truetally.runlog.launches import Launch, failure_in
from truetally.runlog.lines import Block, Damage, is_chatter, numbered, plain
from truetally.runlog.run import Attempt, Failure, Gap, Restart
from truetally.runlog.windows import MALFORMED, Keys, StoredWindow
from truetally.runlog.writer import FORMAT
from truetally.states.codec import decode_value

_PLAIN_NUMBERS = {int, float}
_AFTER_THE_VALUES = '},"elapsed":{"seconds"'
_LAST_TIME = 1e11  # in the year 5138, and so still a date
_FIELDS_AND_READINGS = 64  # more than a state of any built-in kind has


@dataclass(eq=False)
class _Branch:
    run: str
    parent: "_Branch | None" = None
    after: int = 0
    windows: dict[int, Report] = field(default_factory=dict)
    follows: "_Branch | None" = None  # the head of its run when it began
    restart: Restart | None = None
    launch: Launch = field(default_factory=Launch)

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
        elif not log.takes(line, number):
            line = plain(line)
            start = line.find('{"')
            if not (log.takes(line[start:], number) if start >= 0 else is_chatter(line)):
                damage.note(number)
    log.close()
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
        self._unflushed: _Branch | None = None  # a launch since the last window
        # From ranks that failed before the first flush told them the branch, with the time.
        self._strays: list[tuple[float, Failure]] = []

    def __len__(self) -> int:
        return len(self._heads)

    def __getitem__(self, index: Any) -> Any:
        run, head = list(self._heads.items())[index]
        windows = head.standing()
        jumps = enumerate(pairwise([0, *windows]))
        gaps = [Gap(place, b - a - 1) for place, (a, b) in jumps if b > a + 1]
        overlaps = run in self._overlapping
        latest = self._unflushed or self._latest
        launch = (latest if latest and latest.run == run else head).launch
        ending = launch.ending(self._file, latest is not None and latest.launch is launch)
        return Attempt(
            list(windows.values()),
            head.restarts(),
            gaps=gaps,
            overlaps=overlaps,
            planned_steps=launch.planned_steps,
            finished=ending == "finished" or None,
            errors=launch.errors,
            config=launch.config,
            origin=launch.origin,
            ending=ending,
            noted=list(launch.findings.values()),
        )

    def close(self) -> None:
        """Make a last launch that never flushed the latest run. If it resumed one, it ends that."""
        last = self._unflushed
        if strays := [
            error for when, error in self._strays if not last or when > last.launch.began
        ]:
            last = self._unflushed = last or _Branch("")
            last.launch.errors[:0] = strays
        if last is not None:
            self._heads[last.run] = self._heads.pop(last.run, last)

    def takes(self, line: str, number: int) -> bool:
        """Add a header, a note or a window. Return false if the line is none of those."""
        try:
            record = json.loads(line)
            if "truetally" in record:
                self._open(record, number)
            else:
                self._add(record, line)
        except InputError:
            raise
        except MALFORMED:
            return False
        return True

    def _open(self, header: dict[str, Any], line: int) -> None:
        if header["truetally"] > FORMAT:
            raise InputError(
                f"{self._file} has log format {header['truetally']}, and this truetally reads up "
                f"to {FORMAT}; upgrade truetally"
            )
        if header["branch"] is None:
            self._strays.append((float(header["time"]), failure_in(header, line)))
            return
        run = str(header["run"])
        parent = self._branches.get(header.get("resumes", ""), self._heads.get(run))
        branch = _Branch(parent.run if parent else run, parent, int(header.get("after", 0)))
        branch = self._branches.setdefault(header["branch"], branch)  # it may be written twice
        branch.launch.take(header, line)
        if "figures" in header and branch.windows:
            window: Any = next(reversed(branch.windows.values()))
            figures = {str(key): _figure(value) for key, value in header["figures"].items()}
            window.amend(figures, self._shapes)
        if "origin" in header and not branch.windows:
            self._unflushed = branch

    def _add(self, record: dict[str, Any], line: str) -> None:
        number, name, report = int(record["window"]), record["branch"], self._window(record, line)
        if number.bit_length() > 62:
            raise ValueError("no run has so many windows")
        branch = self._branches.get(name)
        if branch is None:  # its header is lost
            branch = self._branches[name] = _Branch(str(name))
        if self._is_left_behind(branch, report):
            if branch.run not in self._heads:
                self._heads = {branch.run: branch} | self._heads
        elif number not in branch.windows:  # as it is, if the line was written twice
            if branch is not self._latest:
                self._turn_to(branch, str(name))
            self._reached[branch.run] = self._steps[branch.run, number] = report.step
        branch.windows[number], self._unflushed, self._strays = report, None, []
        if report.time is not None:
            launch = branch.launch
            launch.latest = report.time
            launch.longest_window = max(launch.longest_window, report.seconds)

    def _is_left_behind(self, branch: _Branch, report: Report) -> bool:
        """Say whether a window is what a Tally logs at its close, after a later one took over."""
        if self._latest is None or branch.launch.began >= self._latest.launch.began:
            return False
        if (last := next(reversed(branch.windows.values()), None)) is not None:
            return report.step == last.step
        return report.step == self._steps.get((branch.run, branch.after), 0)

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
        window = StoredWindow(step, self._shapes.setdefault(keys, keys), numbers, seconds, text)
        if type(when := record.get("time")) is float and 0 < when < _LAST_TIME:
            window.time = when
        return window


def _figure(data: Any) -> float:
    value = decode_value(data)
    if not isinstance(value, int | float):
        raise TypeError("a figure is no number")
    return int(value) if isinstance(value, bool) else value

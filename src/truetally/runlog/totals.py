"""Merges many windows. Stored states of the basic kinds are merged a column at a time."""

import json
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import reduce
from itertools import repeat
from typing import Any

from truetally.report import Report
from truetally.runlog.windows import MALFORMED, StoredWindow, states_of
from truetally.states import (
    Distribution,
    Elapsed,
    Last,
    Loss,
    Max,
    Mean,
    Min,
    Norm,
    Rate,
    State,
    Steps,
    Sum,
    Timer,
)
from truetally.states.arithmetic import add_up
from truetally.states.picks import Pick
from truetally.states.stacks import Stack, joined, pushed

_BY_COLUMN: dict[str, type[State]] = {
    cls.kind: cls
    for cls in (Mean, Loss, Norm, Sum, Rate, Min, Max, Last, Steps, Timer, Distribution)
}
_CARRIES = {"total": "carry", "weight": "weight_carry"}
_REDUCTIONS: dict[str, Any] = {"count": sum, "low": min, "high": max}
_NUMBERS = {int, float}
# A batch is parsed all at once, so these bound the memory that a total takes.
_BATCH_WINDOWS, _BATCH_CHARACTERS = 64, 4 << 20


def total_of(reports: Iterable[Report]) -> Report:
    """Return what `Report.then` would make of these windows, without keeping their states."""
    total = _Total()
    for batch in _batches(reports):
        total.add(batch)
    states = {name: joined(stack) for name, stack in total.stacks.items()}
    return Report(states, step=total.step, elapsed=total.elapsed)


def _batches(reports: Iterable[Report]) -> Iterator[list[Report]]:
    batch: list[Report] = []
    characters = 0
    for report in reports:
        batch.append(report)
        characters += len(_text_of(report))
        if len(batch) == _BATCH_WINDOWS or characters > _BATCH_CHARACTERS:
            yield batch
            batch, characters = [], 0
    if batch:
        yield batch


def _text_of(report: Report) -> str:
    return (report.text or "") if isinstance(report, StoredWindow) else ""


class _Total:
    def __init__(self) -> None:
        self.stacks: dict[str, Stack] = {}
        self.elapsed = Elapsed()
        self.step = 0

    def add(self, batch: list[Any]) -> None:
        self.step = batch[-1].step
        try:
            # In one call the parser makes each name once. A window without text fails it.
            records = json.loads(f"[{','.join(_text_of(window) or '?' for window in batch)}]")
            columns = defaultdict(list)
            for record in records:
                for name, stored in record["states"].items():
                    columns[name].append(stored)
            self.elapsed = _later(self.elapsed, batch, [record["elapsed"] for record in records])
        except MALFORMED:  # some window is damaged, or is not held as text
            for window in batch:
                states, elapsed = states_of(window)
                self.elapsed = self.elapsed.then(elapsed)
                for name, state in states.items():
                    self._then(name, state)
            return
        for name, column in columns.items():
            if (merged := _merged(column)) is not None:
                self._then(name, merged)
                continue
            for window, record in zip(batch, records, strict=True):
                if name in record["states"]:
                    self._then(name, window.decode_state(record["states"][name]))

    def _then(self, name: str, state: State) -> None:
        self.stacks[name] = pushed(self.stacks.get(name, ()), state)


def _merged(column: list[Any]) -> State | None:
    """Merge one key's stored states, unless a kind or a field needs the state's own `then`."""
    try:
        kinds, rows = zip(*column, strict=True)
        (kind,) = set(kinds)
        cls = _BY_COLUMN[kind]
        names = set().union(*rows)
        if not names.issubset(cls.field_names):
            return None

        fields: dict[str, Any] = {}
        for name in names.difference(_CARRIES.values()):
            if name in _CARRIES:
                carries = _numbers(cls, rows, _CARRIES[name]) if _CARRIES[name] in names else []
                fields[name], fields[_CARRIES[name]] = add_up(_numbers(cls, rows, name) + carries)
            else:
                fields[name] = _merged_field(cls, rows, name)
        return cls(**fields)
    except (*MALFORMED, ZeroDivisionError):
        return None


def _merged_field(cls: type[State], rows: Sequence[Any], name: str) -> Any:
    match name:
        case "value" | "finite" if issubclass(cls, Pick):
            return reduce(cls.pick, _numbers(cls, rows, name))
        case "count" | "low" | "high":
            return _REDUCTIONS[name](_numbers(cls, rows, name))
        case "phase":
            return max("", *(row.get(name, "") for row in rows))
        case "squares":  # within the windows, and between their means
            totals, weights = _numbers(cls, rows, "total"), _numbers(cls, rows, "weight")
            mean = math.fsum(totals) / sum(weights)
            between = [w * (t / w - mean) ** 2 for t, w in zip(totals, weights, strict=True)]
            return math.fsum(_numbers(cls, rows, name) + between)
        case "histogram":
            return {bucket: sum(counts) for bucket, counts in _by_key(rows, name).items()}
        case "ranks":
            ranks = _by_key(rows, name).items()
            return {rank: tuple(map(sum, zip(*pairs, strict=True))) for rank, pairs in ranks}
        case "discards" if not _by_key(rows, name):
            return {}
    raise KeyError(name)


def _numbers(cls: type[State], rows: Sequence[Any], name: str) -> list[float]:
    found: list[Any] = list(map(dict.get, rows, repeat(name), repeat(cls.field_defaults[name])))
    if not _NUMBERS.issuperset(map(type, found)):
        raise TypeError("a field is not a plain number")
    return found


def _by_key(rows: Sequence[Any], name: str) -> dict[Any, list[Any]]:
    """Gather the values of a stored dict under their keys."""
    found = defaultdict(list)
    for row in rows:
        for key, value in row[name]["dict"]:
            found[key].append(value)
    return found


def _later(elapsed: Elapsed, batch: list[Report], stored: list[Any]) -> Elapsed:
    """Add the batch's durations, in the order in which `Elapsed.then` would."""

    def by_phase(name: str) -> dict[str, float]:
        seconds: dict[str, float] = dict(getattr(elapsed, name))
        for fields in stored:
            for phase, spent in fields[name]["dict"] if name in fields else ():
                seconds[str(phase)] = seconds.get(str(phase), 0.0) + spent
        return seconds

    seconds = elapsed.seconds
    for window in batch:
        seconds += window.seconds
    return Elapsed(seconds, by_phase("phases"), by_phase("rank_seconds"))

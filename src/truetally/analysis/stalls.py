"""Says, from where each rank stands, which of them the others wait for."""

import linecache
import os
import re
import sysconfig
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from truetally.analysis.finding import Finding, duration, listed
from truetally.redaction import redacted

Frame = tuple[str, int, str]  # a file, a line and a function

_OURS = str(Path(__file__).parents[1]) + os.sep
_STANDARD = sysconfig.get_path("stdlib") + os.sep
_PACKAGES = re.compile(r".*[/\\](?:site|dist)-packages[/\\]")
_COLLECTIVE = re.compile(
    r"torch[/\\](distributed|autograd|nn[/\\]parallel)[/\\]|deepspeed[/\\]comm[/\\]"
    r"|truetally[/\\](distributed|recording)[/\\]"
)
_MOST_PLACES = 3
_PAUSES = 3  # times the longest pause so far


class Place(NamedTuple):
    """Where a rank stands. It `waits` inside a collective or a backward pass, if that shows.

    `collectives` is how many it has begun, which tells more under NCCL, where none blocks.
    """

    line: str
    waits: bool = False
    collectives: int | None = None


def is_a_stall(idle: float, stall_after: float, longest_pause: float) -> bool:
    """Say whether so many seconds without progress are to be reported."""
    return idle >= max(stall_after, _PAUSES * longest_pause)


def is_users(file: str) -> bool:
    """Say whether a file is of the program itself, and not of Python or a library."""
    return not (file.startswith((_OURS, _STANDARD, "<frozen")) or _PACKAGES.match(file))


def place_of(stack: Sequence[Frame], collectives: int | None = None) -> Place:
    """Return the innermost line of the user's own, for a stack with the outermost frame first.

    >>> place_of([("train.py", 7, "main"), (f"{_STANDARD}queue.py", 171, "get")]).line
    'train.py:7 in main'
    """
    called = [f for f in stack if _PACKAGES.match(f[0]) or not f[0].startswith((_STANDARD, "<fr"))]
    if not (called := called or list(stack)):
        return Place("no line of Python", False, collectives)
    file, number, function = own = next((f for f in called[::-1] if is_users(f[0])), called[-1])
    source = linecache.getline(file, number).strip()
    line = f"{file}:{number} in {function}" + f" (`{redacted(source, longest=100)}`)" * bool(source)
    waits = _COLLECTIVE.search(called[-1][0]) is not None
    if called[-1] is not own and not called[-1][0].startswith(_OURS):
        line += f", inside {called[-1][2]} of {_PACKAGES.sub('', called[-1][0])}"
    return Place(line, waits, collectives)


def stalled(places: Mapping[int, Place | None], seconds: float, step: int) -> Finding:
    """Return the finding for a run that stands still. A rank that gave no answer has `None`.

    >>> places = {0: Place("a.py:9", waits=True), 1: Place("a.py:5"), 2: Place("a.py:9", True)}
    >>> stalled(places, 300, 40).evidence
    'Nothing has been recorded for 5 min, after step 40. The others wait for rank 1, at a.py:5. \
Waiting: ranks 0 and 2, at a.py:9.'
    """
    evidence = f"Nothing has been recorded for {duration(seconds)}, after step {step:,}."
    late = _waited_for(places)
    if len(places) == 1:
        (place,) = places.values()
        evidence += f" The program is at {place.line}." if place else ""
    elif late:
        others = {rank: place for rank, place in places.items() if rank not in late}
        evidence += f" The others wait for {_told({rank: places[rank] for rank in late})}."
        evidence += f" Waiting: {_told(others)}."
    else:
        evidence += f" No rank is behind the others: {_told(places)}."
    advice = (
        "Look at what that line waits for: data, a disk, a lock, or a collective that not every "
        "rank calls. If it is only slow, raise stall_after."
    )
    return Finding("stalled", "step", step, "warning", evidence, advice)


def went_on(stall: Finding, seconds: float) -> Finding:
    """Return what becomes of that finding if the run goes on after so many seconds."""
    evidence = f"{stall.evidence} The run went on after {duration(seconds)}."
    return replace(stall, severity="info", evidence=evidence, advice="")


def _waited_for(places: Mapping[int, Place | None]) -> list[int]:
    known = {rank: place for rank, place in places.items() if place is not None}
    counts = [place.collectives for place in known.values() if place.collectives is not None]
    most = max(counts, default=None)
    outside = [rank for rank, place in known.items() if not place.waits]
    behind = [rank for rank, place in known.items() if place.collectives not in (None, most)]
    silent = [rank for rank in places if rank not in known]
    for late in (silent + [r for r in outside if r in behind], outside, behind):
        if 0 < len(late) < len(places):
            return sorted(late)
    return []


def _told(places: Mapping[int, Place | None]) -> str:
    lines: dict[str, list[str]] = {}
    for rank, place in sorted(places.items()):
        where = f"at {place.line}" if place else "without an answer (dead, frozen or still busy)"
        lines.setdefault(where, []).append(str(rank))
    parts = [f"rank{'s' * (len(r) > 1)} {listed(r, most=8)}, {where}" for where, r in lines.items()]
    return "; ".join(parts[:_MOST_PLACES] + ["and others"] * (len(parts) > _MOST_PLACES))

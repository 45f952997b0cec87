"""Notices when the Tallies that meet in an exchange are not each other's counterparts.

Tallies have no names, and pair up in the order of their first exchanges. Counterparts may differ in
anything, and a rank may have Tallies that no other has. So a difference proves nothing: the ranks
are refused only if each also has a Tally that is the other's better match.

A Tally's *marks* are hashes of its `run_dir`, of the calls that led to it, and of the line that
made it. Its *meeting* numbers its first exchange among those of the same ranks, and is 0 before it.
"""

import itertools
import os
import sys
import traceback
import zlib
from collections.abc import Sequence

Marks = tuple[int, ...]

# The meeting and the marks of each open Tally that a rank has on these ranks, the oldest first.
Tallies = tuple[tuple[int, Marks], ...]

# `(rank, meeting, tallies)`, for each rank that differs from the last. Only a first exchange lists
# the Tallies, and only where there are several.
Pairing = tuple[tuple[int, int, Tallies], ...]

_NO_MARK = 0


def marks_of(run_dir: object) -> Marks:
    """Return the marks of the Tally that is being made."""
    lines = [
        (os.path.basename(frame.f_code.co_filename), line)  # hosts may keep the code elsewhere
        for frame, line in traceback.walk_stack(sys._getframe())
        if frame.f_globals.get("__name__", "").partition(".")[0] != "truetally"
    ]
    folder = _NO_MARK if run_dir is None else _hash(os.path.normpath(str(run_dir)))
    return folder, _hash(lines), _hash(lines[:1])


def _hash(value: object) -> int:
    return zlib.crc32(ascii(value).encode()) + 1


def met_apart(pairing: Pairing) -> tuple[int, int] | None:
    """Return two ranks whose Tallies have other partners, as can happen on the training's group."""
    first, meeting, _ = pairing[0]
    return next(((first, rank) for rank, other, _ in pairing if other != meeting), None)


def crossed(pairing: Pairing) -> tuple[int, int] | None:
    """Return two ranks that have brought different Tallies to this first exchange."""
    several = [entry for entry in pairing if entry[2]]
    # All pairs would be too many for a large world.
    pairs = itertools.chain(zip(itertools.cycle(several[:1]), several), itertools.pairwise(several))
    for (rank, meeting, ours), (peer, _, theirs) in pairs:
        if _are_crossed(meeting, ours, theirs):
            return rank, peer
    return None


def _are_crossed(meeting: int, *sides: Sequence[tuple[int, Marks]]) -> bool:
    own, other = (dict(side)[meeting] for side in sides)
    for index, pair in enumerate(zip(own, other, strict=True)):
        ours, theirs = ({marks[index] for _, marks in side} for side in sides)
        # A mark counts only if both ranks have a Tally with it.
        common = {mark: mark for mark in (ours & theirs) - {_NO_MARK}}
        mark, others_mark = map(common.get, pair)
        if mark == others_mark:
            sides = tuple([t for t in side if common.get(t[1][index]) == mark] for side in sides)
        elif mark and others_mark:
            return True
    # The marks do not tell the remaining Tallies apart, so the order in which they were made must.
    orders = [[number for number, _ in side] for side in sides]
    older = [order[: order.index(meeting)] for order in orders]
    # Where one rank has more that are yet to meet, any of those may be its own business.
    if orders[0].count(0) == orders[1].count(0) and older[0].count(0) != older[1].count(0):
        return True
    paired = set(orders[0]) & set(orders[1]) - {0}
    return paired.intersection(older[0]) != paired.intersection(older[1])

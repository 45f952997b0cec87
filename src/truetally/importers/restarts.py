"""Finds out why a log's steps go backward: a restart, a rank that lags, or one damaged number.

A *process* is a stretch of training between two restarts.
"""

from typing import NamedTuple

import numpy as np

from truetally.importers.records import Flags, Floats, Ints

_FAR = 10  # strides


class Processes(NamedTuple):
    """The index of each process's first row, the rows that are `copies`, and the `odd` ones."""

    starts: list[int]
    copies: Flags
    odd: Flags


def processes(
    steps: Floats, losses: Floats, ranks: Floats, after_failure: Flags, *, is_printed_once: bool
) -> Processes:
    """Look at the training rows, in the order printed, of which a bar would have several alike."""
    found = Processes([0], np.zeros(len(steps), bool), _odd(steps))
    moves = np.diff(steps)
    rises, falls, repeats = (int(each.sum()) for each in (moves > 0, moves < 0, moves == 0))
    # Ranks would repeat later steps too, so these are runs that ended after their first row.
    again = np.flatnonzero(moves == 0) + 1
    is_relaunch = is_printed_once and rises > 1 and (steps[again] == steps.min()).all()
    relaunches = {i for i in again.tolist() if losses[i] != losses[i - 1]} if is_relaunch else set()
    repeats -= len(relaunches)
    # A table that was sorted by something else is one run.
    if not (falls or relaunches) or (falls > 2 and rises <= falls and repeats <= rises):
        return found
    # Ranks that print without their names, and out of turn. Else these are short runs.
    is_mixed = repeats + falls > max(1, rises // 4)
    is_mixed &= 2 * repeats >= rises or bool((steps[1:][moves < 0] > steps.min()).any())
    twins, has_copies = _twins(steps, losses), False
    recent: list[float] = []
    by_rank: dict[float, float] = {}
    for index, (step, rank) in enumerate(
        zip(steps.data, np.nan_to_num(ranks, nan=-1).data, strict=True)
    ):
        if index in relaunches and rank < 0:
            found.starts.append(index)
        elif recent and step < recent[-1]:
            # A seeded run repeats its figures too, which is the likelier just after a failure.
            start = found.starts[-1]
            is_copy = twins[index] >= start and (has_copies or not after_failure[index])
            if is_copy and not _is_seeded(steps, twins, start, index):
                found.copies[index], found.odd[index], has_copies = True, False, True
                continue
            if rank >= 0 and by_rank.get(rank, step) <= step and not after_failure[index]:
                found.copies[index], found.odd[index], by_rank[rank] = True, False, step
                continue
            if is_mixed and step in recent:
                found.odd[index] = False
                continue
            if found.odd[index]:
                continue
            found.starts.append(index)
            recent, by_rank = [], {}
        if not recent or (step > recent[-1] and not found.odd[index]):
            recent = [*recent[-2:], step]
        by_rank[rank] = step
    return found


def _is_seeded(steps: Floats, twins: Ints, start: int, index: int) -> bool:
    """Say whether a row repeats its process's first, and no more. A rank would repeat the rest."""
    if steps[index] != steps[start] or (twins[start + 1 : index + 2] >= start).sum() > 1:
        return False
    return not (steps[index + 1 : index + 2] > steps[index - 1]).any()


def _odd(steps: Floats) -> Flags:
    """Mark each row whose step is far from those around it, while they go on as before."""
    before, here, after = steps[:-2], steps[1:-1], steps[2:]
    gap = after - before
    is_far = ((here < before) & (after - here > 2 * gap)) | (here - after > _FAR * gap)
    return np.concatenate([[False], (gap > 0) & is_far, [False]])[: len(steps)]


def _twins(steps: Floats, losses: Floats) -> Ints:
    """Return for each row the latest earlier one with its step and its loss, or -1."""
    bits = np.ascontiguousarray(losses).view(np.int64)
    order, twins = np.lexsort((bits, steps)), np.full(len(steps), -1)
    is_same = (np.diff(steps[order]) == 0) & (np.diff(bits[order]) == 0)
    twins[order[1:][is_same]] = order[:-1][is_same]
    return twins

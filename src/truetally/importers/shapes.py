"""Reads many lines at the cost of a few. A line's *shape* is its text without its numbers.

All numbers of a block are converted at once. Only a few lines of each shape are parsed, which shows
which of a line's numbers each figure is. The other lines' figures are then columns of those.
"""

import math
import re
from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from truetally.importers.records import Floats, Ints, Record

# Digits that are part of a name, as in "top1" and "BLEU-4", stay in the shape.
_NUMBER = re.compile(
    r"([-0-9](?<![A-Za-z_@.0-9].)(?<![A-Za-z]-.)(?:(?<=[0-9])|(?=[0-9]))"
    r"[0-9]*(?:,[0-9]{3}(?![0-9]))*(?:\.[0-9]+)?(?:[eE][-+]?[0-9]+)?)"
)
_DIGITS = re.compile(r"[0-9]+")
_CONSTANT = re.compile(r"[0-9]*\.?[0-9]+")
_PLACE = "\0"
_FEW = 6  # lines, which are quicker to parse than to compare


class Lines(NamedTuple):
    """A block's lines of one shape: their `indices`, and a row of `numbers` for each."""

    shape: str
    indices: Ints
    numbers: Floats


class Reading(NamedTuple):
    """The lines at these `indices` have records like the first one's.

    `values` has, for each record, a column for each name. One line needs none.
    """

    indices: Ints
    records: list[Record]
    values: list[list[Floats]] | None = None


def by_shape(text: str) -> Iterator[Lines]:
    """Group a text's lines, in the order of each shape's first."""
    parts = _NUMBER.split(text.replace(_PLACE, " "))
    printed = parts[1::2]
    if "," in (joined := " ".join(printed)):
        printed = joined.replace(",", "").split()
    numbers = np.fromiter(map(float, printed), np.float64, len(printed))
    each = _PLACE.join(parts[::2]).split("\n")
    shapes = {shape: index for index, shape in enumerate(dict.fromkeys(each))}
    kinds = np.fromiter(map(shapes.__getitem__, each), np.int64, len(each))
    widths = np.array([shape.count(_PLACE) for shape in shapes])
    starts = np.cumsum(widths[kinds]) - widths[kinds]
    order, ends = kinds.argsort(kind="stable"), np.cumsum(np.bincount(kinds)).tolist()
    for shape, width, (first, end) in zip(shapes, widths, pairwise([0, *ends]), strict=True):
        indices = order[first:end]
        many = indices if end - first > _FEW else indices[:0]
        yield Lines(shape, indices, numbers[starts[many, None] + np.arange(width)])


def readings(group: Lines, parse: Callable[[int], list[Record]]) -> list[Reading]:
    """Return what `parse`, which takes a line's index, would give for each line of a shape."""
    if len(group.numbers) and (reading := _by_example(group, parse)):
        return [reading]
    lines = enumerate(group.indices.tolist())
    return [Reading(group.indices[row : row + 1], parse(index)) for row, index in lines]


def _by_example(group: Lines, parse: Callable[[int], list[Record]]) -> Reading | None:
    first = parse(int(group.indices[0]))
    digits = set(_DIGITS.findall(group.shape))
    for name in (name for record in first for name in record.row if name[:1] != "\0"):
        if _NUMBER.search(name) or not digits.issuperset(_DIGITS.findall(name)):
            return None  # the next line may have another name
    figures = _figures(first)
    constants = [*map(float, set(_CONSTANT.findall(group.shape)))]
    numbers = np.column_stack([group.numbers, np.tile(constants, (len(group.indices), 1))])
    # A figure may be any number that has equalled it so far. NaN and inf are words of the shape.
    is_number = np.isfinite(figures)
    may_be = figures[is_number, None] == numbers[0]
    row: int | None = len(numbers) - 1
    while row is not None:
        other = parse(int(group.indices[row]))
        if _names(other) != _names(first):
            return None
        may_be &= _figures(other)[is_number, None] == numbers[row]
        if not may_be.any(axis=1).all():
            return None
        row = _telling_row(numbers, may_be)
    places = iter(may_be.argmax(axis=1).tolist() if may_be.size else ())
    columns = (
        numbers[:, next(places)] if math.isfinite(value) else np.full(len(numbers), value)
        for value in figures.tolist()
    )
    return Reading(group.indices, first, [[next(columns) for _ in r.row] for r in first])


def _telling_row(numbers: Floats, may_be: np.ndarray) -> int | None:
    """Return a row in which the numbers that one figure may be are not all equal."""
    for places in may_be[may_be.sum(axis=1) > 1]:
        rivals = numbers[:, places]
        if (differ := (rivals != rivals[:, :1]).any(axis=1)).any():
            return int(differ.argmax())
    return None


def _figures(records: list[Record]) -> Floats:
    return np.array([value for record in records for value in record.row.values()], np.float64)


def _names(records: list[Record]) -> list[object]:
    return [(record.format, record.standing, *record.row) for record in records]


def is_cut(last: str, earlier: str) -> bool:
    """Say whether a line that has no line feed is only the start of one like the earlier ones.

    >>> [is_cut(last, "step 2 loss 1.375") for last in ("step 3 loss 1.2", "step 3 loss 1.250")]
    [True, False]
    """
    shape, ends = _NUMBER.sub(_PLACE, last), []
    lines = earlier.split("\n")
    shapes = _NUMBER.sub(_PLACE, earlier).split("\n")
    if shape not in shapes:
        start = shape.rstrip(".e+-")
        return _PLACE in start and any(other.startswith(start) for other in shapes)
    if shape.endswith(_PLACE):
        alike = (line for line, other in zip(lines, shapes, strict=True) if other == shape)
        ends = [_NUMBER.findall(line)[-1] for line in alike]
    if not ends:
        return False
    end = _NUMBER.findall(last)[-1]
    if "." in ends[-1]:
        return len(end.partition(".")[2]) < min(len(other.partition(".")[2]) for other in ends)
    return len(end) < len(ends[-1])

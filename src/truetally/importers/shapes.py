"""Reads many lines at the cost of a few. A line's *shape* is its text without its numbers.

Lines whose digits stand in the same places are a matrix of bytes, so their numbers are converted a
column at a time. Only a few lines of each shape are parsed, which shows which of a line's numbers
each figure is. The other lines' figures are then columns of those.
"""

import math
import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from truetally.importers.records import Floats, Ints, Record

Bytes = NDArray[np.uint8]

# Digits that are part of a name, as in "top1" and "BLEU-4", stay in the shape.
_NUMBER = re.compile(
    r"([-0-9](?<![A-Za-z_@.0-9].)(?<![A-Za-z]-.)(?:(?<=[0-9])|(?=[0-9]))"
    r"[0-9]*(?:,[0-9]{3}(?![0-9]))*(?:\.[0-9]+)?(?:[eE][-+]?[0-9]+)?)"
)
_DIGITS = re.compile(r"[0-9]+")
_CONSTANT = re.compile(r"[0-9]*\.?[0-9]+")
_PLACE = "\0"
_ZEROS = bytes.maketrans(b"123456789", b"0" * 9)
_EXACT_DIGITS = 15  # in a float64
_POWERS = np.array([10**n for n in reversed(range(_EXACT_DIGITS))], np.int64)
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


class Layouts:
    """A text's lines, which are decoded only when asked for. Most never are.

    A line's *layout* is its bytes with 0 for each digit.
    """

    def __init__(self, text: str) -> None:
        self._data = text.encode(errors="replace")
        each = self._data.translate(_ZEROS).split(b"\n")
        layouts = {layout: index for index, layout in enumerate(dict.fromkeys(each))}
        self._kinds = np.fromiter(map(layouts.__getitem__, each), np.int64, len(each))
        self._lengths = np.array([len(layout) for layout in layouts])[self._kinds]
        self._starts = np.cumsum(self._lengths + 1) - self._lengths - 1

    def __len__(self) -> int:
        return len(self._kinds)

    def __getitem__(self, index: int) -> str:
        start = self._starts.item(index)
        return self._data[start : start + self._lengths.item(index)].decode()

    def groups(self) -> Iterator[tuple[Ints, Bytes | None]]:
        """Yield the indices of the lines of each layout, and if they are many, their bytes."""
        characters, ends = np.frombuffer(self._data, np.uint8), np.cumsum(np.bincount(self._kinds))
        for indices in np.split(self._kinds.argsort(kind="stable"), ends[:-1]):
            if len(indices) > _FEW:
                windows = sliding_window_view(characters, int(self._lengths[indices[0]]))
                yield indices, windows[self._starts[indices]]
            else:
                yield indices, None


def by_shape(lines: Layouts) -> Iterator[Lines]:
    """Group the lines of a text."""
    parts: dict[str, list[tuple[Ints, Floats]]] = {}
    for indices, characters in lines.groups():
        first = lines[indices[0]]
        if characters is not None and (numbers := _columns(first, characters)) is not None:
            parts.setdefault(_shape(first), []).append((indices, numbers))
            continue
        for row, index in enumerate(indices.tolist()):
            line = lines[index]
            printed = [float(text.replace(",", "")) for text in _NUMBER.findall(line)]
            part = indices[row : row + 1], np.array([printed])
            parts.setdefault(_shape(line), []).append(part)
    for shape, own in parts.items():
        indices, numbers = own[0]
        if own[1:]:
            indices, numbers = map(np.concatenate, zip(*own, strict=True))
            order = indices.argsort(kind="stable")
            indices, numbers = indices[order], numbers[order]
        yield Lines(shape, indices, numbers)


def _shape(line: str) -> str:
    return _NUMBER.sub(_PLACE, line.replace(_PLACE, " "))


def _columns(first: str, characters: Bytes) -> Floats | None:
    """Return the numbers of lines with one layout, unless the digits in their names differ."""
    # With one character for each byte, a number's span is its columns.
    line = first.encode(errors="replace").decode("latin-1")
    is_digit = characters[0] - np.uint8(ord("0")) < 10
    in_names, columns = is_digit.copy(), [np.empty((len(characters), 0))]
    for number in _NUMBER.finditer(line):
        span, printed = np.arange(*number.span()), number[0].lower()
        digits, in_names[span] = span[is_digit[span]], False
        if len(digits) > _EXACT_DIGITS or "e" in printed:
            text = np.ascontiguousarray(characters[:, span[characters[0, span] != ord(",")]])
            columns.append(text.view(f"S{text.shape[1]}").astype(np.float64))
        else:  # both terms of this division are exact, so it rounds as `float` does
            whole = (characters[:, digits] - np.uint8(ord("0"))) @ _POWERS[-len(digits) :]
            sign = -1.0 if printed[0] == "-" else 1.0
            columns.append(whole / (sign * 10 ** len(printed.partition(".")[2])))
    is_alike = (characters[:, in_names] == characters[0, in_names]).all()
    return np.column_stack(columns) if is_alike else None


def readings(group: Lines, parse: Callable[[int], list[Record]]) -> list[Reading]:
    """Return what `parse`, which takes a line's index, would give for each line of a shape."""
    if len(group.indices) > _FEW and (reading := _by_example(group, parse)):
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

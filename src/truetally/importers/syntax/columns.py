"""A table among other lines: rows of bare numbers, beneath a line that names them."""

import math
import re
from collections.abc import Iterator, Sequence

import numpy as np

from truetally.importers import names
from truetally.importers.names import TOTAL
from truetally.importers.records import Records, Row, latest, merged
from truetally.importers.syntax.numbers import number

_HEADER, _WIDTH, _CELL = "\0header ", "\0width ", "\0cell "
_BORDERS = " \t|│:"
_SEPARATORS = [re.compile(text) for text in (r" *[\t|│] *", r"\s{2,}", r"\s+")]
_IN_A_ROW = re.compile(r"[:=]|(?<![\w@.-])\d+[./]\d")
_FIRST = re.compile(r"(\d{1,15})(?:/(\d{1,15}))?")
_NO_FIGURE = re.compile(r"[\d:.]+[A-Za-z%]{0,2}|-+|No_log|n/a|None|\+|\*")


def header(line: str) -> Row:
    """Return the record of a line that names a counter first, and a loss after it."""
    words = line.replace("|", " ").replace("│", " ").split()
    is_header = 2 <= len(words) < 40 and names.counter(words[0]) and not _IN_A_ROW.search(line)
    if is_header and all(number(word.strip(",")) is None for word in words):
        return {_HEADER + line.strip(_BORDERS): math.nan} if "loss" in line.lower() else {}
    return {}


def cells(line: str) -> Row:
    """Return the record of a line of numbers that begins with a count."""
    words = line.replace("No log", "No_log").replace("|", " ").replace("│", " ").strip(_BORDERS)
    first, *rest = words.split() or [""]
    if not rest or not (count := _FIRST.fullmatch(first)):
        return {}
    row: Row = {f"{_WIDTH}{len(rest) + 1}": math.nan, f"{_CELL}0": int(count[1])}
    row |= {f"{_CELL}0{TOTAL}": int(count[2])} if count[2] else {}
    for place, word in enumerate(rest, start=1):
        if (value := number(word)) is not None:
            row[f"{_CELL}{place}"] = value
        elif not _NO_FIGURE.fullmatch(word):
            return {}
    return row


def width(rows: Records) -> int:
    """Return the number of cells in these rows, or 0 if they are none of a table."""
    first = next(iter(rows.columns))
    return int(first.removeprefix(_WIDTH)) if first.startswith(_WIDTH) else 0


def is_header(rows: Records) -> bool:
    return next(iter(rows.columns)).startswith(_HEADER)


def titled(rows: Records, titles: Sequence[str]) -> Records:
    """Give each cell its column's name."""
    new = {f"{_CELL}{place}": title for place, title in enumerate(titles)}
    new[f"{_CELL}0{TOTAL}"] = titles[0] + TOTAL
    return rows.without(*(name for name in rows.columns if name not in new)).renamed(
        new.__getitem__
    )


def under_headers(records: Sequence[Records]) -> Iterator[Records]:
    """Yield the rows that fit the latest header above them, under its names."""
    headers = list(filter(is_header, records))
    numbered = [
        each.plus({"index": np.full(len(each), float(i))}) for i, each in enumerate(headers)
    ]
    at, (indices,) = merged(numbered, "index")
    for rows in filter(width, records):
        above = latest(at, indices, rows.at)
        for index in np.unique(above[above >= 0]):
            text = next(iter(headers[int(index)].columns)).removeprefix(_HEADER)
            ways = (separator.split(text) for separator in _SEPARATORS)
            if titles := next((way for way in ways if len(way) == width(rows)), None):
                yield titled(rows.where(above == index), _named(titles))


def _named(titles: Sequence[str]) -> list[str]:
    """The Trainer and fastai follow the two losses with scores, which are all validation's."""
    spelled = [names.spelled(title) for title in titles]
    if spelled[1:3] not in (["training_loss", "validation_loss"], ["train_loss", "valid_loss"]):
        return spelled
    is_all_held_out = not any(names.split_of(name)[0] for name in spelled[3:])
    return [
        names.under("valid", n) if is_all_held_out and names.is_measure(n) else n for n in spelled
    ]

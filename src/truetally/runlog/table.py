"""A run as a table: one row for each window, and one column for each key."""

import csv
import json
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TextIO

from truetally.errors import printable
from truetally.report import Report
from truetally.runlog.windows import figures_of
from truetally.states import Undefined
from truetally.states.arithmetic import as_float
from truetally.states.codec import encode_value

_FORMULA_STARTS = ("=", "+", "-", "@")


def keys_of(reports: Iterable[Report]) -> list[str]:
    """Return every key, in the order of first appearance."""
    shapes = dict.fromkeys(figures_of(report)[0] for report in reports)
    return list(dict.fromkeys(key for shape in shapes for key in shape))


def rows(reports: Iterable[Report], keys: Sequence[str]) -> Iterator[list[float | None]]:
    """Yield each report's figures under `keys`, with `None` for absent and `Undefined` ones."""
    for report in reports:
        figures = dict(zip(*figures_of(report), strict=True))
        yield [None if type(v) is Undefined else v for v in map(figures.get, keys)]


def write_csv(reports: Sequence[Report], file: TextIO) -> None:
    """Write a header and the rows. An absent or `Undefined` figure is an empty cell."""
    keys = keys_of(reports)
    writer = csv.writer(file, lineterminator="\n")
    writer.writerow(["step", *map(_heading, _beside_step(keys))])
    for report, row in zip(reports, rows(reports, keys), strict=True):
        if any(type(value) is int and value.bit_length() > 1023 for value in row):
            row = [value if value is None else as_float(value) for value in row]
        writer.writerow([report.step, *row])


def write_jsonl(reports: Sequence[Report], file: TextIO) -> None:
    """Write one flat object of strict JSON for each report. `Undefined` is null."""
    keys = keys_of(reports)
    names = dict(zip(keys, _beside_step(keys), strict=True))
    for report in reports:
        row = {
            names[key]: None if type(value) is Undefined else encode_value(value)
            for key, value in zip(*figures_of(report), strict=True)
        }
        file.write(json.dumps({"step": report.step, **row}, allow_nan=False) + "\n")


def narrowed(column: Any) -> Any:
    """Give a pandas column of objects the dtype that holds its figures without rounding."""
    present = [value for value in column if value is not None]
    if not present or any(type(value) is not int for value in present):
        return column.map(as_float, na_action="ignore").astype("float64")
    if any(value.bit_length() > 63 for value in present):
        return column
    return column.astype("int64" if len(present) == len(column) else "Int64")


def _beside_step(keys: Sequence[str]) -> list[str]:
    """Rename a metric that is itself called `step`."""
    spare = "step_"
    while spare in keys:
        spare += "_"
    return [spare if key == "step" else key for key in keys]


def _heading(key: str) -> str:
    # A spreadsheet would run a cell that begins like a formula; an apostrophe keeps it text.
    text = printable(key)
    return f"'{text}" if text.lstrip().startswith(_FORMULA_STARTS) else text

"""Lightning's `metrics.csv`, also after a spreadsheet has saved it again."""

import csv
import re
from collections import Counter
from functools import cache

from truetally.errors import InputError, warn
from truetally.runlog.importers.timeline import Row, Timeline, as_step, number, renamed, usual_key
from truetally.runlog.lines import Lines, is_chatter, plain
from truetally.runlog.run import Attempt

_STEP_COLUMN = re.compile(r'(?:^|([,;\t|])) {0,9}"?step"? {0,9}(?:([,;\t|])|$)', re.IGNORECASE)
_PROSE = re.compile(r"[{}]|: |\d \|")
_GROUPED = re.compile(r"[-+]?[1-9]\d{0,2}(?:([.,' \u202f])\d{3})(?:\1\d{3})*")
_BLANKS = frozenset({"", "-", "na", "n/a", "#n/a", "null", "none"})
_LONG_NUMBER = 10


def recognises(line: str) -> bool:
    return _delimiter(line) is not None and not _PROSE.search(line)


def parse(lines: Lines) -> list[Attempt]:
    rows = map(plain, lines)
    header = next(rows)
    delimiter = _delimiter(header) or ","
    names = [_name(cell) for cell in _cells(header, delimiter)]
    if "step" not in names:
        raise InputError(f"{lines.file}, line {lines.number}: the header has no column 'step'")
    timeline, key_of, last_cell = Timeline(), cache(metric_key), ""
    numeric: set[str] = set()
    words: Counter[str] = Counter()
    for line in rows:
        cells = _cells(line, delimiter)
        if line == header or is_chatter(line) or (cells and not any(cells)):
            continue
        filled = {
            n: c for n, c in zip(names, cells, strict=False) if n and c.lower() not in _BLANKS
        }
        read = {n: _number(c, n == "step", delimiter != ",", lines) for n, c in filled.items()}
        row = {name: value for name, value in read.items() if value is not None}
        step = as_step(row.pop("step", None))
        misfit = len(cells) < len(names) - (names[-1] == "") or any(cells[len(names) :])
        # Floats are written in full, so a much shorter one at the very end has lost digits.
        cut = lines.unfinished and cells and 0 < len(cells[-1]) < _LONG_NUMBER <= len(last_cell)
        if step is None or misfit or cut:
            lines.skip()
            continue
        last_cell = cells[-1] or last_cell
        numeric.update(row)
        words.update(name for name, value in read.items() if value is None)
        if not counts_batches(row):
            timeline.add(step, renamed(row, key_of))
    if spoiled := [name for name in words if name in numeric]:  # other columns are of text
        count = sum(words[name] for name in spoiled)
        warn(f"{lines.file}: skipped {count} cell(s) that hold no number, as in {spoiled[0]!r}")
    return timeline.attempts()


def metric_key(name: str) -> str:
    """Spell one of Lightning's names as truetally does.

    >>> [metric_key(name) for name in ("train_loss_step", "train_loss_epoch", "val_acc_epoch")]
    ['loss', 'epoch/loss', 'valid/acc']
    """
    key = usual_key(name)
    if name.endswith("_epoch"):
        key = key.removesuffix("_epoch")
        return key if key.startswith(("valid/", "test/")) else f"epoch/{key}"
    return key if name == "global_step" else key.removesuffix("_step")


def counts_batches(row: Row) -> bool:
    """Say whether a row is of one validation batch. Its `step` then counts those, not updates."""
    return any(n.endswith("_step") and usual_key(n).startswith(("valid/", "test/")) for n in row)


def _delimiter(line: str) -> str | None:
    match = _STEP_COLUMN.search(line)
    return (match[1] or match[2]) if match else None


def _cells(line: str, delimiter: str) -> list[str]:
    try:
        cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
    except csv.Error:
        return []
    return [cell.strip() for cell in cells]


def _name(cell: str) -> str:
    return "step" if cell.lower() == "step" else cell


def _number(cell: str, whole: bool, decimal_comma: bool, lines: Lines) -> float | None:
    cell = cell.replace("\N{MINUS SIGN}", "-")
    grouped = _GROUPED.fullmatch(cell)
    if grouped and (whole or grouped[1] not in ".,"):
        return number(cell.replace(grouped[1], ""))
    if grouped and grouped[1] == "," and not decimal_comma:
        raise InputError(
            f"{lines.file}, line {lines.number}: the comma in {cell!r} could mark decimals or "
            "thousands; save the file with decimal points and without grouping"
        )
    if "," in cell and "." in cell:  # the later of the two marks the decimals
        cell = cell.replace("," if cell.rfind(",") < cell.rfind(".") else ".", "")
    return number(cell.replace(",", "."))

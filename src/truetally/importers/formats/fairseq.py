"""fairseq's output: the old, simple and JSON styles, each with or without Hydra's prefix."""

import json
import re
from collections.abc import Iterator

import numpy as np

from truetally.importers.names import RESUMED
from truetally.importers.records import Format, Records, Row, Sample, latest, merged
from truetally.importers.syntax.numbers import number

_TAG = re.compile(r"(?:\| (\w{1,99}) \| |\[(\w{1,99})\]\[INFO\] - )$")
_SUBSET = re.compile(r"valid on '(.*)' subset")
_CLOCK = re.compile(r"(\d\d):(\d\d):(\d\d)")
_INTERVAL, _EPOCH = "train_inner", "train"
_STEP, _SCALE = "num_updates", "loss_scale/after_overflow"
_TIME = ("\0hour", "\0minute", "\0second")


def _row(sign: re.Match[str]) -> Row:
    tag, fields = _fields(sign)
    known = {_INTERVAL: "", _EPOCH: "epoch/", "valid": "valid/"}
    prefix = known.get(tag, f"valid/{tag.removeprefix('valid/')}/")
    return {
        name if name in ("epoch", _STEP) else prefix + name: value
        for name, text in fields.items()
        if (value := number(text.rstrip("%"))) is not None
    }


def _fields(sign: re.Match[str]) -> tuple[str, dict[str, str]]:
    """Return which kind of row this is, and its fields as printed."""
    opening, rest = sign[1], sign.string[sign.end(1) :]
    named = _TAG.search(sign.string[max(0, sign.start(1) - 120) : sign.start(1)])
    tag = (named[1] or named[2]) if named else None
    if opening.startswith("{"):
        try:
            fields = {key: str(value) for key, value in json.loads(opening + rest).items()}
        except (ValueError, RecursionError):
            return _INTERVAL, {}
        # A summary puts its tag before every key but the epoch.
        mark = next((key.removesuffix(_STEP) for key in fields if key.endswith(_STEP)), "")
        tag = mark[:-1] or tag or (_INTERVAL if "update" in fields else _EPOCH)
        return tag, {key.removeprefix(mark): text for key, text in fields.items()}
    fields = {"epoch": opening[6:].partition(":")[0].rstrip(" |")}
    if ":" in opening:
        return _INTERVAL, fields | dict(cell.partition("=")[::2] for cell in rest.split(", "))
    cells = rest.split(" | ")
    if subset := _SUBSET.fullmatch(cells[0]):
        tag, cells = f"valid/{_EPOCH}" if subset[1] == _EPOCH else subset[1], cells[1:]
    pairs = (cell.strip().partition(" ")[::2] for cell in cells)
    return tag or _EPOCH, fields | {key.removeprefix("valid_"): text for key, text in pairs}


def _any_line(sign: re.Match[str]) -> Row:
    if "overflow" not in sign[0]:
        return _row(sign)
    clock, scale = _CLOCK.search(sign.string), number(sign[1])
    time = zip(_TIME, map(int, clock.groups()), strict=True) if clock else ()
    return {} if scale is None else {_SCALE: scale, **dict(time)}


def _correct(records: list[Records]) -> Iterator[Records]:
    training = [rows for rows in records if _STEP in rows and not rows.is_held_out]
    at, (steps, *clocks) = merged(training, _STEP, "wall", "epoch/wall")
    # The clock starts anew in each process, which shows a resume that loses no step.
    is_back = (np.diff(np.fmax(*clocks), prepend=0) < 0) & (np.diff(steps, prepend=0) > 0)
    for rows in records:
        if rows in training:
            yield rows.plus({RESUMED: np.isin(rows.at, at[is_back]).astype(float)})
        elif _SCALE not in rows:  # the oldest releases did not print a validation's step
            yield rows if _STEP in rows else rows.plus({_STEP: latest(at, steps, rows.at)})
    if training and (notices := [rows for rows in records if _SCALE in rows]):
        noticed, (scales, *time) = merged(notices, _SCALE, *_TIME)
        row = np.minimum(at.searchsorted(noticed), len(at) - 1)  # a run may die of them
        # Every rank may print the same notice.
        is_new = np.diff(np.nan_to_num([row, scales, *time]), prepend=-1).any(axis=0)
        row, scales = row[is_new], scales[is_new]
        last = np.flatnonzero(np.diff(row, append=-1))
        counts = np.diff(last, prepend=-1).astype(float)
        columns = {_STEP: steps[row[last]], "skipped": counts, _SCALE: scales[last]}
        yield Records(FAIRSEQ, at[row[last]] + 1, columns, frozenset({"skipped"}))


FAIRSEQ = Format(
    "fairseq",
    signs=(
        r'(?:^|[|-] )(epoch \d{1,9}(?::\s{1,12}\d+ / \d+ | \| )|\{"epoch": )'
        r"(?=.*num_updates|valid on ')",
        r"overflow detected, (?:ignoring gradient, )?setting (?:loss )?scale to(?: to)?:? (\S+)",
    ),
    fields=_any_line,
    correct=_correct,
    key=str,
    step=_STEP,
    is_explicit=True,
    units={r"(.*/)?(nll_)?loss": "bits"},
    samples=(
        Sample(
            "| INFO | train_inner | epoch 001:     10 / 20 loss=9.5, num_updates=10, wall=3\n"
            "| INFO | fairseq.trainer | NOTE: overflow detected, setting loss scale to: 64.0\n"
            "| INFO | valid | epoch 001 | valid on 'valid' subset | loss 8.5 | num_updates 20\n"
            "| INFO | train | epoch 001 | loss 9.25 | num_updates 20 | wall 6",
            {10: {"loss": 9.5}, 20: {"epoch/loss": 9.25, "valid/loss": 8.5, "skipped": 1}},
        ),
    ),
)

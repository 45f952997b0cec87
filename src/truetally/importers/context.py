"""Gives a row what only the lines above it say, and then has each format correct its records."""

from collections.abc import Iterator

import numpy as np

from truetally.importers import names
from truetally.importers.formats.loops import BARS, HEADING, TEXT
from truetally.importers.names import NULL
from truetally.importers.recognition import SPLIT
from truetally.importers.records import LINE, Format, Records, latest, merged, regrouped
from truetally.keys import Role


def corrected(records: list[Records]) -> list[Records]:
    records = regrouped(_under_headings(regrouped(_under_splits(records))))
    by_format: dict[Format, list[Records]] = {}
    for rows in regrouped(_with_nulls(records)):
        by_format.setdefault(rows.format, []).append(rows)
    return regrouped(rows for each, own in by_format.items() for rows in each.correct(own))


def _under_splits(records: list[Records]) -> Iterator[Records]:
    """A line such as "Evaluation results:" or "Testing..." holds for the figures right beneath it.

    Rows with an epoch need more: training's line may follow such a one in each epoch.
    """
    openings = {r: s for r in records if (s := next(iter(r.columns))).startswith(SPLIT)}
    open_to_it = [rows for rows in records if openings and rows.format is TEXT and not rows.counter]
    bare = {r: None for r in open_to_it if not any(names.split_of(n)[0] for n in r.keys if r.epoch)}
    yield from (rows for rows in records if rows not in openings and rows not in bare)
    lines = merged([rows for rows in bare if not rows.epoch])[0] // LINE
    above = lines[np.diff(lines, prepend=-9) > 1] - 1  # the line above each stretch of them
    for rows in bare:
        own = rows.at // LINE
        heading = own - 1 if rows.epoch else above[above.searchsorted(own) - 1]
        is_left = np.ones(len(rows), bool)
        for opening, name in openings.items():
            is_under = np.isin(heading, opening.at // LINE)
            if not rows.epoch or 0.25 < is_under.mean() < 0.75:
                yield rows.where(is_under).of_split(name.removeprefix(SPLIT))
                is_left &= ~is_under
        yield rows.where(is_left)


def _under_headings(records: list[Records]) -> Iterator[Records]:
    """A row without an epoch has that of the latest line with one, such as "Epoch 3/10".

    A row without any counter has all those of a heading.
    """
    texts = [
        r for r in records if r.format in (TEXT, BARS) or (r.format.signs and not r.format.step)
    ]
    sources = [rows for rows in records if rows.format is HEADING]
    sources += [r for r in texts if r.epoch and r.standing == "row" and r.format is not BARS]
    numbered = [rows.plus({"\0index": np.full(len(rows), i)}) for i, rows in enumerate(sources)]
    at, (indices,) = merged(numbered, "\0index")
    takers = {rows for rows in texts if sources and not rows.epoch}
    yield from (rows for rows in records if rows not in takers and rows.format is not HEADING)
    for rows in filter(takers.__contains__, texts):
        above = np.nan_to_num(latest(at, indices, rows.at), nan=-1)
        for index in np.unique(above).astype(int).tolist():
            part, source = rows.where(above == index), sources[index]
            takes_all = source.format is HEADING and not rows.counters
            counters = {
                name: latest(source.at, column, part.at)
                for name, column in source.columns.items()
                if index >= 0
                and (kind := names.counter(name))
                and (takes_all or kind == names.EPOCH)
            }
            yield part.plus(counters, whole=True)


def _with_nulls(records: list[Records]) -> Iterator[Records]:
    """Strict JSON has no NaN, so a loss that is `null` in a row like training's others is one."""
    for rows in records:
        nulls = [name for name in rows.columns if name.endswith(NULL)]
        bare, lost = rows.without(*nulls), {name.removesuffix(NULL) for name in nulls}
        likes = (r for r in records if lost & set(r.objectives) and _lacks_only_losses(bare, r))
        if like := next(likes, None):
            is_later = rows.at > like.at[0]
            yield bare.where(is_later).plus(
                {n: bare.where(is_later).get(None) for n in lost if n in like}
            )
            bare = bare.where(~is_later)
        yield bare


def _lacks_only_losses(rows: Records, like: Records) -> bool:
    spoiled = (Role.GRADIENT_NORM, Role.PERPLEXITY)
    missing = like.keys.keys() - rows.keys.keys()
    is_spoiled = all(names.role(name).is_loss or names.role(name) in spoiled for name in missing)
    return is_spoiled and rows.keys.keys() <= like.keys.keys()

"""Completes each run of a log with what was planned, how it ended, and what was not used."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from truetally.importers import names
from truetally.importers.formats.loops import PROGRESS
from truetally.importers.names import AT_STEP, FINISHED, PLANNED, TOTAL
from truetally.importers.notices import together
from truetally.importers.records import LINE, Format, Log, Records, latest, merged
from truetally.importers.timeline import Span, Timeline
from truetally.runlog.run import Attempt, Failure, Restart, Unused

_IN_A_ROW, _IN_ALL = 32, 256  # failures
_EARLIER_RUNS = 100


def attempts(timeline: Timeline, log: Log, kind: Format, unit: str) -> Iterator[Attempt]:
    """Yield the runs, oldest first."""
    unused = together(log.notices.unread, _unused(timeline))
    fresh: list[Restart] = []
    for span, stop in zip(
        timeline.spans, [*(s.start for s in timeline.spans[1:]), 2**62], strict=False
    ):
        planned = _planned(span, timeline.dropped if kind.is_explicit else [])
        errors = [e for e in log.notices.errors if span.start <= e.line * LINE < stop]
        keys = span.reports.all_keys()
        yield Attempt(
            span.reports,
            restarts=[*fresh, *(restart for _, restart in span.rewinds)],
            units={k: u for p, u in kind.units.items() for k in keys if re.fullmatch(p, k)},
            name=log.name,
            step_unit=unit,
            planned_steps=planned,
            finished=_has_finished(span, stop, log) or None,
            errors=_at_their_steps(errors, span, log.records, planned),
            roles=dict(kind.roles),
            unused=unused,
        )
        fresh = [*fresh[1 - _EARLIER_RUNS :], Restart(0, span.reached)]


def without_rows(log: Log) -> Attempt:
    """Return a run that ended before its first row. A bar may tell how far it came."""
    planned = next(
        (plan.steps for plan in reversed(log.notices.plans) if plan.unit == "step"), None
    )
    errors = _at_their_steps(log.notices.errors, Span(0), log.records, planned)
    unused = together(log.notices.unread, _counted([rows for rows in log.records if rows.losses]))
    return Attempt(name=log.name, planned_steps=planned, errors=errors, unused=unused)


def _planned(span: Span, beside: Sequence[Records]) -> int | None:
    """Return what the last row says. ms-swift's history leaves that to the rows beside it."""
    for records, name in ((span.training, PLANNED), (beside, "global_step" + TOTAL)):
        planned = merged(records, name)[1][0][-1:]
        if 0 < planned.sum() < 2**53:
            return int(planned[0])
    return None


def _has_finished(span: Span, stop: int, log: Log) -> bool:
    """Say whether an ending follows the row that took training furthest."""
    at, (steps,) = merged(span.training, AT_STEP)
    furthest = at[len(steps) - np.argmax(np.append(steps[::-1], -1) != steps[-1])]
    closing = merged([rows for rows in log.records if FINISHED in rows])[0].tolist()
    endings = (*closing, *(line * LINE + LINE - 1 for line in log.notices.endings))
    return any(furthest <= position < stop for position in endings)


def _at_their_steps(
    errors: Sequence[Failure], span: Span, records: list[Records], planned: int | None
) -> list[Failure]:
    """Give each failure the last step before it, and keep the first of those at each step."""
    if not errors:
        return []
    positions = np.array([error.line * LINE + LINE - 1 for error in errors])
    drawn = [rows.where(rows["total"] == planned) for rows in records if rows.format is PROGRESS]
    reached = np.full(len(errors), np.nan)
    for rows, name in (
        *((rows, AT_STEP) for rows in span.rows),
        *((rows, "done") for rows in drawn),
    ):
        # A count from before a restart says nothing of the process after it.
        starts = np.array([span.start, *(position for position, _ in span.rewinds)])
        since = starts[starts.searchsorted(positions, "right") - 1]
        is_own = rows.at.searchsorted(positions) > rows.at.searchsorted(since)
        counts = latest(rows.at, rows[name], positions)
        reached = np.fmax(
            reached, np.where(is_own & ((counts > 0) | (name == AT_STEP)), counts, np.nan)
        )
    for position, restart in span.rewinds:
        # What stopped the earlier process lies before the steps that are trained again.
        reached = np.where(
            positions < position, np.minimum(np.nan_to_num(reached), restart.step), reached
        )
    seen: Counter[int | None] = Counter()
    kept = []
    for error, count in zip(errors, reached.tolist(), strict=True):
        step = None if np.isnan(count) else int(count)
        seen[step] += 1
        kept += [replace(error, step=step)] * (seen[step] <= _IN_A_ROW)
    return kept[-_IN_ALL:]


def _unused(timeline: Timeline) -> Unused | None:
    """Count the lines whose loss no run has."""
    lost = [rows for rows in timeline.dropped if len(rows) and rows.losses]
    if not lost:
        return None
    columns = (item for span in timeline.spans for item in span.reports.columns.items())
    used = np.concatenate([[], *(c.values for key, c in columns if names.role(key).is_loss)])
    return _counted([rows for rows in lost if not _is_repetition(rows, used)])


def _counted(lost: Sequence[Records]) -> Unused | None:
    if not lost:
        return None
    first = min(lost, key=lambda rows: rows.at[0])
    line, (position, text) = int(first.at[0]) // LINE, first.example
    if position // LINE != line or not text:
        text = ", ".join(f"{name} {first[name][0]:g}" for name in first.keys)
    return Unused(len(np.unique(merged(lost)[0] // LINE)), line, text.strip())


def _is_repetition(rows: Records, used: np.ndarray) -> bool:
    """Say whether rows only repeat losses that were used, perhaps with fewer digits."""
    values = rows[rows.losses[0]]
    if rows.standing == "remark":
        return bool(np.isfinite(values).all()) and len(used) > 0
    return any(np.isin(values, used.round(digits)).all() for digits in (4, 5, 6, 8)) or bool(
        np.isin(values, used).all() and len(values) > 1
    )

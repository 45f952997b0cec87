"""A chart exported from Weights & Biases: a column for each run and metric, as `RUN - METRIC`."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from truetally.errors import InputError
from truetally.importers import names
from truetally.importers.formats.lightning import metric_key
from truetally.importers.records import Format, Log, Records, Sample, as_steps, regrouped

_BANDS = ("__MIN", "__MAX")


def is_export(columns: Sequence[str]) -> bool:
    has_bands = any(" - " in name and name.endswith(_BANDS) for name in columns)
    return has_bands or (all(" - " in name for name in columns[1:] if name) and any(columns[1:]))


def runs(columns: Sequence[str], records: list[Records], step: str | None) -> list[Log]:
    """Return the runs in the order of their columns. The chart's x axis belongs to none."""
    shared = [name for name in columns if name and " - " not in name]
    axis = next(filter(names.counter, shared), shared[0] if shared else columns[0])
    owners = {c: c.rsplit(" - ", 1) for c in columns if " - " in c and not c.endswith(_BANDS)}
    candidates = [axis, *dict.fromkeys(m for _, m in owners.values() if names.counter(m))]
    # An axis such as the time gives no step, but each run's own is then exported beside it.
    counter = step or next(filter(names.counter, candidates), axis)
    counter = axis if counter.lower() == axis.lower() else counter
    if not step and counter == axis and "_step" in candidates:
        is_whole = all(np.isfinite(as_steps(rows[axis])).all() for rows in records if axis in rows)
        counter = axis if is_whole else "_step"  # as with fractions of an epoch
    kind = BY_EPOCH if names.counter(counter) == names.EPOCH else EXPORT
    found: dict[str, list[Records]] = {run: [] for run, _ in owners.values()}
    for rows in records:
        for column in filter(owners.__contains__, rows.columns):
            run, metric = owners[column]
            if metric in (counter, "_step"):
                continue
            own = [
                axis if counter == axis else f"{run} - {counter}",
                None if step else f"{run} - _step",
            ]
            steps = as_steps(rows.get(next(filter(rows.__contains__, own), None)))
            if np.isnan(steps).any():
                raise InputError(
                    f"{counter!r} does not give run {run!r} a whole number for each step; export "
                    f"the chart with Step as its x axis, or choose among {', '.join(candidates)} "
                    "with --step or step="
                )
            whole = frozenset({metric} if column in rows.whole else ())
            figures = {kind.step or "": steps, metric: rows[column]}
            found[run].append(Records(kind, rows.at, figures, whole))
    return [Log(regrouped(parts), name=run) for run, parts in found.items()]


EXPORT = Format(
    "Weights & Biases",
    key=metric_key,
    step="_step",
    is_explicit=True,
    samples=(
        Sample(
            '"Step","a - train/loss","a - train/loss__MIN"\n"7","2.5","2"',
            {7: {"loss": 2.5}},
        ),
    ),
)
BY_EPOCH = replace(EXPORT, step="epoch", samples=())

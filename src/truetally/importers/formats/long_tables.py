"""A table with a row for each figure, as MLflow's charts export it: `step`, `metric`, `value`."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from truetally.importers import names
from truetally.importers.formats.lightning import metric_key, without_batches
from truetally.importers.records import LINE, Collector, Format, Log, Record, Row, Sample
from truetally.importers.syntax.tables import Cells

_METRIC = ("metric", "metric_name", "key", "tag", "name")
_RUN = ("run", "run_name", "run_id", "run_uuid")


def is_long(columns: Sequence[str]) -> bool:
    spelled = {names.spelled(column).lower() for column in columns}
    is_named = {"step", "value"} <= spelled and not spelled.isdisjoint(_METRIC)
    return is_named and not any(map(names.is_objective, spelled))


def runs(rows: Iterable[tuple[int, Cells]]) -> list[Log]:
    """Return each run's figures in the order of steps. Of two for a step, the later counts."""
    found: dict[tuple[str, ...], dict[float, Row]] = defaultdict(lambda: defaultdict(dict))
    for _, row in rows:
        cells = {names.spelled(column).lower(): cell for column, cell in row.items()}
        metric = next((str(cells[column]) for column in _METRIC if column in cells), None)
        if metric and not isinstance(value := cells.get("value", ""), str):
            run = tuple(str(cells[column]) for column in _RUN if column in cells)
            found[run][float(cells["step"])][metric] = value
    logs = []
    for run, figures in found.items():
        collector = Collector()
        for place, step in enumerate(sorted(figures), start=1):
            collector.add(place * LINE, Record(LONG, figures[step] | {"step": step}))
        logs.append(Log(collector.records(), name=run[0] if run else None))
    return logs


LONG = Format(
    "metrics table",
    correct=without_batches,
    key=metric_key,
    step="step",
    is_explicit=True,
    is_general=True,
    samples=(
        Sample(
            "Run,metric,step,value\na,loss,10,2.5\na,loss,20,1.5\na,val_loss,10,2.75",
            {10: {"loss": 2.5, "valid/loss": 2.75}, 20: {"loss": 1.5}},
        ),
    ),
)

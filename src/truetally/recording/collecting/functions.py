"""Makes figures of rows, with a plain function or with a metric of torchmetrics."""

import copy
import inspect
import itertools
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from truetally import limits
from truetally.errors import reraise_interruption
from truetally.recording.collecting import columns
from truetally.report.report import as_figure
from truetally.states import Collected, Invalid, State, Undefined
from truetally.states.collected import Rows, flattened

Function = Callable[..., Any]


def check(function: Function) -> None:
    """Raise unless this can make figures."""
    if inspect.isclass(function) and hasattr(function, "compute"):
        raise TypeError(f"it takes a metric, not its class: pass {function.__name__}()")
    if not callable(function):
        raise TypeError(f"its second argument is a function, not {type(function).__name__}")


def figures(function: Function, rows: Rows) -> State:
    """Return the function's figures, or an `Invalid` that says why there are none."""
    try:
        if not (calls := columns.unpacked(rows)):
            return Collected()
        library = sys.modules.get("torchmetrics")
        if library and isinstance(function, library.Metric | library.MetricCollection):
            return _state(_computed(function, calls))
        return _state(function(*columns.joined(calls)))
    except Exception as error:
        reraise_interruption(error)
        name = getattr(function, "__name__", type(function).__name__)
        return Invalid(f"{name} gave no figure: {type(error).__name__}: {error!s:.500}")


def _state(result: Any) -> Collected:
    found = dict(itertools.islice(flattened(result), limits.COLLECTED_FIGURES + 1))
    if not 0 < len(found) <= limits.COLLECTED_FIGURES:
        raise ValueError(f"its result must have 1 to {limits.COLLECTED_FIGURES:,} numbers")
    return Collected(
        {key: v.reason if isinstance(v, Undefined) else as_figure(v) for key, v in found.items()}
    )


def _computed(given: Any, calls: list[list[Any]]) -> Any:
    """Update and compute a fresh copy of a metric, on the CPU and in this process alone."""
    groups = (getattr(part, "process_group", None) for part in given.modules())
    metric = copy.deepcopy(given, {id(group): None for group in groups}).cpu()
    for part in metric.modules():
        if hasattr(part, "distributed_available_fn"):
            part.distributed_available_fn = lambda: False
    metric.reset()
    # As few updates as can be, since some metrics read each batch in their own way.
    calls = sorted(calls, key=columns.row_shapes)
    for _, alike in itertools.groupby(calls, columns.row_shapes):
        metric.update(*map(_as_input, columns.joined(list(alike))))
    return metric.compute()


def _as_input(column: Any) -> Any:
    """Metrics take numbers as tensors, and text as lists."""
    torch = sys.modules["torch"]
    if isinstance(column, list) and all(isinstance(row, int | float) for row in column):
        column = np.asarray(column)
    if not isinstance(column, np.ndarray):
        return column
    return column.tolist() if column.dtype.kind == "U" else torch.from_numpy(column)

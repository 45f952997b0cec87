"""The data of the page's heat maps of underflow and overflow, and of its exponent histograms."""

import math
from typing import Any

import numpy as np

from truetally.analysis.curves import Curves
from truetally.analysis.page.maps import layer_map, places_of
from truetally.analysis.page.thinning import for_json, spread_out
from truetally.analysis.tensors import Cast, casts_in
from truetally.errors import printable
from truetally.keys.names import NUMERICS
from truetally.runlog.windows import states_of
from truetally.states import State
from truetally.states.formats import FORMATS
from truetally.states.tensor_stats import HIGHEST_EXPONENT, LOWEST_EXPONENT, NamedStats, TensorStats

# For the whole page. Together they come to about 2 MB.
_CELLS = 150_000
_ROWS = 3000
_HISTOGRAMS = 2000
_MOST_SNAPSHOTS = 24


def format_data() -> list[dict[str, Any]]:
    """Return each format's range, as exponents of two."""
    return [
        {
            "name": name,
            "subnormal": math.log2(row.smallest_subnormal),
            "normal": row.min_exponent,
            "max": math.log2(row.max),
        }
        for name, row in FORMATS.items()
    ]


def numerics_data(curves: Curves, runs: int) -> dict[str, Any] | None:
    """Return what one of so many `runs` has watched, or `None` if it has watched nothing."""
    casts = casts_in(curves)
    maps, histograms = _maps(curves, casts, runs), _histograms(curves, casts, runs)
    return {"maps": maps, "histograms": histograms} if maps or histograms else None


def _maps(curves: Curves, casts: list[Cast], runs: int) -> list[dict[str, Any]]:
    casts = [cast for cast in casts if len(curves[cast.key].finite)]
    if len(casts) > _ROWS // runs:  # keep the worst, in their order
        worst = sorted(casts, key=lambda cast: -curves[cast.key].finite.values.max())
        kept = set(worst[: _ROWS // runs])
        casts = [cast for cast in casts if cast in kept]
    groups: dict[tuple[str, str, str], list[Cast]] = {}
    # Gradients arrive from the last layer to the first, and all maps should read one way.
    places = places_of(cast.layer for cast in casts)
    for cast in sorted(casts, key=lambda cast: places[cast.layer]):
        groups.setdefault((cast.measure, cast.tensor, cast.variant), []).append(cast)
    columns = _CELLS // runs // max(len(casts), 1)
    return [_map(curves, rows, columns) for rows in groups.values()]


def _map(curves: Curves, rows: list[Cast], columns: int) -> dict[str, Any]:
    lines = [curves[cast.key].finite for cast in rows]
    return layer_map([cast.layer for cast in rows], lines, columns) | {
        "measure": rows[0].measure,
        "tensor": printable(rows[0].tensor),
        "target": printable(rows[0].target(curves, lines[0].windows[-1])),
        "metrics": [printable(cast.metric.removeprefix(NUMERICS)) for cast in rows],
    }


def _histograms(curves: Curves, casts: list[Cast], runs: int) -> list[dict[str, Any]]:
    readings = (key for key in curves if key.startswith(NUMERICS) or key.endswith("/zeros"))
    keys = {key.rpartition("/")[0]: key for key in readings}
    if not keys or not curves.run.exact:
        return []
    names = list(keys)[: _HISTOGRAMS // runs]
    windows = np.unique(np.concatenate([curves[keys[name]].windows for name in names]))
    regular = spread_out(windows, min(_MOST_SNAPSHOTS, _HISTOGRAMS // runs // len(names)))
    wanted = _worst_windows(curves, casts) | dict.fromkeys(regular.tolist(), names)
    snapshots: dict[str, list[dict[str, Any]]] = {}
    for window in sorted(wanted):
        report, step = curves.run[window], int(curves.steps[window])
        for name, state in states_of(report, wanted[window])[0].items():
            if snapshot := _snapshot(state):
                snapshots.setdefault(name, []).append({"step": step, **snapshot})
    return [
        {"metric": printable(name.removeprefix(NUMERICS)), "snapshots": taken}
        for name in dict.fromkeys([*names, *snapshots])
        if (taken := snapshots.get(name))
    ]


def _worst_windows(curves: Curves, casts: list[Cast]) -> dict[int, list[str]]:
    """Return the metrics that lose most, by the window in which they do. A reader looks there."""
    lines = [(cast.metric, line) for cast in casts if len(line := curves[cast.key].finite)]
    worst: dict[int, list[str]] = {}
    for metric, line in sorted(lines, key=lambda pair: -pair[1].values.max())[:_MOST_SNAPSHOTS]:
        worst.setdefault(int(line.windows[line.values.argmax()]), []).append(metric)
    return worst


def _snapshot(state: State) -> dict[str, Any] | None:
    try:
        if isinstance(state, NamedStats):
            state = max(state.states().values(), key=lambda part: bool(part.target))
        if not isinstance(state, TensorStats):
            return None
        lowest, highest = min(state.exponents), max(state.exponents)
        if not LOWEST_EXPONENT <= lowest <= highest <= HIGHEST_EXPONENT:
            return None
        counts = np.array([state.exponents.get(e, 0) for e in range(lowest, highest + 1)], float)
        scales = [scale for scale in (state.scale_low, state.scale_high) if scale]
        lost = np.array([state.underflows, state.overflows], float)
        return {
            "lowest": lowest,
            "shares": for_json(100 * counts / counts.sum(), digits=2),
            "lost": for_json(100 * lost / counts.sum(), digits=3),
            "target": printable(state.target),
            "format": printable(state.format),
            "scales": for_json(np.log2(np.array(scales, float)), digits=4),
        }
    except (ArithmeticError, AttributeError, TypeError, ValueError):  # all zeros, or damaged
        return None

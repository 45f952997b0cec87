"""The data of the page's curves: one chart for each key, and in it one series for each run."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from truetally.analysis.curves import Curves
from truetally.analysis.page.maps import LAYER_KEY
from truetally.analysis.page.runs import ShownRun
from truetally.analysis.page.thinning import fair_share, for_json, spread_out, thin
from truetally.analysis.summary import best_of, figure_text, in_reading_order, is_headline
from truetally.errors import printable
from truetally.keys import Role
from truetally.keys.names import NUMERICS

COLOURS = 12  # as many as page.css defines

# At about 16 bytes each: for the losses and the findings' keys, then for the main charts, and then
# for the others. What one class leaves goes to the next.
_POINTS = 55_000
_MOST_IN_A_SERIES = 50_000
_MOST_SERIES = 800
_STDERR = "/stderr"
# Of a watched tensor's readings, these find room first.
_TELLING = ("flow_pct", "flows%", "snr_db", "amax", "std", "dynamic_range")
_MINOR = (Role.COUNTER, Role.CLOCK, Role.RUNTIME, Role.SKIPPED, Role.OVERFLOW_SCALE)


def curve_data(runs: Sequence[ShownRun]) -> dict[str, Any]:
    """Return the charts, the series that the first ones gather, and how many found no room."""
    rewards = [(i, run.curves.reward.key) for i, run in enumerate(runs) if run.curves.reward]
    losses = [(i, key) for i, run in enumerate(runs) for key in losses_of(run.curves, len(runs))]
    leading = {target.key for run in runs for target in run.targets}
    leading |= {key for _, key in rewards + losses}
    groups: dict[str, str] = {}
    for curves in (run.curves for run in runs):
        for key in in_reading_order(curves):
            if key not in groups and (key in leading or not _is_drawn_otherwise(curves, key)):
                groups[key] = _group(curves, key)

    def last_to_find_room(key: str) -> tuple[bool, bool]:
        return groups[key] == "More", key.startswith(NUMERICS) and not key.endswith(_TELLING)

    keys = sorted(groups, key=last_to_find_room)
    spare = [key for key in keys if key not in leading]
    left_out = set(spare[max(0, _MOST_SERIES // len(runs) - len(keys) + len(spare)) :])
    series: dict[str, list[dict[str, Any]]] = {key: [] for key in keys if key not in left_out}
    classes = {key: 0 if key in leading else 2 if groups[key] == "More" else 1 for key in series}
    points = 0
    for turn in range(3):
        lines = [
            (index, run.curves, key)
            for key in series
            for index, run in enumerate(runs)
            if classes[key] == turn and key in run.curves
        ]
        lengths = [min(len(curves[key]), _MOST_IN_A_SERIES) for _, curves, key in lines]
        points += _POINTS
        most = fair_share(lengths, points)
        points -= sum(min(length, most) for length in lengths)
        for index, curves, key in lines:
            series[key].append({"run": index} | _series(curves, key, most))
    return {
        "rewards": [{"run": i, "key": printable(k), "heldOut": False} for i, k in rewards],
        "losses": [
            {"run": i, "key": printable(k), "heldOut": runs[i].curves.roles.is_held_out(k)}
            for i, k in losses
        ],
        "charts": [{"key": printable(k), "group": groups[k], "series": series[k]} for k in series],
        "leftOut": len(left_out),
    }


def losses_of(curves: Curves, runs: int) -> list[str]:
    """Return the keys for the chart of losses: the training loss or its parts, and each set's."""
    most = 1 if runs > 1 else COLOURS // 2
    training = [curve.key for curve in curves.training_losses[:most]]
    valid = [key for key, role in curves.roles.items() if role is Role.VALIDATION_LOSS]
    return training + valid[: 1 if runs > 1 else COLOURS - len(training)]


def _is_drawn_otherwise(curves: Curves, key: str) -> bool:
    """Say whether a key is in a map of the layers, or is the band of another."""
    is_band = key.endswith(_STDERR) and key.removesuffix(_STDERR) in curves
    return is_band or LAYER_KEY.fullmatch(key) is not None


def _group(curves: Curves, key: str) -> str:
    roles = curves.roles
    minor = roles[key] in _MINOR or roles.is_summary(key)
    values = curves[key].values
    constant = len(values) > 2 and ((values == values[0]).all() or curves[key].undefined.all())
    if minor or constant or not is_headline(curves, key):
        return "More" if curves.training_loss is not None else "Training"
    if roles.is_of_epochs(key) and not all(map(roles.is_of_epochs, roles.training_losses)):
        return "Epochs"
    return "Validation" if roles.is_held_out(key) else "Training"


def _series(curves: Curves, key: str, most: int) -> dict[str, Any]:
    curve = curves[key]
    kept = thin(curve.values, most)
    if len(kept) < len(curve):  # a stretch's first gap may be a mere Undefined
        kept = np.union1d(kept, spread_out(np.flatnonzero(curve.nonfinite), most // 8 + 2))
    best = best_of(curves, key) if curves.roles.is_held_out(key) else None
    series = {
        "key": printable(key),
        "unit": curves.run.units.get(key, ""),
        "last": figure_text(curves.figure(key, -1)),
        "best": best and [figure_text(best.value), best.step],
        "thinned": len(kept) < len(curve),
        "x": curve.steps[kept].tolist(),
        "y": for_json(curve.values[kept], curve.undefined[kept]),
    }
    if (count := curves.first(f"{key}/nonfinite")) is not None:
        steps = np.setdiff1d(count.steps[count.values > 0], curve.steps[curve.nonfinite])
        series["passedOver"] = spread_out(steps, most // 8 + 2).tolist()
    if (stderr := curves.first(key + _STDERR)) is not None:
        errors = np.full(len(curves.run), np.nan)
        errors[stderr.windows] = stderr.values
        errors = errors[curve.windows[kept]]
        series["stderr"] = for_json(errors, ~(np.isfinite(errors) & (errors >= 0)), digits=3)
    return series

"""The data of the page's curves: one chart for each key, and in it one series for each run."""

import re
from collections import Counter
from collections.abc import Sequence
from typing import Any

from truetally.analysis.curves import NUMERICS, Curves, is_held_out
from truetally.analysis.page.thinning import for_json, spread_out, thin
from truetally.analysis.summary import figure_text, in_reading_order, is_headline
from truetally.errors import printable

_POINTS = 60_000  # for the main charts and again for the others, at about 17 bytes each
_MOST_IN_A_SERIES = 4000
_MOST_SERIES = 800
_MOST_MARKS = 60
_TELLING = re.compile(r"flow_pct|flows%|snr_db|amax|std|dynamic_range")
# Counters and clocks, which only ever rise or hardly move.
_DULL = frozenset(
    {"epoch", "update", "wall", "train_wall", "wpb", "bsz", "oom", "examples", "steps", "runtime"}
    | {"after_overflow", "flops", "tokens", "samples", "padded_tokens", "label_tokens", "skipped"}
)


def curve_data(runs: Sequence[Curves]) -> dict[str, Any]:
    """Return the chart of the losses, the other charts, and how many keys found no room."""
    groups: dict[str, str] = {}
    for curves in runs:
        for key in in_reading_order(curves):
            groups.setdefault(key, _group(curves, key))

    def last_to_find_room(key: str) -> tuple[bool, bool]:
        return groups[key] == "More", key.startswith(NUMERICS) and not _TELLING.search(key)

    keys = sorted(groups, key=last_to_find_room)[: _MOST_SERIES // len(runs)]
    sizes = Counter(groups[key] == "More" for key in keys for curves in runs if key in curves)
    charts = []
    for key in keys:
        most = min(_MOST_IN_A_SERIES, _POINTS // sizes[groups[key] == "More"])
        series = [_series(runs, i, key, most) for i, curves in enumerate(runs) if key in curves]
        charts.append({"key": printable(key), "group": groups[key], "series": series})
    losses = [(i, key) for i, curves in enumerate(runs) for key in _losses(curves, len(runs))]
    most = min(_MOST_IN_A_SERIES, _POINTS // (4 * len(runs)))
    return {
        "losses": [
            _series(runs, i, key, most) | {"heldOut": is_held_out(key)} for i, key in losses
        ],
        "charts": charts,
        "leftOut": len(groups) - len(keys),
    }


def _losses(curves: Curves, runs: int) -> list[str]:
    """Return the keys for the first chart: the training loss, and that of each validation set."""
    valid = [curve.key for curve in curves.validation_losses]
    valid = valid[: 1 if runs > 1 or "valid/loss" in valid else 6]
    return valid if curves.training_loss is None else [curves.training_loss.key, *valid]


def _group(curves: Curves, key: str) -> str:
    name = key.rpartition("/")[2]
    minor = name in _DULL or name.startswith("best_") or key.startswith(("run/", NUMERICS))
    values = curves[key].values
    constant = len(values) > 2 and ((values == values[0]).all() or curves[key].undefined.all())
    if minor or constant or not is_headline(curves, key):
        return "More" if curves.training_loss is not None else "Training"
    if key.startswith("epoch/") and "loss" in curves:
        return "Epochs"
    return "Validation" if is_held_out(key) else "Training"


def _series(runs: Sequence[Curves], index: int, key: str, most: int) -> dict[str, Any]:
    curves = runs[index]
    curve = curves[key]
    kept = thin(curve.values, most)
    spoiled = curve.steps[curve.nonfinite]
    if (count := curves.first(f"{key}/nonfinite")) is not None:
        spoiled = count.steps[count.values > 0]
    return {
        "run": index,
        "key": printable(key),
        "unit": curves.run.units.get(key, ""),
        "last": figure_text(curves.figure(key, -1)),
        "thinned": len(kept) < len(curve),
        "x": curve.steps[kept].tolist(),
        "y": for_json(curve.values[kept]),
        "nonfinite": spread_out(spoiled, min(_MOST_MARKS, most // 4 + 2)).tolist(),
    }

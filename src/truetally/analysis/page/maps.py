"""The data of layer-by-step maps: how any is laid out, and the layers' norms with their curves."""

import re
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from truetally.analysis.curves import Curve, Curves, Ints
from truetally.analysis.page.thinning import fair_share, for_json, spread_out, thin
from truetally.errors import printable

_MEASURES = ("grad_norm", "weight_norm", "update_ratio")
LAYER_KEY = re.compile(
    rf"layers/(?P<layer>.*)/(?P<measure>{'|'.join(_MEASURES)})(?P<reading>/\w+)?", re.DOTALL
)

# For the whole page. They come to about 0.7 MB.
_CELLS = 90_000
_ROWS = 4500
_MOST_COLUMNS = 200
# Of the layers' curves: for those that findings name, and for the others. About 1.7 MB.
_NAMED_POINTS, _POINTS = 30_000, 80_000


def layer_map(layers: Sequence[str], lines: Sequence[Curve], columns: int) -> dict[str, Any]:
    """Return a row of cells for each curve. A column is of the steps from `firsts` to `steps`.

    A cell shows the highest of the figures that it stands for, and NaN counts as highest of all.
    """
    steps = np.unique(np.concatenate([line.steps for line in lines]))
    ends = spread_out(steps, min(columns, _MOST_COLUMNS))
    cells = np.full((len(lines), len(ends)), -np.inf)
    gaps = np.ones(cells.shape, np.bool_)
    for row, line in enumerate(lines):
        places = np.searchsorted(ends, line.steps[~line.undefined])
        np.maximum.at(cells[row], places, line.values[~line.undefined])
        gaps[row, places] = False
    return {
        "layers": [printable(layer) for layer in layers],
        "firsts": steps[[0, *np.searchsorted(steps, ends[:-1], side="right")]].tolist(),
        "steps": ends.tolist(),
        "cells": [for_json(*row, digits=4) for row in zip(cells, gaps, strict=True)],
    }


def places_of(layers: Iterable[str]) -> dict[str, int]:
    """Number the layers in the log's order, unless that is the alphabet's, with 10 before 2.

    >>> places_of(["b", "a", "b"]), places_of(["h.1", "h.10", "h.2"])
    ({'b': 0, 'a': 1}, {'h.1': 0, 'h.2': 1, 'h.10': 2})
    """
    order = list(dict.fromkeys(layers))
    if order == sorted(order):
        order.sort(key=lambda layer: re.sub(r"\d+", lambda digits: digits[0].zfill(9), layer))
    return {layer: place for place, layer in enumerate(order)}


def layer_keys(curves: Curves) -> list[re.Match[str]]:
    return [match for key in curves if (match := LAYER_KEY.fullmatch(key)) and not match["reading"]]


def layer_data(curves: Curves, runs: int, named: Sequence[str]) -> dict[str, Any] | None:
    """Return the norms by layer of one of so many `runs`. The `named` layers are always there."""
    keys = layer_keys(curves)
    if not (keys or named) or not len(curves.steps):
        return None
    places = places_of([*(key["layer"] for key in keys), *named])
    spaced = set(spread_out(np.arange(len(places)), _ROWS // len(_MEASURES) // runs).tolist())
    shown = [layer for layer, place in places.items() if place in spaced or layer in named]
    found = {(key["layer"], key["measure"]): curves[key[0]] for key in keys}
    maps, lines = [], {}
    for measure in _MEASURES:
        if rows := {layer: found[layer, measure] for layer in shown if (layer, measure) in found}:
            columns = _CELLS // runs // min(len(keys), len(shown) * len(_MEASURES))
            maps.append({"measure": measure} | layer_map([*rows], [*rows.values()], columns))
        # One layer may be looked at out of turn, which leaves no gap in the others.
        looks = max((curve.steps for curve in rows.values()), key=len, default=curves.steps[-1:])
        for layer in dict.fromkeys([*rows, *(named if rows or not keys else ())]):
            lines[layer, measure] = _with_gaps(rows.get(layer), looks)
    series = []
    for is_named, points in ((True, _NAMED_POINTS), (False, _POINTS)):
        chosen = {place: line for place, line in lines.items() if (place[0] in named) == is_named}
        most = fair_share(list(map(len, chosen.values())), points // runs)
        series += [_series(*place, line, most) for place, line in chosen.items()]
    return {
        "names": [printable(layer) for layer in shown],
        "maps": maps,
        "series": series,
        "leftOut": len(places) - len(shown),
    }


def _with_gaps(curve: Curve | None, looks: Ints) -> Curve:
    """Return a layer's curve with a gap at each of the `looks` that had only other layers."""
    looks = np.union1d(looks, looks if curve is None else curve.steps)
    values, gaps = np.full(len(looks), np.nan), np.ones(len(looks), np.bool_)
    if curve is not None:
        places = np.searchsorted(looks, curve.steps)
        values[places], gaps[places] = curve.values, curve.undefined
    return Curve("", np.arange(len(looks)), looks, values, gaps)


def _series(layer: str, measure: str, curve: Curve, most: int) -> dict[str, Any]:
    kept = np.union1d(thin(curve.values, most), np.flatnonzero(curve.nonfinite)[:1])
    return {
        "layer": printable(layer),
        "key": measure,
        "thinned": len(kept) < len(curve),
        "x": curve.steps[kept].tolist(),
        "y": for_json(curve.values[kept], curve.undefined[kept]),
    }

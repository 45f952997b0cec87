"""Each key's last, best and whole-run figure, as `show` prints them and the page lists them."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from truetally.analysis.curves import Curve, Curves
from truetally.analysis.noise import noise
from truetally.keys import Role
from truetally.sinks import headlines
from truetally.sinks.console import format_figure

_MOST_RATES = 6  # more tell one story, and would bury the rest
_MAIN_RATES = ("tokens", "samples", "steps", "flops", "skipped")
_SPIKE_NOISES = 18  # twice what a finding takes, as a column has many values to choose from
_BLOCKS = "▁▂▃▄▅▆▇█"
_ASCII_BLOCKS = "_.,-=+*#"


@dataclass(frozen=True)
class Record:
    value: float
    step: int


def best_of(curves: Curves, key: str) -> Record | None:
    """Return a key's best figure, if its role says which way is better."""
    curve, role = curves[key], curves.roles[key]
    is_a_policys_loss = role.is_loss and curves.reward and not curves.roles.is_held_out(key)
    if not len(curve.finite) or not role.better or is_a_policys_loss:
        return None
    values = np.where(np.isfinite(curve.values), curve.values, np.nan)
    index = np.nanargmin(values) if role.better == "lower" else np.nanargmax(values)
    return Record(curves.figure(key, index), curve.step(index))


def figure_text(value: float) -> str:
    """Write a figure as the console does, unless it is an integer too long to read."""
    if isinstance(value, int) and value.bit_length() > 128:
        return f"about 2^{value.bit_length()}"
    return format_figure(value)


def is_headline(curves: Curves, key: str) -> bool:
    """Say whether a key is shown unasked: not a layer's, the guard's, or a minor reading."""
    roles = curves.roles
    if roles[key].is_of_a_part:
        return False
    rate = key.removesuffix("/per_s")
    if f"{rate}/per_s" in curves and sum(roles.reading(k) == "per_s" for k in roles) > _MOST_RATES:
        return rate in _MAIN_RATES
    if (reading := roles.reading(key)) is None:
        return True
    return key in large_errors(curves, [key.rpartition("/")[0]]) or headlines.is_headline(reading)


def large_errors(curves: Curves, keys: Iterable[str]) -> list[str]:
    """Return the error bounds that are too large for these keys to be shown without them."""
    bounds = (f"{key}{joint}error" for key in keys for joint in "/_")
    return [
        bound
        for bound in bounds
        if bound in curves
        and curves.roles.reading(bound) in headlines.BOUNDS
        and (curves[bound].values > headlines.SHOWN_ERROR).any()
    ]


def in_reading_order(curves: Curves) -> list[str]:
    """Return the keys: the reward or the losses, then the rest of training, then the summaries."""
    roles, leading = curves.roles, curves.reward or curves.training_loss
    main = None if leading is None else leading.key

    def place(key: str) -> tuple[bool, ...]:
        is_held_out = roles.is_held_out(key)
        is_late = not is_held_out and (roles.is_of_epochs(key) or roles.is_summary(key))
        return key != main, roles[key] is Role.TENSOR, is_late, is_held_out, not roles[key].is_loss

    return sorted(curves, key=place)


def sparkline(curve: Curve, width: int, *, ascii_only: bool = False) -> str:
    """Draw a curve in text: each column is a mean, or a spike that stands far out of the noise.

    `!` is NaN or inf, and a gap is blank.

    >>> values = np.array([3.0, 2.0, np.inf, 0.0])
    >>> sparkline(Curve("loss", np.arange(4), np.arange(4), values, np.zeros(4, bool)), width=8)
    '█▆!▁'
    """
    blocks = _ASCII_BLOCKS if ascii_only else _BLOCKS
    parts = np.array_split(np.arange(len(curve)), min(width, len(curve)))
    heights, nonfinite = np.full(len(parts), np.nan), curve.nonfinite
    finite, halves = np.isfinite(curve.values), curve.values / 2  # whose range cannot overflow
    with np.errstate(all="ignore"):
        scatter = noise(halves[finite])
        for column, part in enumerate(parts):
            values = halves[part][finite[part]]
            around = slice(max(0, part[0] - 2 * len(part)), part[-1] + 1 + 2 * len(part))
            if len(values):
                near = halves[around][finite[around]]
                distances = np.abs(values - np.median(near))
                is_spike = distances.max() > _SPIKE_NOISES * max(noise(near), scatter)
                usual = np.sum(values / len(values))
                heights[column] = values[np.argmax(distances)] if is_spike else usual
        known = heights[~np.isnan(heights)]
        levels = (heights - known.min()) / np.ptp(known) * 7 if len(known) else heights
    return "".join(
        "!" if nonfinite[part].any() else " " if height != height else blocks[round(level)]
        for part, height, level in zip(parts, heights, np.nan_to_num(levels), strict=True)
    )

"""Each key's last, best and whole-run figure, as `show` prints them and the page lists them."""

import re
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from truetally.analysis.curves import NUMERICS, Curve, Curves, is_held_out, is_loss, noise
from truetally.sinks import headlines
from truetally.sinks.console import format_figure

_LOWER_IS_BETTER = re.compile(r"(^|[/_])(ppl|perplexity|bits|bp[bc]|[wct]er|error|r?mse|mae)$")
_SCORE = re.compile(
    r"(^|[/_ ])(bleu|chrf|acc\d?|accuracy|accuracies|top-?\d+|f1|auc|auroc|mcc|precision|recall|"
    r"m?ap[\d-]*|m?iou|dice|psnr|reward|score|exact_match|rouge\w*|(pass|mean)@\d+)"
    r"(\([a-z]\)|/mean)?$|test_score/",
    re.IGNORECASE,
)
_RATE = re.compile(r"(^|[/_])(per_s|mfu|wps|ups|tps|tflops|per_second|throughput)$")
_MAIN_RATES = ("tokens", "samples", "steps", "flops", "skipped")
_SPIKE_NOISES = 8
_BLOCKS = "▁▂▃▄▅▆▇█"
_ASCII_BLOCKS = "_.,-=+*#"


@dataclass(frozen=True)
class Record:
    value: float
    step: int


def is_score(curves: Curves, key: str) -> bool:
    """Say whether a key measures how good the model is, so that higher is better."""
    scored = any(f"{key}/{reading}" in curves for reading in ("stderr", "mcc", "average_precision"))
    is_reward = curves.reward is not None and key == curves.reward.key
    return scored or is_reward or (_SCORE.search(key) is not None and not is_loss(key))


def best_of(curves: Curves, key: str) -> Record | None:
    """Return a key's best figure, if its name says which way is better."""
    curve = curves[key]
    # A policy's loss has no best, and the error of an AUROC is only a bound.
    if is_loss(key):
        lower = curves.reward is None or is_held_out(key)
    else:
        lower = _LOWER_IS_BETTER.search(key) is not None and curves.readings.get(key) != "error"
    higher = is_score(curves, key) or _RATE.search(key)
    if not len(curve.finite) or "best_" in key or not (lower or higher):
        return None
    values = np.where(np.isfinite(curve.values), curve.values, np.nan)
    index = np.nanargmin(values) if lower else np.nanargmax(values)
    return Record(curves.figure(key, index), curve.step(index))


def figure_text(value: float) -> str:
    """Write a figure as the console does, unless it is an integer too long to read."""
    if isinstance(value, int) and value.bit_length() > 128:
        return f"about 2^{value.bit_length()}"
    return format_figure(value)


def is_headline(curves: Curves, key: str) -> bool:
    """Say whether a key is shown unasked: not a layer's, the guard's, or a minor reading."""
    if key.startswith((NUMERICS, "layers/", "guard/")):
        return False
    rate = key.removesuffix("/per_s")
    if f"{rate}/per_s" in curves and sum(r == "per_s" for r in curves.readings.values()) > 6:
        return rate in _MAIN_RATES  # so many rates tell one story, and would bury the rest
    if key not in curves.readings:
        return True
    is_bound = key in large_errors(curves, [key.rpartition("/")[0]])
    return is_bound or headlines.is_headline(curves.readings[key])


def large_errors(curves: Curves, keys: Iterable[str]) -> list[str]:
    """Return the error bounds that are too large for these keys to be shown without them."""
    bounds = (f"{key}{joint}error" for key in keys for joint in "/_")
    return [
        bound
        for bound in bounds
        if curves.readings.get(bound) in headlines.BOUNDS
        and bound in curves
        and (curves[bound].values > headlines.SHOWN_ERROR).any()
    ]


def in_reading_order(curves: Curves) -> list[str]:
    """Return the keys: the reward or the losses, then the rest of training, then the summaries."""
    leading = curves.training_loss if curves.reward is None else curves.reward
    main = None if leading is None else leading.key

    def place(key: str) -> tuple[bool, int, bool]:
        group = 1 if is_held_out(key) else 2 if key.startswith(("epoch/", "run/")) else 0
        return key != main, 3 if key.startswith(NUMERICS) else group, not is_loss(key)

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

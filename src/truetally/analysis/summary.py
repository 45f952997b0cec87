"""Each key's last, best and whole-run figure, as `show` prints them and the page lists them."""

import re
from dataclasses import dataclass

import numpy as np

from truetally.analysis.curves import NUMERICS, Curve, Curves, is_held_out, is_loss
from truetally.sinks.console import HEADLINES, format_figure

_LOWER_IS_BETTER = re.compile(r"(^|[/_])(ppl|perplexity|bits|wer|cer|ter|error|mse|mae|rmse)$")
_HIGHER_IS_BETTER = re.compile(
    r"(^|[/_])(bleu|chrf|acc|accuracy|f1|auc|precision|recall|reward|exact_match|rouge\w*|"
    r"per_s|mfu|wps|ups|tflops|per_second)$"
)
_MAIN_RATES = ("tokens", "samples", "steps", "flops", "skipped")
_BLOCKS = "▁▂▃▄▅▆▇█"
_ASCII_BLOCKS = "_.,-=+*#"


@dataclass(frozen=True)
class Record:
    value: float
    step: int


def best_of(curves: Curves, key: str) -> Record | None:
    """Return a key's best figure, if its name says which way is better."""
    curve = curves[key]
    lower = is_loss(key) or _LOWER_IS_BETTER.search(key)
    if not len(curve.finite) or "best_" in key or not (lower or _HIGHER_IS_BETTER.search(key)):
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
    """Say whether a key is shown unasked: not tensor statistics, nor a metric's minor readings."""
    if key.startswith(NUMERICS):
        return False
    rate = key.removesuffix("/per_s")
    if f"{rate}/per_s" in curves and sum(r == "per_s" for r in curves.readings.values()) > 6:
        return rate in _MAIN_RATES  # so many rates tell one story, and would bury the rest
    return key not in curves.readings or curves.readings[key] in HEADLINES


def in_reading_order(curves: Curves) -> list[str]:
    """Return the keys with the losses first, then the rest of training, then the summaries."""
    main = None if curves.training_loss is None else curves.training_loss.key

    def place(key: str) -> tuple[bool, int, bool]:
        group = 1 if is_held_out(key) else 2 if key.startswith(("epoch/", "run/")) else 0
        return key != main, 3 if key.startswith(NUMERICS) else group, not is_loss(key)

    return sorted(curves, key=place)


def sparkline(curve: Curve, width: int, *, ascii_only: bool = False) -> str:
    """Draw a curve in text. A spike survives the squeeze, `!` is NaN or inf, and a gap is blank.

    >>> values = np.array([3.0, 2.0, np.inf, 0.0])
    >>> sparkline(Curve("loss", np.arange(4), np.arange(4), values, np.zeros(4, bool)), width=8)
    '█▆!▁'
    """
    blocks = _ASCII_BLOCKS if ascii_only else _BLOCKS
    parts = np.array_split(np.arange(len(curve)), min(width, len(curve)))
    heights, nonfinite = np.full(len(parts), np.nan), curve.nonfinite
    finite, halves = np.isfinite(curve.values), curve.values / 2  # whose range cannot overflow
    with np.errstate(all="ignore"):
        for column, part in enumerate(parts):
            values = halves[part][finite[part]]
            around = slice(max(0, part[0] - 2 * len(part)), part[-1] + 1 + 2 * len(part))
            if len(values):
                usual = np.median(halves[around][finite[around]])
                heights[column] = values[np.argmax(np.abs(values - usual))]
        known = heights[~np.isnan(heights)]
        levels = (heights - known.min()) / np.ptp(known) * 7 if len(known) else heights
    return "".join(
        "!" if nonfinite[part].any() else " " if height != height else blocks[round(level)]
        for part, height, level in zip(parts, heights, np.nan_to_num(levels), strict=True)
    )

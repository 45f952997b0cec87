"""What the rules share: the `Finding`, and the words for its sentences."""

from collections.abc import Sequence
from datetime import datetime
from itertools import dropwhile
from typing import Any

from truetally.report.finding import SEVERITIES, Finding, Severity

__all__ = ["SEVERITIES", "Finding", "Severity"]


def shown(value: Any) -> str:
    """Write a figure for a sentence.

    >>> shown(1.44754), shown(65536.0), shown(0.0625), shown(float("nan"))
    ('1.448', '65,536', '0.0625', 'NaN')
    """
    if value != value:
        return "NaN"
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e12 else f"{value:.4g}"


def counted(count: Any, noun: str) -> str:
    """Write `1 step` or `2 steps`."""
    return f"{count:,.0f} {noun}{'' if count == 1 else 's'}"


def listed(items: Sequence[str], most: int = 4) -> str:
    """Join a few items, and count the rest.

    >>> listed(["a", "b"]), listed(list("abcdef"), most=2)
    ('a and b', 'a, b and 4 more')
    """
    items = [*items[:most], f"{len(items) - most:,} more"] if len(items) > most else items
    return items[0] if len(items) == 1 else f"{', '.join(items[:-1])} and {items[-1]}"


def at_steps(steps: Any) -> str:
    """Write `at step 20`, or `at steps 20 and 30`."""
    return f"at step{'s' if len(steps) > 1 else ''} {listed([f'{step:,}' for step in steps])}"


def time_of_day(unix_time: float) -> str:
    """Write a moment in the reader's time zone."""
    return datetime.fromtimestamp(unix_time).astimezone().strftime("%Y-%m-%d %H:%M:%S %Z")


def duration(seconds: float) -> str:
    """Write a span of time in its two largest units.

    >>> duration(0.52), duration(42.2), duration(300), duration(90_000)
    ('0.5 s', '42 s', '5 min', '1 d 1 h')
    """
    if seconds < 10:
        return f"{seconds:.1f} s"
    whole = round(seconds)
    counts = whole // 86400, whole // 3600 % 24, whole // 60 % 60, whole % 60
    parts = list(dropwhile(lambda p: not p[0], zip(counts, ("d", "h", "min", "s"), strict=True)))
    return " ".join(f"{count:,} {unit}" for count, unit in parts[:2] if count)

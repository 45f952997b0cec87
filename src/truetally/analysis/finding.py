"""One thing worth knowing about a run, and the words that findings share."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

Severity = Literal["error", "warning", "info"]
SEVERITIES: tuple[Severity, ...] = ("error", "warning", "info")


@dataclass(frozen=True)
class Finding:
    """What happened to `key` at `step`: the `evidence` in plain words, and `advice` to try.

    An `error` means that the run is lost, a `warning` that it needs a look, and `info` is no alarm.

    >>> Finding("restart", "step", 500, "info", "Training was resumed.").message
    'Training was resumed.'
    """

    kind: str
    key: str
    step: int
    severity: Severity
    evidence: str
    advice: str = ""

    @property
    def message(self) -> str:
        """The evidence and the advice."""
        return f"{self.evidence} {self.advice}".rstrip()

    @property
    def is_alarm(self) -> bool:
        """Whether this is a warning or an error."""
        return self.severity != "info"

    def to_dict(self) -> dict[str, Any]:
        """Return the fields that `truetally check --json` prints."""
        return {
            name: getattr(self, name) for name in ("kind", "key", "step", "severity", "message")
        }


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

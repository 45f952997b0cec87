"""The value of something that has none."""

import math
import re

_ALIGNMENT = re.compile(r"(?:(.)?([<>^])|.?=)?[-+ ]?z?#?0?(\d*)", re.DOTALL)


class Undefined(float):
    """A float that behaves as NaN, prints as `n/a` and knows why it has no value.

    >>> loss = Undefined("no labels")
    >>> f"{loss:.3f}", loss < 1.0, loss.reason
    ('n/a', False, 'no labels')
    """

    __slots__ = ("reason",)
    reason: str

    def __new__(cls, reason: str = "no value") -> "Undefined":
        self = super().__new__(cls, math.nan)
        self.reason = reason
        return self

    def __format__(self, spec: str) -> str:
        # The width is kept, so that a column of figures stays aligned.
        match = _ALIGNMENT.match(spec)
        fill, align, width = match.groups() if match else (None, None, "")
        return format("n/a", f"{fill or ' '}{align or '>'}{width}")

    def __str__(self) -> str:
        return "n/a"

    def __repr__(self) -> str:
        return f"Undefined({self.reason!r})"

    def __reduce__(self) -> tuple[type["Undefined"], tuple[str]]:
        return Undefined, (self.reason,)

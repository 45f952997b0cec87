"""Floating-point formats as data. A new format is one row of `FORMATS`."""

import math
from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Format:
    """A binary floating-point format with a sign bit and subnormals.

    `specials` says which codes are not numbers: `"ieee"` gives the top exponent to inf and NaN,
    `"fn"` gives the all-ones code to NaN, `"fnuz"` gives the code of −0 to NaN, and `"none"` has
    only numbers.

    >>> e4m3 = FORMATS["e4m3"]
    >>> e4m3.bits, e4m3.max, e4m3.smallest_normal, e4m3.smallest_subnormal
    (8, 448.0, 0.015625, 0.001953125)
    """

    name: str
    exponent_bits: int
    mantissa_bits: int
    bias: int
    specials: Literal["ieee", "fn", "fnuz", "none"]

    def __post_init__(self) -> None:
        if self.specials not in ("ieee", "fn", "fnuz", "none"):
            raise ValueError(f"specials is 'ieee', 'fn', 'fnuz' or 'none', not {self.specials!r}")
        sized = 2 <= self.exponent_bits <= 8 and 1 <= self.mantissa_bits <= 16
        if not (sized and -126 <= self.min_exponent <= self.max_exponent <= 127):
            raise ValueError(
                f"the format {self.name!r} must have 2 to 8 exponent bits, 1 to 16 mantissa bits, "
                "and normal values within float32's"
            )

    @property
    def bits(self) -> int:
        """The width of one element."""
        return 1 + self.exponent_bits + self.mantissa_bits

    @property
    def min_exponent(self) -> int:
        """log2 of the smallest normal value."""
        return 1 - self.bias

    @property
    def max_exponent(self) -> int:
        """floor(log2) of the largest value."""
        return (1 << self.exponent_bits) - 1 - (self.specials == "ieee") - self.bias

    @property
    def max(self) -> float:
        """The largest finite value."""
        steps_short = 2 if self.specials == "fn" else 1
        return math.ldexp(2 - math.ldexp(steps_short, -self.mantissa_bits), self.max_exponent)

    @property
    def smallest_normal(self) -> float:
        """The smallest value with full precision."""
        return math.ldexp(1, self.min_exponent)

    @property
    def smallest_subnormal(self) -> float:
        """The smallest value above zero. Half of it, or less, rounds to zero."""
        return math.ldexp(1, self.min_exponent - self.mantissa_bits)


FORMATS = {
    row.name: row
    for row in (
        Format("fp16", 5, 10, 15, "ieee"),
        Format("bf16", 8, 7, 127, "ieee"),
        Format("e4m3", 4, 3, 7, "fn"),
        Format("e5m2", 5, 2, 15, "ieee"),
        Format("e4m3fnuz", 4, 3, 8, "fnuz"),
        Format("e5m2fnuz", 5, 2, 16, "fnuz"),
        Format("e3m2", 3, 2, 3, "none"),
        Format("e2m3", 2, 3, 1, "none"),
        Format("e2m1", 2, 1, 1, "none"),
    )
}

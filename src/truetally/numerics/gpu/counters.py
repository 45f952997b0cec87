"""A histogram that stays in registers.

Each element is a word with one bit set: that of its exponent modulo 32. Words are summed bit
position by bit position with carry-save adders, so plane `p` holds bit `p` of 32 counters, at
about two instructions an element. `tl.histogram` takes some seventy in Triton 3.6.
"""

# Triton types this code.
# mypy: ignore-errors

import triton
import triton.language as tl

from truetally.numerics.gpu import quads


@triton.jit
def add(plane, a, b):
    """Add two words to a plane. Return it, and the carry into the next."""
    return plane ^ a ^ b, (plane & a) | (plane & b) | (a & b)


@triton.jit
def increment(plane, a):
    return plane ^ a, plane & a


@triton.jit
def add_four(ones, twos, words):
    """Add the four words along the last axis. Return the planes, and the carry into the fours."""
    a, b, c, d = quads.split(words)
    ones, first = add(ones, a, b)
    ones, second = add(ones, c, d)
    twos, carry = add(twos, first, second)
    return ones, twos, carry


@triton.jit
def totals(p0, p1, p2, p3, p4, p5, p6, p7):
    """Return the 32 counts, summed over at most 256 threads."""
    bins = tl.arange(0, 32)
    counts = tl.zeros((32,), tl.int32)
    for bit in tl.static_range(8):
        # Four counters at a time, one to a byte.
        packed = _byte(p0, bit, 0) | _byte(p1, bit, 1) | _byte(p2, bit, 2) | _byte(p3, bit, 3)
        packed |= _byte(p4, bit, 4) | _byte(p5, bit, 5) | _byte(p6, bit, 6) | _byte(p7, bit, 7)
        even, odd = tl.sum(packed & 0x00FF00FF), tl.sum((packed >> 8) & 0x00FF00FF)
        count = (tl.where((bins & 8) == 0, even, odd) >> (bins & 16)) & 0xFFFF
        counts = tl.where((bins & 7) == bit, count, counts)
    return counts


@triton.jit
def _byte(plane, bit: tl.constexpr, place: tl.constexpr):
    return ((plane >> bit) & 0x01010101) << place

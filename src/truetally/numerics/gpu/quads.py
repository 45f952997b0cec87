"""Reductions over the last axis of four elements, which one thread holds.

They are spelled out because Triton 3.6 fails to compile several `tl.sum`s over such an axis in
one loop, in its pass that optimises thread locality.
"""

# Triton types this code.
# mypy: ignore-errors

import triton
import triton.language as tl


@triton.jit
def split(x):
    even, odd = tl.split(tl.reshape(x, (x.shape[0], x.shape[1], 2, 2)))
    a, b = tl.split(even)
    c, d = tl.split(odd)
    return a, b, c, d


@triton.jit
def repeat(x, like):
    """Undo `split`. Broadcasting would pass the values through shared memory."""
    x = tl.broadcast_to(x, (like.shape[0], like.shape[1]))
    return tl.reshape(tl.join(tl.join(x, x), tl.join(x, x)), like.shape)


@triton.jit
def total(x):
    a, b, c, d = split(x)
    return (a + b) + (c + d)


@triton.jit
def squares(x):
    a, b, c, d = split(x)
    return tl.fma(a, a, tl.fma(b, b, tl.fma(c, c, d * d)))


@triton.jit
def count(holds):
    # Counting in floats leaves the integer units, which have half the rate, to other work.
    return total(tl.where(holds, 1.0, 0.0))


@triton.jit
def smallest(x):
    a, b, c, d = split(x)
    return tl.minimum(tl.minimum(a, b), tl.minimum(c, d))


@triton.jit
def largest(x):
    a, b, c, d = split(x)
    return tl.maximum(tl.maximum(a, b), tl.maximum(c, d))

"""Scales for a whole tensor. They are float32 scalars that stay on the tensor's device."""

import torch
from torch import Tensor

from truetally.numerics import pieces

FLOAT32_MAX = torch.finfo(torch.float32).max
# Keeps the product of NVFP4's two scales, and its reciprocal, within float32.
_SMALLEST_NVFP4_SCALE = 2.0**-117


def amax(x: Tensor) -> Tensor:
    """Return the largest magnitude: 0 for no elements, and not finite if any is not."""
    peak = None
    for low, high in pieces.extremes(x):
        own = torch.maximum(high, -low)
        peak = own if peak is None else torch.maximum(peak, own)
    return x.new_zeros((), dtype=torch.float32) if peak is None else peak.float()


def reaching(ceiling: float, peak: Tensor, otherwise: Tensor | float = 1.0) -> Tensor:
    """Return the scale that takes `peak` to `ceiling`, or `otherwise` if it is 0 or not finite."""
    # `number / tensor` would multiply by a rounded reciprocal.
    scale = (torch.full_like(peak, ceiling) / peak).clamp(max=FLOAT32_MAX)
    return torch.where((peak > 0) & (scale > 0), scale, otherwise)


def nvfp4(peak: Tensor) -> Tensor:
    """Return what NVFP4's block scales are multiples of: amax / (448 · 6)."""
    unit = (peak / torch.full_like(peak, 448.0 * 6)).clamp(min=_SMALLEST_NVFP4_SCALE)
    return torch.where((peak > 0) & (peak <= FLOAT32_MAX), unit, 1.0)


class AmaxHistory:
    """The amax of one tensor over its last `length` steps, and the scale that follows from it."""

    def __init__(self, length: int, ceiling: float) -> None:
        self._length = length
        self._ceiling = ceiling
        self._steps = 0
        self._ring: Tensor | None = None
        self._open: Tensor | None = None
        self._scale: Tensor | float = 1.0

    def observe(self, x: Tensor) -> Tensor | float:
        """Note this step's tensor, or one of its micro-batches, and return its scale."""
        peak = amax(x)
        self._open = peak if self._open is None else torch.maximum(self._open.to(x.device), peak)
        if isinstance(self._scale, Tensor):
            self._scale = self._scale.to(x.device)
        return self._scale

    def step(self) -> None:
        """Work out the next step's scale, if the tensor was seen in this one."""
        if self._open is None:
            return
        peak, self._open = self._open, None
        # A new ring each step, as one made under inference mode could not be written outside it.
        ring = peak.new_zeros(self._length) if self._ring is None else self._ring.to(peak.device)
        self._ring = ring.select_scatter(peak, 0, self._steps % self._length)
        self._steps += 1
        self._scale = reaching(self._ceiling, self._ring.amax(), self._scale)

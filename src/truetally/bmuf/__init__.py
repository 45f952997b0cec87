"""Block-momentum model averaging, for replicas that sync rarely."""

from truetally.bmuf.averager import BlockMomentumAverager

__all__ = ["BlockMomentumAverager"]

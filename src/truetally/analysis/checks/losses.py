"""Which of a run's losses should fall, and how small a change in one is of no account."""

import numpy as np

from truetally.analysis.curves import Curve, Curves
from truetally.analysis.finding import listed
from truetally.keys import Role

# Near zero, a loss doubles by rounding or by chance.
_SHARE_OF_THE_START = 0.1
_MOST_NATS = 0.25  # which matter, however high the start was
_LAST_DECIMALS = 10


def falling_losses(curves: Curves) -> list[Curve]:
    """Return the training losses that fall in a sound run. A policy's loss is none of them."""
    if curves.reward is not None:
        return []
    losses = curves.losses_to_judge
    if len(losses) == 1 and losses[0].key != "policy_loss":
        return losses
    return [loss for loss in losses if curves.roles[loss.key] is not Role.PENALTY]


def summed(parts: list[Curve]) -> Curve:
    """Return the sum of a loss's parts, at the steps of the first."""
    first, *rest = (part.finite for part in parts)
    others = (np.interp(first.steps, part.steps, part.values) for part in rest if len(part))
    key = f"the sum of {listed([part.key for part in parts])}" if rest else first.key
    return Curve(key, first.windows, first.steps, sum(others, first.values), first.undefined)


def negligible(loss: Curve) -> float:
    """Return a change too small to matter."""
    small = min(_SHARE_OF_THE_START * abs(loss.start), _MOST_NATS)
    return max(small, _LAST_DECIMALS * loss.resolution)

"""What the detectors of next-token prediction share: how targets lie against inputs."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import Tensor

    from truetally.guarding.calls import Call
    from truetally.guarding.tokens import Tokens

OFFSETS = 0, 1, 2
_FEWEST_TARGETS = 16
_MOST, _CHANCE = 0.9, 0.5  # shares of the targets


def agreements(tokens: Tokens, axis: int = 1) -> list[tuple[Tensor, Tensor]]:
    """Return what `offset_of` takes."""
    return [tokens.agreement(offset, axis) for offset in OFFSETS]


def offset_of(counts: Sequence[tuple[int, int]]) -> int | None:
    """Return how far ahead of its position each target is in the input, if that is clear.

    >>> offset_of([(3, 64), (63, 63), (2, 62)]), offset_of([(64, 64), (0, 63), (62, 62)])
    (1, None)
    """
    shares = [agreeing / max(targets, _FEWEST_TARGETS) for agreeing, targets in counts]
    likely = [offset for offset in OFFSETS if shares[offset] >= _CHANCE]
    return likely[0] if len(likely) == 1 and shares[likely[0]] >= _MOST else None


def tokens_of(calls: Iterable[Call]) -> list[Tokens]:
    return [tokens for call in calls for tokens in call.tokens]

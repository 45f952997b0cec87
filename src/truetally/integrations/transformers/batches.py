"""What a batch holds: its tokens, and the rows that only repeat others to even the ranks out."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from truetally.integrations.transformers import internals
from truetally.integrations.transformers.scalars import count_true
from truetally.recording.tally import Tally
from truetally.speed import token_mask
from truetally.states.elementwise import IGNORED


class Padding(NamedTuple):
    """Of this rank's `size` samples the first `real` are new, and the others repeats.

    A size of 0 says that there may be repeats, and nobody knows which.
    """

    real: int
    size: int

    def keeps(self, rows: int) -> list[bool]:
        """Flag the real ones of so many rows. DPO has all chosen rows, then all rejected ones."""
        return [row % self.size < self.real for row in range(rows)]


UNKNOWN, ALL_REPEATS = Padding(0, 0), Padding(0, 1)


class Filled(NamedTuple):
    """The ranks' last batches, of `size` samples each, of which only the first `real` are new."""

    real: int
    size: int

    def padding(self, shard: int) -> Padding | None:
        """Describe one rank's batch, or return `None` if it has no repeats."""
        if not self.size:
            return UNKNOWN
        real = self.real - shard * self.size
        return Padding(max(real, 0), self.size) if real < self.size else None


def find_filled(loader: Any, batch: object, shards: int) -> Filled | None:
    """Describe the batches that a loader has just given, if they hold repeats on any rank."""
    if shards == 1 or not internals.is_at_end(loader):
        return None
    if internals.is_sharded_stream(loader):
        return Filled(0, 0)
    if (remainder := internals.dispatched_remainder(loader)) is not None:
        return Filled(remainder, size_of(batch)) if remainder > 0 and remainder % shards else None
    epoch = internals.epoch_of(loader)
    if epoch is None or not epoch.is_filled or not epoch.samples % epoch.together:
        return None
    return Filled(epoch.samples % epoch.together, epoch.together // shards)


def size_of(batch: Any) -> int:
    """Return the rows of a batch's first part that has any."""
    if isinstance(batch, Mapping):
        return next(filter(None, map(size_of, batch.values())), 0)
    return len(batch) if _is_batched(batch) else 0


def has_rows(batch: object, rows: int) -> bool:
    """Whether each part of a batch has so many rows. A padding-free batch has one in all."""
    if isinstance(batch, Mapping):
        return all(has_rows(part, rows) for part in batch.values())
    return not _is_batched(batch) or len(batch) == rows  # type: ignore[arg-type]


def rows_of(batch: Any, rows: slice) -> Any:
    """Return the batch of these samples."""
    if isinstance(batch, Mapping):
        return {key: rows_of(part, rows) for key, part in batch.items()}
    return batch[rows] if _is_batched(batch) else batch


def real_part(mask: Tensor, padding: Padding | None) -> Tensor:
    """Clear the repeated rows of a mask."""
    if padding is None:
        return mask
    keep = torch.arange(len(mask), device=mask.device) % padding.size < padding.real
    return mask * keep.reshape(-1, *[1] * (mask.ndim - 1))


def record_tokens(tally: Tally, batch: object, padding: Padding | None, pad: int | None) -> None:
    """Record the input's real tokens, and all of its positions. Repeated rows are padding.

    `pad` is the token with which the collator fills a row.
    """
    if not isinstance(batch, Mapping):
        return
    ids, mask = batch.get("input_ids"), batch.get("attention_mask")
    if not isinstance(ids, Tensor) or ids.ndim < 2:
        return
    if mask is None:
        mask = None if pad is None else _packed_tokens(batch, ids, pad)
    elif not isinstance(mask, Tensor):
        mask = token_mask(mask) if isinstance(mask, Mapping) or hasattr(mask, "shape") else None
    elif mask.ndim > ids.ndim:
        mask = token_mask(mask)
    if mask is not None and mask.shape == ids.shape:
        tally.rate("tokens", count_true(real_part(mask, padding)))
    else:
        rows = len(ids) if padding is None else sum(padding.keeps(len(ids)))
        tally.rate("tokens", rows * ids.shape[1:].numel())
    tally.rate("padded_tokens", ids.numel())


def _packed_tokens(batch: Mapping[str, Any], ids: Tensor, pad: int) -> Tensor | None:
    """Without a mask, a row's padding is its last sequences that hold only unlabelled pads."""
    positions, labels = batch.get("position_ids"), batch.get("labels")
    if not all(
        isinstance(part, Tensor) and part.shape == ids.shape for part in (positions, labels)
    ):
        return None
    is_other = (ids != pad) | (labels != IGNORED)
    is_trailing = is_other.flip(-1).cumsum(-1).flip(-1) == 0
    return (is_trailing & (positions == 0)).cumsum(-1) == 0


def _is_batched(value: object) -> bool:
    return isinstance(value, list | tuple) or getattr(value, "ndim", 0) > 0

"""What a batch holds: its tokens, and the rows that only repeat others to even the ranks out."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from accelerate.data_loader import DataLoaderDispatcher, DataLoaderShard, IterableDatasetShard
from torch import Tensor
from transformers.trainer_pt_utils import find_batch_size

from truetally.integrations.transformers.objectives import Inputs, count_true
from truetally.recording import Tally


class Padding(NamedTuple):
    """Some rank's last batch ends in repeated samples.

    `rows` is how many of this rank's rows are real, or `None` for all. Where `problem` is set,
    they could not be told apart, and that says what to do about it.
    """

    rows: int | None
    problem: str = ""


def find_padding(loader: Any, batch: Inputs, shard: int, shards: int) -> Padding | None:
    """Describe a loader's last batch. All ranks agree on whether it is `None`."""
    if shards == 1:
        return None
    if isinstance(loader.dataset, IterableDatasetShard):
        return Padding(None, "an IterableDataset needs dispatch_batches=True")
    if isinstance(loader, DataLoaderShard):
        # Not `loader.remainder`, which before Accelerate 1.16 is wrong in a resumed epoch.
        together = _padded_to(loader.batch_sampler)
        remainder = together and loader.total_dataset_length % together
        size = together // shards
    elif isinstance(loader, DataLoaderDispatcher) and loader.remainder % shards:
        remainder = loader.remainder
        size = find_batch_size(batch)  # type: ignore[no-untyped-call]
    else:
        return None
    if remainder <= 0:
        return None
    real = remainder - shard * size
    if real >= size:
        return Padding(None)
    if real > 0 and not _has_rows(batch, size):
        return Padding(None, "its rows are not its samples, so set per_device_eval_batch_size=1")
    return Padding(max(real, 0))


def first_rows(batch: Inputs, rows: int) -> dict[str, Any]:
    """Return the batch of the first `rows` samples."""
    return {key: _first_rows(value, rows) for key, value in batch.items()}


def record_tokens(tally: Tally, batch: Inputs, rows: int | None) -> None:
    """Record the input's real tokens, and all of its positions. Repeated rows are padding."""
    ids, mask = batch.get("input_ids"), batch.get("attention_mask")
    if not isinstance(ids, Tensor) or ids.ndim < 2:
        return
    if isinstance(mask, Tensor) and mask.shape == ids.shape:
        tally.rate("tokens", count_true(mask if rows is None else mask[:rows]))
    else:
        tally.rate("tokens", ids.numel() if rows is None else rows * math.prod(ids.shape[1:]))
    tally.rate("padded_tokens", ids.numel())


def _padded_to(sampler: Any) -> int:
    """Return the samples that all ranks' last batches are filled up to, or 0 if they are not."""
    while sampler is not None and not hasattr(sampler, "even_batches"):
        sampler = getattr(sampler, "batch_sampler", None)  # a resume wraps it
    if sampler is None or not sampler.even_batches or sampler.drop_last or not sampler.batch_size:
        return 0
    shards = sampler.num_processes
    return int(sampler.batch_size * (1 if sampler.split_batches else shards)) if shards > 1 else 0


def _first_rows(value: Any, rows: int) -> Any:
    if isinstance(value, Mapping):
        return first_rows(value, rows)
    return value[:rows] if _is_batched(value) else value


def _has_rows(value: Any, rows: int) -> bool:
    if isinstance(value, Mapping):
        return all(_has_rows(part, rows) for part in value.values())
    return not _is_batched(value) or len(value) == rows


def _is_batched(value: Any) -> bool:
    return isinstance(value, list | tuple) or getattr(value, "ndim", 0) > 0

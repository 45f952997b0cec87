"""An evaluation's last batch, for figures that cannot be taken apart by row once a step has run.

One rank's last batch may hold real samples and then repeats. Every rank cuts its batch at that
row, and runs both parts. So the ranks' shapes and collectives stay alike, and each part is either
real or recorded by nobody.
"""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from accelerate.utils import gather_object
from torch import Tensor

from truetally.errors import reraise_interruption
from truetally.integrations.transformers import batches
from truetally.integrations.transformers.batches import ALL_REPEATS, Padding
from truetally.integrations.transformers.losses import Losses
from truetally.random_state import RandomState
from truetally.states.elementwise import IGNORED

_FAILED = "the step fails on a part of the last batch, which would have left the repeats out"
_GATHERED = "it is a mean over all ranks' rows, and the last batch's repeats are among them"


def in_parts(
    run: Callable[[Any, Padding | None], Any],
    inputs: Any,
    cut: int,
    real: int,
    losses: Losses,
    args: Any,
) -> tuple[Any, list[Any], bool]:
    """Return the step's result, the parts' losses, and whether all ranks could run the parts.

    This rank has `real` rows that are no repeats. Where the parts would change what the Trainer
    gets or what training draws, the whole batch runs after them, and is not recorded.
    """
    state, results, result = RandomState.of(args.device), [], None
    parts = [batches.rows_of(inputs, rows) for rows in (slice(cut), slice(cut, None))]
    try:
        weights = [float((losses.weight or _count)(part)) for part in parts]
        for part, start in zip(parts, (0, cut), strict=True):
            results.append(run(part, None if start < real else ALL_REPEATS))
        result = _joined(results, weights)
    except Exception as error:  # the whole batch raises it again, if that is at fault too
        reraise_interruption(error)
    losses.settle()
    needs_whole = state.restore() or losses.has_given_up or "loss" in args.include_for_metrics
    ranks = gather_object([(len(results) == len(parts), needs_whole or result is None)])
    has_run = all(has_run for has_run, _ in ranks)
    if not has_run:
        losses.give_up(_FAILED)
    if any(needs_whole for _, needs_whole in ranks):
        result = run(inputs, ALL_REPEATS)
    return result, [part[0] for part in results], has_run


def refuse_if_gathered(latest: list[Any], losses: Losses) -> None:
    """Give up a declared loss that changes from batch to batch, and is the same on all ranks."""
    ours = [float(loss.mean()) for loss in latest if isinstance(loss, Tensor)]
    if all(theirs == ours for theirs in gather_object([ours])) and len(set(ours)) > 1:
        losses.give_up(_GATHERED)


def _joined(results: list[Any], weights: list[float]) -> Any:
    losses, *others = zip(*results, strict=True)
    counted = [(loss, w) for loss, w in zip(losses, weights, strict=True) if w and loss is not None]
    loss = sum(loss * (w / sum(weights)) for loss, w in counted) if counted else losses[0]
    return loss, *map(_concatenated, others)


def _count(batch: Mapping[str, Any]) -> Any:
    labels = batch.get("labels")
    return (labels != IGNORED).sum() if isinstance(labels, Tensor) else batches.size_of(batch)


def _concatenated(parts: tuple[Any, ...]) -> Any:
    """Join the parts' outputs. It raises for one that is not by row, or not of one width."""
    first = parts[0]
    if isinstance(first, Mapping):
        return {key: _concatenated(tuple(part[key] for part in parts)) for key in first}
    if isinstance(first, list | tuple):
        return type(first)(map(_concatenated, zip(*parts, strict=True)))
    return None if first is None else torch.cat(parts)

"""Sums of squares for `Tally.norm`."""

from collections import defaultdict
from collections.abc import ItemsView, Iterable
from typing import Any

import numpy as np

from truetally.reduce.operands import is_tensor, operand


def shards_of(nested: Any) -> list[Any]:
    """Return the tensors and arrays in any nest of iterables and dicts."""
    if hasattr(nested, "shape") or isinstance(nested, str) or not isinstance(nested, Iterable):
        return [] if nested is None else [nested]
    if isinstance(nested, ItemsView):  # whose keys may be numbers
        nested = dict(nested)
    if not hasattr(nested, "keys"):
        return [shard for item in nested for shard in shards_of(item)]
    shards = shards_of(list(nested.values()))
    if len({hasattr(shard, "shape") for shard in shards}) > 1:
        raise TypeError(
            "norm() got a dict with both tensors and other things, as an optimizer's group has; "
            "pass the tensors alone"
        )
    return shards


def sum_of_squares(shards: Iterable[Any]) -> Any:
    """Return Σ x² in float64: a number, or a tensor if any shard lies on a device."""
    on_host = 0.0
    on_device: dict[Any, list[Any]] = defaultdict(list)
    for shard in shards:
        values = operand(shard, "shard")
        if is_tensor(values):
            on_device[values.device].append(values)
        else:
            flat = np.asarray(values, dtype=np.float64).reshape(-1)
            with np.errstate(all="ignore"):
                on_host += float(np.einsum("i,i", flat, flat))
    if not on_device:
        return on_host

    import torch

    from truetally import internals

    first, wide = next(iter(on_device)), torch.float64
    total: Any = on_host
    for tensors in on_device.values():
        floats = [
            t if t.is_floating_point() and t.element_size() > 1 else t.to(wide) for t in tensors
        ]
        norms = torch.stack(
            internals.foreach_norm(floats, 2, dtype=wide)
        )  # one kernel for them all
        total = total + norms.square().sum().to(first, non_blocking=True)
    return total

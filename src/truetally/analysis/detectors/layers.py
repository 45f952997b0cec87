"""Tells what sort of layer a module is, by the names of torch's classes."""

from __future__ import annotations

import functools
from typing import Any

DROPOUTS = ("Dropout", "Dropout1d", "Dropout2d", "Dropout3d", "AlphaDropout", "FeatureAlphaDropout")
BATCH_NORMS = ("BatchNorm1d", "BatchNorm2d", "BatchNorm3d", "SyncBatchNorm")
OVER_TIME = ("RNNBase", "MultiheadAttention")


def is_a(thing: object, *names: str) -> bool:
    """Tell whether something is an instance of one of torch's classes with these names."""
    return not _torch_classes(type(thing)).isdisjoint(names)  # type: ignore[arg-type]


def has_dropout(module: Any) -> bool:
    """Tell whether a module itself drops anything while it trains."""
    if is_a(module, "ScriptModule"):  # a trace keeps the mode that it was made in
        return False
    if is_a(module, *DROPOUTS):
        return bool(module.p > 0)
    if is_a(module, *OVER_TIME):
        return bool(module.dropout > 0)
    rate = vars(module).get("attention_dropout")  # as in Transformers' models
    return isinstance(rate, float) and rate > 0


def has_batch_statistics(module: Any) -> bool:
    return is_a(module, *BATCH_NORMS) or vars(module).get("track_running_stats") is True


def depends_on_mode(module: Any) -> bool:
    """Tell whether `eval()` changes what a module computes."""
    return has_dropout(module) or has_batch_statistics(module)


def is_time_first(module: Any) -> bool:
    """Tell a recurrent or attention layer that takes (time, batch, features)."""
    return is_a(module, *OVER_TIME) and not module.batch_first


def learns(module: Any) -> bool:
    """Tell whether a module has a trainable parameter of its own."""
    return any(parameter.requires_grad for parameter in module.parameters(recurse=False))


@functools.lru_cache(maxsize=1024)
def _torch_classes(cls: type) -> frozenset[str]:
    return frozenset(c.__name__ for c in cls.__mro__ if c.__module__.startswith("torch"))

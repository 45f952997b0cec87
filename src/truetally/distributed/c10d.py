"""What the exchange needs from `torch.distributed` beyond its documented interface."""

from datetime import timedelta
from typing import Any

import torch

from truetally.private import Private
from truetally.states import Undefined

dist: Any = torch.distributed  # its stubs lack much of the stores and of gloo

_DEFAULT_SECONDS = 1800.0
_NO_TIMEOUT = "without timeout=, ranks wait 30 minutes for each other, whatever the group's limit"

_STORE = Private(
    "torch.distributed.distributed_c10d",
    "_get_default_store",
    "ranks talk through the training's process group, so flush_async waits",
)
_BACKEND = Private("torch.distributed.ProcessGroup", "_get_backend", _NO_TIMEOUT)
_TIMEOUT = Private("torch.distributed.ProcessGroupGloo._Options", "_timeout", _NO_TIMEOUT)
_SEQUENCE_NUMBER = Private(
    "torch.distributed.ProcessGroupGloo",
    "_get_sequence_number_for_group",
    "collectives are not counted",
)
# The wait has a limit of its own, so nothing is lost without this.
_GATHER_OPTIONS = Private("torch._C._distributed_c10d", "AllgatherOptions")


def has_store() -> bool:
    """Tell whether `default_store` can be used."""
    return _STORE.get() is not None


def default_store() -> Any:
    """Return the store through which the default group met, or raise `RuntimeError`."""
    if not has_store():
        raise RuntimeError("this torch does not give out its store")
    return _STORE.get()()


def device_of(group: Any) -> torch.device:
    """Return the device that a group sends from: the CPU if it can, or else its `device_id`.

    Without a `device_id` it has no index, which means the current device.
    """
    types = [pair.partition(":")[0] for pair in dist.get_backend_config(group).split(",")]
    if "cpu" in types:
        return torch.device("cpu")
    return bound_device(group) or torch.device(types[0])


def bound_device(group: Any) -> torch.device | None:
    """Return the `device_id` that a group, or the default one, was made with."""
    devices = (getattr(g, "bound_device_id", None) for g in (group, dist.group.WORLD))
    return next(filter(None, devices), None)


def timeout_of(group: Any) -> float:
    """Return the seconds that a group allows a collective, or torch's default."""
    if (backend_on := _BACKEND.of(group)) is None:
        return _DEFAULT_SECONDS
    try:
        options = backend_on(device_of(group)).options
    except (AttributeError, RuntimeError):  # MPI, and the wrapper of torch's debug mode
        return _DEFAULT_SECONDS
    limit = options and _TIMEOUT.of(options)
    return float(limit.total_seconds()) if limit else _DEFAULT_SECONDS


def gather_options(timeout: float | None) -> list[Any]:
    """Return the last arguments of `allgather`, which make newer gloo end a late one itself."""
    if not timeout or (make := _GATHER_OPTIONS.get()) is None:
        return []
    options = make()
    options.timeout = timedelta(seconds=timeout)
    return [options]


def collectives(group: Any) -> Any:
    """Return how many collectives a group has begun, or `Undefined`."""
    count = _SEQUENCE_NUMBER.of(group)
    return count() if count else Undefined("this torch does not count collectives")

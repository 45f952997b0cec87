"""The one operator, and the choice of its body on each device.

A GPU takes the Triton body once that has compiled there and agreed with the plain one on a probe.
`TRUETALLY_TRITON=1` takes it on trust, and `TRUETALLY_TRITON=0` never tries it.
"""

import functools
import importlib
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from truetally.errors import reraise_interruption
from truetally.reduce import plain
from truetally.reduce.fallback import TritonKernel, is_forced

KERNEL = TritonKernel("recording")

# Whether each device takes the Triton body. One whose probe is still unread is not listed.
_VERDICTS: dict[torch.device, bool] = {}

LIBRARY = torch.library.Library("truetally", "FRAGMENT")
LIBRARY.define(
    "reduce(Tensor(a!) rows, Tensor(b!)? counts, Tensor values, Tensor? weights, Scalar? weight, "
    "Tensor? mask, Tensor? ids, int reductions, bool summed, int bins, bool triton) -> ()"
)


def takes_triton(device: torch.device) -> bool:
    """Tell whether the operator runs its Triton body on this device."""
    return _VERDICTS.get(device, False) and device not in KERNEL.refused


def probe(device: torch.device) -> list[Tensor]:
    """Launch both bodies on awkward data, if need be. Return what `judge` will have to see."""
    if device in _VERDICTS or not KERNEL.may_try(device) or is_forced():
        _VERDICTS.setdefault(device, KERNEL.may_try(device))
        return []
    try:
        return list(_triton_body().probe(device))
    except Exception as error:  # no Triton, no C compiler, or a card that is too old
        reraise_interruption(error)
        KERNEL.refuse(device, repr(error))
        return []


def judge(device: torch.device, arrays: Sequence[Any]) -> None:
    """Decide a device's body from the host's copies of what `probe` gave."""
    if _triton_body().agrees(arrays):
        _VERDICTS.setdefault(device, True)
    else:
        KERNEL.refuse(device, "they gave other figures on a probe")


def fold(held: Tensor, rows: Tensor, dropped: Tensor | None) -> None:
    """Merge `rows` into `held[0]`, or into `held[1]` if `dropped` holds 1, and clear them."""
    _run("fold", takes_triton(rows.device), held, rows, dropped)


def _reduce(*arguments: Any) -> None:
    rows, counts, values, weights, weight, *rest, triton = arguments
    _run("reduce", triton, rows, counts, values, weight if weights is None else weights, *rest)


def _run(name: str, triton: bool, rows: Tensor, *arguments: Any) -> None:
    if triton:
        try:
            getattr(_triton_body(), name)(rows, *arguments)
            return
        except Exception as error:  # each new dtype is compiled when it first comes
            reraise_interruption(error)
            if is_forced() or isinstance(error, torch.OutOfMemoryError):
                raise
            KERNEL.refuse(rows.device, repr(error))
    getattr(plain, name)(rows, *arguments)


@functools.cache
def _triton_body() -> Any:
    return importlib.import_module("truetally.reduce.triton_body")


LIBRARY.impl("reduce", _reduce, "CompositeExplicitAutograd")
torch.library.register_fake("truetally::reduce", lambda *_: None, lib=LIBRARY)

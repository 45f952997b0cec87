"""Recording inside `torch.compile`: the graph gets one opaque operator, which records when it runs.

The operator declares that it changes a token, so that no compiler drops it. The token's value says
which Tally to record in, and the phase or step is whichever is current then. So the graph depends
on nothing that changes from step to step.
"""

import ast
import functools
import itertools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

_LIBRARY = torch.library.Library("truetally", "FRAGMENT")
_LIBRARY.define("record(Tensor(a!) token, str call, Tensor[] parts) -> ()")

_HANDLES = itertools.count()
_RECEIVERS: dict[int, "weakref.WeakMethod[Callable[..., None]]"] = {}


class Emitter:
    """Puts calls of `receiver`, a bound method, into the graph that is being traced."""

    def __init__(self, receiver: Callable[..., None]) -> None:
        handle = next(_HANDLES)
        _RECEIVERS[handle] = weakref.WeakMethod(receiver, lambda _: _RECEIVERS.pop(handle, None))
        with torch.inference_mode(False):
            self._token = torch.tensor(handle, device="cpu")

    def emit(self, constants: tuple[Any, ...], parts: Sequence[Any]) -> None:
        """Have the graph call `receiver(constants, parts)`. A part may be a number or None."""
        call = f"{(constants, tuple(part is not None for part in parts))}"
        tensors = [_as_tensor(part) for part in parts if part is not None]
        torch.ops.truetally.record(self._token, call, tensors)


def _as_tensor(part: Any) -> Tensor:
    if isinstance(part, Tensor):
        return part.detach()
    # A number that is passed as a tensor may change without a recompilation.
    return torch.scalar_tensor(
        part, dtype=torch.float64 if isinstance(part, float) else torch.int64
    )


_parse = functools.cache(ast.literal_eval)


def _record(token: Tensor, call: str, tensors: list[Tensor]) -> None:
    reference = _RECEIVERS.get(int(token))
    receiver = None if reference is None else reference()
    if receiver is not None:
        constants, present = _parse(call)
        given = iter(tensors)
        receiver(constants, [next(given) if there else None for there in present])


_LIBRARY.impl("record", _record, "CompositeExplicitAutograd")
torch.library.register_fake("truetally::record", lambda *_: None, lib=_LIBRARY)

"""Recording inside `torch.compile`: the graph gets one opaque operator, which records when it runs.

The operator declares that it changes a token, so that no compiler drops it. The phase or step is
whichever is current when it runs, so the graph depends on nothing that changes from step to step.

For tensors on a GPU the token and any floats lie there too, so that `mode="reduce-overhead"` can
capture the operator with the rest. Any other call has its token on the host, and stays uncaptured.
"""

import ast
import functools
import itertools
import types
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from truetally import internals

GRAPH_DEVICES = {"cuda"}

_LIBRARY = torch.library.Library("truetally", "FRAGMENT")
_LIBRARY.define(
    "record(Tensor(a!) token, SymInt handle, str call, Tensor[] parts, SymInt[] digits) -> ()"
)
# FLOPs outgrow int64, and asking whether an integer has would tie the graph to its value. So each
# goes as three digits in this base, which the graph works out in Python's own integers.
_BASE = 1 << 62
_ABSENT, _INTEGER, _TENSOR = "-", "i", "t"

_HANDLES = itertools.count()
_RECEIVERS: dict[int, "weakref.WeakMethod[Callable[..., None]]"] = {}
_TOKENS = types.SimpleNamespace()


class Emitter:
    """Puts calls of `receiver`, a bound method, into the graph that is being traced."""

    def __init__(self, receiver: Callable[..., None]) -> None:
        self._handle = handle = next(_HANDLES)
        _RECEIVERS[handle] = weakref.WeakMethod(receiver, lambda _: _RECEIVERS.pop(handle, None))
        with torch.inference_mode(False):
            # It holds the handle, so that another Tally needs no other graph.
            self._token = torch.tensor(handle, device="cpu")

    def emit(self, constants: tuple[Any, ...], parts: Sequence[Any]) -> None:
        """Have the graph call `receiver(constants, parts)`. A part may be a number or None."""
        token, handle = self._token, -1
        devices = [part.device for part in parts if isinstance(part, Tensor)]
        if devices and all(device.type in GRAPH_DEVICES for device in devices):
            token, handle = getattr(_TOKENS, _make_token(str(devices[0]))), self._handle
        tensors, digits, forms = [], [], ""
        for part in parts:
            if part is None:
                forms += _ABSENT
            elif isinstance(part, int) and not isinstance(part, bool):
                digits += [part % _BASE, part // _BASE % _BASE, part // _BASE // _BASE]
                forms += _INTEGER
            else:
                tensors.append(_as_tensor(part, token.device))
                forms += _TENSOR
        torch.ops.truetally.record(token, handle, f"{(constants, forms)}", tensors, digits)


@internals.runs_while_tracing
def _make_token(device: str) -> str:
    name = device.replace(":", "_")
    if not hasattr(_TOKENS, name):
        with torch.inference_mode(False):
            setattr(_TOKENS, name, torch.zeros((), device=device))
        # A graph may change only inputs whose address is fixed.
        internals.keep_address(getattr(_TOKENS, name))
    return name


def _as_tensor(part: Any, device: torch.device) -> Tensor:
    if isinstance(part, Tensor):
        return part.detach()
    # A number that is passed as a tensor may change without a recompilation.
    dtype = torch.float64 if isinstance(part, float) else torch.int64
    return torch.scalar_tensor(part, dtype=dtype, device=device)


_parse = functools.cache(ast.literal_eval)


def _record(
    token: Tensor, handle: int, call: str, tensors: list[Tensor], digits: list[int]
) -> None:
    reference = _RECEIVERS.get(int(token) if handle < 0 else handle)
    receiver = None if reference is None else reference()
    if receiver is not None:
        constants, forms = _parse(call)
        given: dict[str, Iterator[Any]] = {
            _ABSENT: itertools.repeat(None),
            _INTEGER: map(_integer, digits[::3], digits[1::3], digits[2::3]),
            _TENSOR: iter(tensors),
        }
        receiver(constants, [next(given[form]) for form in forms])


def _integer(low: int, middle: int, high: int) -> int:
    return (high * _BASE + middle) * _BASE + low


_LIBRARY.impl("record", _record, "CompositeExplicitAutograd")
torch.library.register_fake("truetally::record", lambda *_: None, lib=_LIBRARY)

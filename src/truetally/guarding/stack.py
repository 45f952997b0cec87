"""What the call stack tells: the user's line, the loss of a backward pass, the loss scaler.

Only torch's own short-lived frames have their locals read, since that keeps them all alive.
"""

import functools
import inspect
import os
import sys
import sysconfig
import threading
from collections.abc import Iterator
from types import FrameType
from typing import Any

import torch

from truetally.analysis import stalls

# These may lie outside any site-packages, as a torch that was built from source does.
_LIBRARIES = (
    *(sysconfig.get_path(name) + os.sep for name in ("purelib", "platlib")),
    os.path.dirname(torch.__file__) + os.sep,
)
_BACKWARD, _GRAD = (
    inspect.unwrap(function).__code__ for function in (torch.autograd.backward, torch.autograd.grad)
)


@functools.cache
def is_users(file: str) -> bool:
    """Tell the user's own source from that of Python and of installed libraries."""
    return stalls.is_users(file) and not file.startswith(_LIBRARIES)


def frames(thread: int | None = None) -> Iterator[FrameType]:
    """Yield a thread's frames, the innermost first. A device's backward pass has its own thread."""
    is_this = thread in (None, threading.get_ident())
    frame = sys._getframe(1) if is_this else sys._current_frames().get(thread or 0)
    while frame is not None:
        yield frame
        frame = frame.f_back


def users_line(thread: int | None = None) -> str:
    """Return where the user's code stands, as `train.py:42`, or "" if none is running."""
    found = next((f for f in frames(thread) if is_users(f.f_code.co_filename)), None)
    return place(found) if found else ""


def place(frame: FrameType) -> str:
    """Write a frame's file and line."""
    return f"{os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno}"


def backward_roots(thread: int) -> list[torch.Tensor] | None:
    """Return the tensors that the running backward pass began at, or None for `autograd.grad`."""
    calls = [frame for frame in frames(thread) if frame.f_code in (_BACKWARD, _GRAD)]
    if calls and calls[-1].f_code is _GRAD:
        return None
    given = calls[-1].f_locals.get("tensors") if calls else ()
    return [
        x for x in (given if isinstance(given, tuple | list) else [given]) if torch.is_tensor(x)
    ]


def stepping_scaler() -> Any:
    """Return the `GradScaler` whose `step` is running, if any."""
    step = inspect.unwrap(torch.amp.GradScaler.step).__code__
    return next((frame.f_locals.get("self") for frame in frames() if frame.f_code is step), None)

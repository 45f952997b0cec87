"""Hooks that cannot harm the run that they watch."""

from collections.abc import Callable
from typing import Any

import torch

from truetally.recording.context import is_capturing

Function = Callable[..., None]

_is_exporting = getattr(torch.compiler, "is_exporting", bool)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _eagerly(function: Function, args: tuple[Any, ...]) -> None:
    if not (_is_exporting() or is_capturing()):
        function(*args)


class Hook:
    """Calls `function` and changes nothing.

    While a compiler traces, it calls `traced` if there is one. A copy or a pickle of it, as in a
    copy of the model, does nothing.
    """

    __torch_unserializable__ = True  # or saving a hooked tensor warns

    def __init__(self, function: Function | None = None, traced: Function | None = None) -> None:
        self._function, self._traced = function, traced

    def __call__(self, *args: Any) -> None:
        if torch.compiler.is_dynamo_compiling():
            if self._traced is not None and not _is_exporting():
                self._traced(*args)
        elif self._function is not None:
            _eagerly(self._function, args)

    def __reduce__(self) -> tuple[Any, ...]:
        return Hook, ()

"""The hooks of the guard and the watcher, which leave a model an ordinary model.

A hook does nothing while the model is traced or exported, is left out of copies, pickles and
TorchScript, and keeps its own errors from the run.
"""

import functools
import inspect
import sys
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.hooks import RemovableHandle

from truetally import internals
from truetally.errors import TallyWarning, reraise_interruption

Function = Callable[..., Any]

# While one of these runs, a call of the model is no pass. That includes the plain call with which
# `torch.jit.trace` checks its graph, and which none of torch's flags tells.
_TRACERS = {
    id(inspect.unwrap(tracer).__code__)
    for tracer in (
        torch.jit.trace,
        torch.jit.trace_module,
        torch.fx.Tracer.trace,
        torch.export.export,
        getattr(torch.export, "export_for_training", torch.export.export),
    )
}


class Hook:
    """Calls `function` outside any compiled graph, or has the compiler trace `traced` instead."""

    __torch_unserializable__ = True  # or saving a hooked tensor warns

    def __init__(self, function: Function, traced: Function | None = None) -> None:
        self._function, self._traced = function, traced

    def __call__(self, *args: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            if is_traced():
                return None
            if self._traced is not None:
                return self._traced(*args)
        return _eagerly(self._function, args)

    def __reduce__(self) -> tuple[Any, ...]:
        """Be copied, where `attach` cannot prevent it, as a builtin that does nothing."""
        return getattr, (None, "__init__")

    def attach(self, owner: Any, register: str, **options: bool) -> RemovableHandle:
        """Register with a module or an optimizer, by its method's name, and stay out of copies."""
        # `torch.compile(model)` calls the model's hooks outside its graph, and would compile each.
        internals.never_compile_alone(Hook.__call__)
        if is_scripted(owner):  # it refuses new hooks, though a call from Python runs them
            handle: RemovableHandle = getattr(nn.Module, register)(owner, self, **options)
        else:
            handle = getattr(owner, register)(self, **options)
        _hide(handle, from_scripts=isinstance(owner, nn.Module))
        return handle


class Shield:
    """Keeps errors from the run. `failed` takes the first, and the hooks then do nothing."""

    def __init__(self, failed: Callable[[Exception], None]) -> None:
        self._failed = failed
        self.has_failed = False

    def hook(self, function: Function, traced: Function | None = None) -> Hook:
        """Return a hook that changes nothing."""
        return Hook(functools.partial(self._observe, function), traced)

    def call(self, function: Function, *args: Any) -> Any:
        """Return what a function returns, or None if it raises."""
        try:
            return function(*args)
        except Exception as error:
            # The user has made warnings errors, or checkpointing is cutting a recomputation short.
            if isinstance(error, TallyWarning) or type(error).__module__ == checkpoint.__module__:
                raise
            reraise_interruption(error)
            if not self.has_failed:
                self.has_failed = True
                self._failed(error)
            return None

    def _observe(self, function: Function, *args: Any) -> None:
        if not self.has_failed:
            self.call(function, *args)


def idle(*_: object) -> None:
    """Be traced in place of a hook that a compiled graph can do without."""


def is_scripted(module: object) -> bool:
    """Tell whether a module is TorchScript, which calls its parts without Python."""
    return isinstance(module, torch.jit.ScriptModule)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _eagerly(function: Function, args: tuple[Any, ...]) -> Any:
    return None if is_traced() else function(*args)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def is_traced() -> bool:
    """Tell whether the model is being turned into a program that will run without truetally."""
    if torch.jit.is_tracing() or getattr(torch.compiler, "is_exporting", bool)():  # type: ignore[attr-defined,no-untyped-call]
        return True
    frame = inspect.currentframe()
    while frame is not None and id(frame.f_code) not in _TRACERS:
        frame = frame.f_back
    return frame is not None


def _hide(handle: RemovableHandle, from_scripts: bool) -> None:
    """Have the tables that hold a hook and its options leave out all of ours when they are copied.

    `pickle` and `copy` read a table by `__reduce_ex__`. TorchScript and quantisation read it by
    `values`. The methods go on the tables themselves, as other tables in their place would cut off
    the handles of the user's own hooks.
    """
    tables = internals.hook_tables(handle)
    for table in tables:
        table.__reduce_ex__ = functools.partial(_reduced, table, tables[0])
    if tables and from_scripts:
        tables[0].values = functools.partial(_values, tables[0])


def _reduced(table: Any, hooks: Any, protocol: int) -> tuple[Any, ...]:
    kept = [(key, value) for key, value in table.items() if not isinstance(hooks.get(key), Hook)]
    return OrderedDict, (), None, None, iter(kept)


def _values(hooks: Any) -> list[Any]:
    # A module's call reads `items`, but must see every hook whichever it reads.
    is_called = sys._getframe(1).f_globals.get("__name__") == nn.Module.__module__
    return [hook for _, hook in hooks.items() if is_called or not isinstance(hook, Hook)]

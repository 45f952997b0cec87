"""A copy of a model that may be run without leaving a trace on the original or on the script.

It shares the weights' memory and nothing else. What cannot be copied safely is put out of reach, so
that a pass which needs it fails.
"""

import argparse
import copy
import dataclasses
import dis
import enum
import functools
import inspect
import logging
import numbers
import os
import random
import types
import weakref
from collections import OrderedDict, deque
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from truetally import internals
from truetally.guarding.stack import is_users
from truetally.recording.tally import Tally

_CLONED_AT_MOST = 1 << 16  # elements; larger tensors are shared, like the weights
_SHARED = (
    *(type(None), type(...), numbers.Number, np.generic, str, bytes, range, slice, enum.Enum, type),
    *(os.PathLike, types.ModuleType, np.ufunc, logging.Logger, torch.dtype, torch.device),
    *(torch.Size, frozenset, Tally),  # the Tally is paused meanwhile
)
_SETTINGS = (argparse.Namespace, types.SimpleNamespace)
# Their layers communicate, or keep state outside the model.
_PARALLEL = ("torch.distributed", "deepspeed", "megatron", "transformer_engine", "fairscale")
_CHANGING = {"append", "appendleft", "add", "clear", "extend", "insert", "pop", "remove", "update"}


class Unsafe(Exception):
    """Says why the model cannot have an extra pass."""


class _OutOfReach:
    def __init__(self, thing: object) -> None:
        self._name = type(thing).__name__

    def _refuse(self, *_: object, **__: object) -> Any:
        raise Unsafe(f"the model uses a {self._name}, which an extra pass might change")

    __getattr__ = __call__ = __getitem__ = __setitem__ = __iter__ = __len__ = __bool__ = _refuse


class Copier:
    """Calling it gives the copy of anything, and the same copy each time.

    Modules are in evaluation mode and have no hooks. `shared` has the storages not to write to.
    """

    def __init__(self) -> None:
        self._copies: dict[int, tuple[Any, Any]] = {}
        self._checked: set[Any] = set()
        self.shared: set[int] = set()

    def __call__(self, thing: Any) -> Any:
        if isinstance(thing, _SHARED):
            return thing
        if id(thing) not in self._copies:
            self.substitute(thing, self._copy(thing))
        return self._copies[id(thing)][1]

    def substitute(self, thing: Any, other: Any) -> Any:
        """Let `other` be the copy of `thing`."""
        self._copies[id(thing)] = thing, other
        return other

    def _copy(self, thing: Any) -> Any:
        cls = type(thing)
        if isinstance(thing, Tensor):
            return self._tensor(thing)
        if isinstance(thing, nn.Module):
            return self._module(thing)
        if isinstance(thing, tuple):
            items = [self(item) for item in thing]
            return cls(*items) if hasattr(thing, "_fields") else cls(items)
        if cls in (list, set, deque):
            return cls(map(self, thing))
        if isinstance(thing, dict):
            twin = self.substitute(thing, copy.copy(thing))
            for key, value in thing.items():
                twin[key] = self(value)
            return twin
        if isinstance(
            thing, np.ndarray | np.random.Generator | np.random.RandomState | random.Random
        ):
            return copy.deepcopy(thing)
        if cls is weakref.ref:  # as a recurrent layer has to its weights
            return thing if thing() is None else cls(self(thing()))
        if isinstance(thing, functools.partial):
            return cls(self(thing.func), *self(thing.args), **self(thing.keywords))
        if inspect.ismethod(thing):
            return cls(self(thing.__func__), self(thing.__self__))
        if inspect.isfunction(thing):
            return self._function(thing)
        if inspect.isbuiltin(thing) and isinstance(thing.__self__, _SHARED):
            return thing
        if _is_settings(thing) or (_is_users_class(cls) and not hasattr(cls, "__del__")):
            return self._object(thing, getattr(thing, "__dict__", {}))
        return _OutOfReach(thing)

    def _tensor(self, tensor: Tensor) -> Tensor:
        if type(tensor) not in (Tensor, nn.Parameter):
            raise Unsafe("the model's tensors are sharded, quantised or lazy")
        if type(tensor) is Tensor and tensor.numel() <= _CLONED_AT_MOST:
            return tensor.detach().clone()
        if tensor.layout == torch.strided:
            self.shared.add(tensor.untyped_storage().data_ptr())
        is_weight = isinstance(tensor, nn.Parameter)
        return nn.Parameter(tensor.detach(), requires_grad=False) if is_weight else tensor.detach()

    def _module(self, module: nn.Module) -> Any:
        if internals.is_compiled_wrapper(module):
            return self(next(module.children()))
        if isinstance(module, torch.jit.ScriptModule):
            raise Unsafe("the model has TorchScript in it")
        if any(cls.__module__.startswith(_PARALLEL) for cls in type(module).__mro__):
            raise Unsafe("the model is sharded")
        state, blank = dict(vars(module)), vars(nn.Module())
        state |= {name: OrderedDict() for name in blank if "hook" in name and state.get(name)}
        state |= dict.fromkeys(state.keys() & internals.COMPILED_IN_PLACE) | {"training": False}
        # Accelerate wraps the instance's `forward`, only to cast.
        if _bare(state.get("forward")) is _bare(type(module).forward):
            del state["forward"]
        self._check(type(module).forward, type(module))
        return self._object(module, state)

    def _object(self, thing: Any, state: dict[str, Any]) -> Any:
        if not (isinstance(thing, nn.Module) or dataclasses.is_dataclass(thing)):
            self._check_all(vars(type(thing)).values(), type(thing))
        twin = self.substitute(thing, object.__new__(type(thing)))
        vars(twin).update({name: self(value) for name, value in state.items()})
        return twin

    def _function(self, function: Any) -> Any:
        self._check(function, None, has_own_cells=True)
        if not function.__closure__:
            return function
        cells = tuple(types.CellType() for _ in function.__closure__)
        parts = function.__code__, function.__globals__, None, function.__defaults__, cells
        twin = self.substitute(function, types.FunctionType(*parts))
        twin.__kwdefaults__ = function.__kwdefaults__
        for cell, original in zip(cells, function.__closure__, strict=True):
            cell.cell_contents = self(original.cell_contents)
        return twin

    def _check_all(self, functions: Iterable[Any], owner: type | None) -> None:
        for function in functions:
            self._check(function, owner)

    def _check(self, function: Any, owner: type | None, has_own_cells: bool = False) -> None:
        """Refuse the user's code if it may change a variable outside the model, as a counter."""
        function = _bare(function)
        if not inspect.isfunction(function) or (function, owner) in self._checked:
            return
        self._checked.add((function, owner))
        if not is_users((code := function.__code__).co_filename):
            return
        outer = inspect.getclosurevars(function)
        reached = [*outer.globals.values(), *(() if has_own_cells else outer.nonlocals.values())]
        stores = [(i.opname, i.argval) for i in dis.get_instructions(code) if "STORE" in i.opname]
        may_change = not _CHANGING.isdisjoint(code.co_names) or ("STORE_SUBSCR", None) in stores
        assigns = any(how == "STORE_GLOBAL" or name in code.co_freevars for how, name in stores)
        if assigns or not all(_is_constant(value, may_change) for value in reached):
            raise Unsafe(f"{code.co_name}() uses a variable that an extra pass might change")
        self._check_all(reached, None)
        bases = owner.__mro__ if owner else ()
        self._check_all((vars(cls).get(name) for cls in bases for name in code.co_names), owner)


def _bare(function: Any) -> Any:
    """Return the function inside a method and its decorators."""
    while inner := getattr(function, "__func__", None) or (
        inspect.isfunction(function) and getattr(function, "__wrapped__", None)
    ):
        function = inner
    return function


def _is_constant(value: Any, may_change: bool) -> bool:
    if isinstance(value, dict | list | set | Tensor | np.ndarray):
        return not may_change
    return isinstance(value, (*_SHARED, tuple)) or inspect.isroutine(value) or _is_settings(value)


def _is_settings(thing: object) -> bool:
    is_named = type(thing).__name__.endswith("Config") and hasattr(thing, "__dict__")
    return is_named or isinstance(thing, _SETTINGS) or dataclasses.is_dataclass(thing)


def _is_users_class(cls: type) -> bool:
    methods = [value for value in vars(cls).values() if inspect.isfunction(value)]
    return cls.__base__ is object and any(is_users(m.__code__.co_filename) for m in methods)

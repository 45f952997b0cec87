"""Saves the state that some code can reach, and puts it back in place after that code has run."""

import array
import csv
import io
import operator
import queue
import random
import socket
import sys
import sysconfig
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from types import (
    FunctionType,
    GeneratorType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
)
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset

from truetally.errors import reraise_interruption
from truetally.integrations._code import names_in
from truetally.integrations.lightning.packages import TOP_LEVEL
from truetally.internals import changes_of

# Tensors and arrays are copied up to this many bytes: parameters last, and the smallest first.
COPIED_AT_MOST = 2**28
# About a second's walk.
OBJECTS_AT_MOST = 500_000

_ATOMS = frozenset({type(None), bool, int, float, complex, str, bytes})
# What goes through these cannot be taken back.
_STREAMS = (socket.socket, threading.Thread, queue.Queue, queue.SimpleQueue, GeneratorType)
_CSV_WRITER = type(csv.writer(io.StringIO()))
# Their objects run the program, and hold none of a step's results.
_MACHINERY = TOP_LEVEL | {"torch", "truetally", "logging", "threading", "tqdm", "rich"}
_INSTALLED = (sysconfig.get_path("stdlib"), "site-packages", "dist-packages")


class Snapshot:
    """The attributes, containers, tensors and generators of random numbers that `roots` lead to.

    It follows the user's functions to the variables that they name. Those in `if_named` are roots
    once such a function has their name. `opaque` objects are passed by, and so are containers with
    more than `longest` items. `irreversible` names something found that could not be put back, and
    `names` are those that the functions have.
    """

    def __init__(
        self,
        roots: Iterable[Any],
        *,
        if_named: Mapping[str, Any] | None = None,
        opaque: Iterable[Any] = (),
        longest: float = float("inf"),
        copies: bool = True,
    ) -> None:
        self.irreversible = ""
        self._pending = [*roots]
        self._root, self._longest = self._pending[0], longest
        self._own_package = _package(type(self._root))
        self._seen = {id(each): each for each in (*opaque, sys.stdout, sys.stderr)}
        self.names = {"forward", "__call__"}
        self.namespaces: list[Any] = []
        self._arrays: list[Any] = []
        self._undo: list[Callable[[], object]] = []
        self._walk(if_named or {})
        uncopied = self._copy(COPIED_AT_MOST) if copies else ()
        self._uncopied = [(tensor, changes_of(tensor)) for tensor in uncopied]

    def restore(self) -> bool:
        """Put all back, as often as wanted. Return false if something has stayed changed."""
        is_whole = all(changes_of(tensor) == count for tensor, count in self._uncopied)
        for undo in self._undo:
            try:
                undo()
            except Exception as error:
                reraise_interruption(error)
                is_whole = False
        return is_whole

    def _walk(self, if_named: Mapping[str, Any]) -> None:
        bound: set[tuple[int, str]] = set()
        while self._pending:
            while self._pending:
                if id(found := self._pending.pop()) not in self._seen:
                    self._seen[id(found)] = found
                    self._visit(found)
                if len(self._seen) > OBJECTS_AT_MOST:
                    self.irreversible = f"more than {OBJECTS_AT_MOST:,} objects"
                    return
            self._follow(if_named[name] for name in self.names.intersection(if_named))
            for space in self.namespaces:
                for name in self.names.intersection(vars(space)):
                    if (id(space), name) not in bound:
                        bound.add((id(space), name))
                        self._bind(partial(vars(space).get, name), partial(setattr, space, name))

    def _follow(self, found: Iterable[Any]) -> None:
        seen = self._seen
        self._pending += [one for one in found if type(one) not in _ATOMS and id(one) not in seen]

    def _bind(self, read: Callable[[], Any], write: Callable[[Any], object]) -> None:
        """Save one variable, if it has a value."""
        with suppress(AttributeError, ValueError):
            value = read()
            self._follow([value])
            self._undo.append(lambda: read() is value or write(value))

    def _visit(self, found: Any) -> None:
        cls = type(found)  # `isinstance` would wake a lazy proxy
        if issubclass(cls, dict | list | deque | set | tuple) and len(found) > self._longest:
            return
        if issubclass(cls, dict):
            self._undo.append(partial(_refill, found, [*found], [*dict.values(found)]))
            self._follow(dict.values(found))
        elif issubclass(cls, list | deque | set):
            self._undo.append(partial(_relist, found, [*found]))
            self._follow(found)
        elif issubclass(cls, tuple):
            self._follow(found)
        elif issubclass(cls, bytearray | array.array):
            self._undo.append(partial(operator.setitem, found, slice(None), found[:]))
        elif issubclass(cls, torch.Tensor):
            self._arrays.append(found)
            if found.requires_grad and found.is_leaf:
                self._bind(partial(getattr, found, "grad"), partial(setattr, found, "grad"))
        elif cls is np.ndarray:
            self._arrays += [found] if found.flags.writeable else []
        elif issubclass(cls, torch.Generator | np.random.RandomState):
            self._undo.append(partial(found.set_state, found.get_state()))
        elif issubclass(cls, np.random.Generator):
            bits = found.bit_generator
            self._undo.append(partial(setattr, bits, "state", bits.state))
        elif cls is random.Random:
            self._undo.append(partial(found.setstate, found.getstate()))
        elif cls is FunctionType:
            self._visit_function(found)
        elif cls is MethodType:
            self._follow([found.__self__, found.__func__])
        elif cls is partial:
            self._follow([found.func, found.args, found.keywords])
        elif cls in (staticmethod, classmethod, property):
            self._follow([found.fget if cls is property else found.__func__])
        elif issubclass(cls, type | ModuleType):
            self.namespaces += [found] if self._is_users(found) else []
            self._follow(vars(type)["__mro__"].__get__(found) if issubclass(cls, type) else ())
        elif _is_stream(found):
            self.irreversible = f"a {cls.__name__}"
        else:
            self._visit_instance(found)

    def _visit_function(self, function: FunctionType) -> None:
        self._follow([getattr(function, "__wrapped__", None)])
        package = str(function.__module__).partition(".")[0]
        if not self._is_users_file(package, function.__code__.co_filename):
            return
        names, variables = {*names_in(function.__code__)}, function.__globals__
        self.names |= names
        for name in names.intersection(variables):
            self._bind(partial(variables.get, name), partial(variables.__setitem__, name))
        for cell in function.__closure__ or ():
            slot = (cell, "cell_contents")
            self._bind(partial(getattr, *slot), partial(setattr, *slot))
        self._follow([function.__defaults__, function.__kwdefaults__])

    def _visit_instance(self, found: Any) -> None:
        cls = type(found)
        if found is not self._root and not issubclass(cls, torch.nn.Module | torch.optim.Optimizer):
            is_callback = hasattr(cls, "state_key")
            if issubclass(cls, Dataset) or (_package(cls) in _MACHINERY and not is_callback):
                return
        with suppress(AttributeError):
            self._follow([object.__getattribute__(found, "__dict__")])
        self._follow([cls])
        for base in cls.__mro__:
            for slot in vars(base).values() if "__slots__" in vars(base) else ():
                if type(slot) is MemberDescriptorType:
                    self._bind(partial(slot.__get__, found), partial(slot.__set__, found))

    def _is_users(self, space: Any) -> bool:
        name = space.__module__ if issubclass(type(space), type) else vars(space).get("__name__")
        file = getattr(sys.modules.get(name), "__dict__", {}).get("__file__")
        return self._is_users_file(str(name).partition(".")[0], file or "")

    def _is_users_file(self, package: str, file: str) -> bool:
        if package in _MACHINERY or (not file and package in sys.stdlib_module_names):
            return False
        return package == self._own_package or not any(place in file for place in _INSTALLED)

    def _copy(self, room: int) -> Iterator[torch.Tensor]:
        """Copy the arrays that there is room for, and yield the tensors among the rest."""
        for found in sorted(self._arrays, key=_priority):
            if (room := room - _priority(found)[1]) < 0:
                yield from [found] if isinstance(found, torch.Tensor) else []
            elif isinstance(found, torch.Tensor):
                self._undo.append(partial(_rewrite, found, found.detach().clone()))
            else:
                self._undo.append(partial(np.copyto, found, found.copy()))


def _package(cls: type) -> str:
    return str(cls.__module__).partition(".")[0]


def _is_stream(found: Any) -> bool:
    cls = type(found)
    if issubclass(cls, io.IOBase):
        return not found.closed and found.writable()
    return issubclass(cls, _STREAMS) or cls is _CSV_WRITER or _package(cls) == "sqlite3"


def _priority(found: Any) -> tuple[bool, int]:
    is_tensor = isinstance(found, torch.Tensor)
    size = found.numel() * found.element_size() if is_tensor else found.nbytes
    return isinstance(found, torch.nn.Parameter), size


def _are_same(these: Any, those: list[Any]) -> bool:
    return len(these) == len(those) and all(map(operator.is_, these, those))


def _refill(mapping: dict[Any, Any], keys: list[Any], values: list[Any]) -> None:
    # Other threads may be reading it, so only what has changed is touched.
    for key in mapping.keys() - keys:
        del mapping[key]
    if [*mapping] != keys:
        mapping.clear()
    for key, value in zip(keys, values, strict=True):
        if key not in mapping or dict.get(mapping, key) is not value:
            mapping[key] = value


def _relist(container: Any, items: list[Any]) -> None:
    if not _are_same(container, items):
        container.clear()
        (container.update if isinstance(container, set) else container.extend)(items)


def _rewrite(tensor: torch.Tensor, saved: torch.Tensor) -> None:
    with torch.inference_mode(tensor.is_inference()), torch.no_grad():
        if tensor.shape != saved.shape or tensor.dtype != saved.dtype:
            tensor.data = saved.clone()
        elif tensor.layout == torch.strided and not (tensor.is_meta or torch.equal(tensor, saved)):
            tensor.copy_(saved)

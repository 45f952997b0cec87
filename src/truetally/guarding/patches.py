"""Hooks for what offers none, and for what the guard was not given, such as a new optimizer."""

import functools
import weakref
from collections.abc import Callable
from typing import Any

from torch.optim.lr_scheduler import LRScheduler
from torch.optim.optimizer import register_optimizer_step_pre_hook

from truetally import internals
from truetally.hooks import Function, Hook, idle

Undo = Callable[[], None]


def wrap(owner: Any, name: str, after: Function, before: Function | None = None) -> Undo:
    """Have a method call `before(*args)` and `after(result, *args)`, and return what undoes it."""
    method, was_own, is_on = getattr(owner, name), name in vars(owner), True

    @functools.wraps(method)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if is_on and before:
            before(*args)
        result = method(*args, **kwargs)
        if is_on:
            after(result, *args)
        return result

    def undo() -> None:
        nonlocal is_on
        is_on = False
        if vars(owner).get(name) is wrapper:  # or another wrapper has come, which calls this one
            setattr(owner, name, method) if was_own else delattr(owner, name)

    setattr(owner, name, wrapper)
    return undo


class ProcessHook:
    """One hook for the whole process, which is in place only while it has listeners.

    It does not keep them alive, so a guard that nobody removes still goes with its model.
    """

    def __init__(self, install: Callable[[Hook], Undo]) -> None:
        self._install = install
        self._undo: Undo | None = None
        self._listeners: list[weakref.ref[Function]] = []

    def add(self, listener: Function) -> Undo:
        """Call a listener for as long as the returned function is kept, and not called."""
        self._listeners = [*(ref for ref in self._listeners if ref()), weakref.ref(listener)]
        if self._undo is None:
            internals.never_compile_alone(Hook.__call__)
            self._undo = self._install(Hook(self._tell, idle))
        return functools.partial(self._remove, listener)

    def _remove(self, listener: Function) -> None:
        self._listeners = [ref for ref in self._listeners if ref() not in (None, listener)]
        if self._undo and not self._listeners:
            self._undo()
            self._undo = None

    def _tell(self, *args: Any) -> None:
        for reference in self._listeners:
            if listener := reference():
                listener(*args)


BATCHES = ProcessHook(lambda hook: wrap(internals.loader_iterator(), "__next__", hook))
SCHEDULER_STEPS = ProcessHook(lambda hook: wrap(LRScheduler, "step", hook))
OPTIMIZER_STEPS = ProcessHook(lambda hook: register_optimizer_step_pre_hook(hook).remove)

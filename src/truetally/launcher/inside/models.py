"""Finds the models that the optimizers train, and puts the guard on them."""

import gc
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from truetally.recording.tally import Tally

if TYPE_CHECKING:
    from truetally.guarding.guard import Guard

_SEARCHES_AT_MOST = 20  # each walks the heap, and some scripts make an optimizer for every task
_LOADS_KEPT = 16
_SCRIPTED = torch.jit.ScriptModule.__module__  # its original may still be there, and is not called


class Models:
    """The guard stays on for as long as the script keeps any of its optimizers."""

    def __init__(self, tally: Tally, note: Callable[[str], None]) -> None:
        self._tally, self._note = tally, note
        self._guard: Guard | None = None
        self._seen: weakref.WeakSet[Any] = weakref.WeakSet()
        self._guarded: weakref.WeakSet[Any] = weakref.WeakSet()  # optimizers
        self._models: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        self._loads: deque[tuple[weakref.ref[nn.Module], Any]] = deque(maxlen=_LOADS_KEPT)
        self.searches = 0

    def loaded(self, module: nn.Module, result: Any) -> None:
        """Keep what `load_state_dict` has said, for a guard that is yet to come."""
        if self._guard is None:
            self._loads.append((weakref.ref(module), result))

    def tell(self, event: str, *args: Any) -> None:
        if self._guard and self._guard.training:
            self._guard.training.emit(event, *args)

    def follow(self, optimizer: Any, others: Sequence[Any], step: int) -> None:
        """See that an optimizer's model is guarded, from after this step."""
        if optimizer in self._seen:
            return
        self._seen.add(optimizer)
        guarded = {id(parameter) for model in self._models for parameter in model.parameters()}
        if self._guard and not guarded.isdisjoint(_held(optimizer)):
            self._keep_for(optimizer)  # the guard follows it by itself
            return
        self.searches += 1
        if self.searches > _SEARCHES_AT_MOST:
            self._note(f"The guard has followed only the first {_SEARCHES_AT_MOST} optimizers.")
            return
        optimizers = [optimizer, *(other for other in others if other not in self._seen)]
        models = _outermost({tensor for one in optimizers for tensor in _held(one)})
        if models:
            self._put_on(models, optimizers, step)
        else:
            name = type(optimizer).__name__
            self._note(f"The guard did not watch {name}: no nn.Module has its parameters.")

    def _put_on(self, models: list[nn.Module], optimizers: list[Any], step: int) -> None:
        from truetally.guarding.deepspeed import is_deepspeeds
        from truetally.guarding.guard import guard

        self._remove()
        wrappers = [model.optimizer for model in models if is_deepspeeds(model)]
        self._guard = guard(models, wrappers or optimizers, self._tally)
        self._models = weakref.WeakSet(models)
        self._guarded.clear()
        for optimizer in optimizers:
            self._keep_for(optimizer)
        if self._guard.training:
            self._guard.training.continue_from(step)
        modules = {module for model in models for module in model.modules()}
        while self._loads:
            reference, result = self._loads.popleft()
            if reference() in modules:
                self.tell("loaded", reference(), result)

    def _keep_for(self, optimizer: Any) -> None:
        self._seen.add(optimizer)
        self._guarded.add(optimizer)
        weakref.finalize(optimizer, self._let_go).atexit = False

    def _let_go(self) -> None:
        """Or the guard would keep alive a model whose memory the script needs back."""
        if not list(self._guarded):
            self._remove()

    def _remove(self) -> None:
        guard, self._guard = self._guard, None
        if guard is not None:
            guard.remove()


def _held(optimizer: Any) -> set[int]:
    return {id(tensor) for group in optimizer.param_groups for tensor in group["params"]}


def _outermost(held: set[int]) -> list[nn.Module]:
    """Return the fewest modules that have these parameters, with any wrappers around them.

    If none has them, they are DeepSpeed's flat copies, or the optimizer has lost its model.
    """
    # `isinstance` would ask each object for its class, which wakes lazy modules and proxies.
    made = (one for one in gc.get_objects() if issubclass(type(one), nn.Module))
    modules = [module for module in made if hasattr(module, "training")]
    inner = {id(child) for module in modules for child in module.children()}
    roots = [module for module in modules if id(module) not in inner]
    own = {id(root): {id(parameter) for parameter in root.parameters()} for root in roots}
    if all(held.isdisjoint(parameters) for parameters in own.values()):
        if engines := [root for root in roots if type(root).__module__.startswith("deepspeed.")]:
            return engines[:1]
        held = {
            id(p) for root in roots for p in root.parameters() if p.is_leaf and p.grad is not None
        }
    found, left = [], set(held)
    for root in sorted(
        roots, key=lambda root: (-len(own[id(root)] & held), type(root).__module__ != _SCRIPTED)
    ):
        if left & own[id(root)]:
            found.append(root)
            left -= own[id(root)]
    return found

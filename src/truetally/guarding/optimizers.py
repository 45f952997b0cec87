"""One optimizer as the detectors see it, from inside other libraries' wrappers."""

import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from torch import Tensor

from truetally.guarding import deepspeed
from truetally.guarding.placement import Weight, dense_gradient
from truetally.guarding.tensors import is_plain, shard
from truetally.guarding.updates import Update
from truetally.hooks import Function, Hook

_ROUNDING_TO_NEAREST = ("torch.optim.", "transformers.optimization", "bitsandbytes.")
_SMALL = 1024


class Optimizer:
    """It does not keep the optimizer alive, whose state is large and may have been replaced.

    Its `sentinels` are its first and its last small weight, which stand for all on the steps
    between two inspections. The first one's gradient is seen as it arrives, before ranks reduce it.
    """

    def __init__(self, optimizer: Any, index: int, hook: Callable[[Function], Hook]) -> None:
        self.reference: Callable[[], Any] = weakref.ref(optimizer)
        self.index, self._hook = index, hook
        self.taken = 0  # steps, since the start or the resume
        self.weights: list[Weight] = []
        self.sentinels: list[Weight] = []
        self.update: Update | None = None  # while an inspected step is under way
        self.is_stepping = self.has_gradients = False
        self.keeps_gradients = not deepspeed.is_deepspeeds(optimizer)  # in the parameters' `grad`
        self.rounds_to_nearest = type(optimizer).step.__module__.startswith(_ROUNDING_TO_NEAREST)
        self.undo: list[Callable[[], None]] = []
        self._sentinel: Any = None
        self._awaited: dict[int, Any] = {}
        self._arrived: set[int] = set()

    @property
    def groups(self) -> list[dict[str, Any]]:
        """The `param_groups`."""
        return getattr(self.reference(), "param_groups", [])

    @property
    def state(self) -> Any:
        return getattr(self.reference(), "state", {})

    def tensors(self) -> list[Tensor]:
        """Return all that it trains, of the model or not."""
        if not self.keeps_gradients:
            return deepspeed.parameters_of(self.reference()) or []
        return [tensor for group in self.groups for tensor in group["params"]]

    def hold(self, weights: Sequence[Weight]) -> None:
        """Take its own from among the model's weights."""
        held = set(map(id, self.tensors()))
        self.weights = [weight for weight in weights if id(weight.parameter) in held]

    def has_gradient(self, parameter: Tensor) -> bool:
        """Tell, just before a step, whether a parameter has had a gradient for it."""
        if self.keeps_gradients:
            return parameter.grad is not None
        return id(parameter) in self._arrived or id(parameter) not in self._awaited

    def gradient(self, parameter: Tensor) -> Tensor | None:
        """Return this rank's part of a parameter's gradient, if it is dense and reduced."""
        if self.keeps_gradients:
            return dense_gradient(parameter)
        return deepspeed.gradient_fragment(self.reference(), parameter)

    def await_gradients(self, anew: bool) -> None:
        """Where none are kept, hook each parameter until its next gradient has arrived."""
        while self._arrived:
            self._awaited.pop(self._arrived.pop()).remove()
        for tensor in self.tensors() if anew and not self.keeps_gradients else ():
            if tensor.requires_grad and id(tensor) not in self._awaited:
                hook = self._hook(partial(self._note_arrival, id(tensor)))
                self._awaited[id(tensor)] = tensor.register_hook(hook)

    def choose_sentinels(self, arrives: Function, by_gradient: bool = True) -> None:
        """Choose among the weights that train, and hook the first with `arrives`."""
        fit = [w for w in self.weights if w.parameter.requires_grad and w.size]
        fit = [w for w in fit if not by_gradient or self._has_dense_gradient(w.parameter)]
        some = [weight for weight in fit if weight.size <= _SMALL] or fit
        self.sentinels = [some[i] for i in sorted({0, len(some) - 1}) if some]
        if self._sentinel:
            self._sentinel.remove()
        self._sentinel = some and some[0].parameter.register_hook(self._hook(arrives))

    def remove(self) -> None:
        for handle in filter(None, (self._sentinel, *self._awaited.values())):
            handle.remove()
        for undo in self.undo:
            undo()

    def _has_dense_gradient(self, parameter: Tensor) -> bool:
        gradient = parameter.grad
        return self.has_gradient(parameter) and (gradient is None or is_plain(shard(gradient)))

    def _note_arrival(self, key: int, _: object) -> None:
        self._arrived.add(key)


def is_optimizer(candidate: Any) -> bool:
    """Tell an optimizer, a wrapper of one, or Accelerate's stand-in for one of DeepSpeed's."""
    return hasattr(candidate, "step") or deepspeed.is_deepspeeds(candidate)


def innermost(optimizer: Any) -> Any:
    """Return the optimizer inside Accelerate's or Lightning's wrappers, or None if none will do."""
    while not type(optimizer).__module__.startswith("deepspeed.runtime"):
        if not hasattr(getattr(optimizer, "optimizer", None), "step"):
            return optimizer if _takes_hooks(optimizer) else None
        optimizer = optimizer.optimizer
    return optimizer if deepspeed.parameters_of(optimizer) else None


def _takes_hooks(optimizer: Any) -> bool:
    try:
        optimizer.register_step_pre_hook(lambda *_: None).remove()
    except AttributeError:  # it is not torch's, or has skipped `Optimizer.__init__`
        return False
    return True

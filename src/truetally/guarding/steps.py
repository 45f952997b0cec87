"""Hooks the optimizers' steps, and follows an optimizer that is made later."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from truetally import internals
from truetally.analysis.detectors.detector import GRADIENTS
from truetally.guarding import deepspeed, patches
from truetally.guarding.optimizers import Optimizer
from truetally.guarding.tensors import few, no_grad
from truetally.guarding.updates import Update

if TYPE_CHECKING:
    from truetally.guarding.training import Training

_FOLLOWED_AT_MOST = 8  # more are one for each parameter
_OTHERS_IN_A_ROW = 25  # steps, more than a critic takes for one of its generator's


class StepHooks:
    """Sends the events `arrival`, `before_step`, `gradients` and `after_step`.

    A step of the run is one of the busiest optimizer's.
    """

    def __init__(self, training: "Training", optimizers: Sequence[Any]) -> None:
        self._training = training
        self._all: list[Optimizer] = []
        self._has_sentinels = False
        self._others_in_a_row = 0
        self.any_steps = 0  # of every optimizer in the process
        for index, optimizer in enumerate(optimizers):
            self._add(optimizer, index)
        self._undo = patches.OPTIMIZER_STEPS.add(training.shielded(self._any_step))

    def __iter__(self) -> Iterator[Optimizer]:
        return iter(self._all)

    def choose_first_sentinels(self) -> None:
        """Choose before any gradient is there, since a step may never come."""
        if not self._has_sentinels:
            self._has_sentinels = True
            for optimizer in self._all:
                optimizer.hold(self._training.survey.weights)
                optimizer.choose_sentinels(partial(self._arrives, optimizer), by_gradient=False)

    def remove(self) -> None:
        self._undo()
        for optimizer in self._all:
            optimizer.remove()

    def _add(self, inner: Any, index: int) -> Optimizer:
        optimizer = Optimizer(inner, index, self._training.hook)
        # The compiler ends its graph at an optimizer's step anyway.
        before, after = (
            self._training.hook(partial(function, optimizer), traced=None)
            for function in (self._before, self._after)
        )
        if optimizer.keeps_gradients:
            optimizer.undo.append(before.attach(inner, "register_step_pre_hook").remove)
            optimizer.undo.append(after.attach(inner, "register_step_post_hook").remove)
        else:
            optimizer.undo.append(patches.wrap(inner, "step", after, before))
            optimizer.await_gradients(anew=True)
        self._all.append(optimizer)
        return optimizer

    def _any_step(self, inner: Any, *_: object) -> None:
        """Follow an optimizer of the model's that is new, or that another drives, as SAM does."""
        self.any_steps += 1
        training = self._training
        if any(known.is_stepping or known.reference() is inner for known in self._all):
            self._others_in_a_row = 0
            return
        if training.tally.is_paused or internals.backward_pass() != -1:
            return
        held = {id(tensor) for group in inner.param_groups for tensor in group["params"]}
        if not any(id(weight.parameter) in held for weight in training.survey.weights):
            self._others_in_a_row += 1
            if self._others_in_a_row == _OTHERS_IN_A_ROW:
                training.cannot_see(f"another model trains after step {training.done:,}")
            return
        alike = (
            o.index for o in self._all if not held.isdisjoint(id(w.parameter) for w in o.weights)
        )
        index = next(alike, max((known.index for known in self._all), default=-1) + 1)
        for gone in [known for known in self._all if known.reference() is None]:
            gone.remove()
            self._all.remove(gone)
        if len(self._all) < _FOLLOWED_AT_MOST:
            optimizer = self._add(inner, index)
            # With no new batch, it is a second optimizer in the step that another has just taken.
            optimizer.taken = max(training.taken - (not training.calls), 0)
            optimizer.hold(training.survey.weights)
            training.emit("new_optimizer", optimizer)

    def _arrives(self, optimizer: Optimizer, gradient: Tensor | None) -> None:
        self._training.call_hooks.gradient_arrives()
        if gradient is not None and not gradient.is_sparse:
            with no_grad():
                self._training.emit("arrival", optimizer, few(gradient))

    @torch.no_grad()
    def _before(
        self, optimizer: Optimizer, _: Any = None, args: Any = (), kwargs: Any = ()
    ) -> None:
        training = self._training
        if not optimizer.taken:
            training.locate()
        # A pause on one rank of several is a dummy batch: the weights still move on all of them.
        optimizer.is_stepping = not (training.tally.is_paused and training.world_size == 1)
        if not optimizer.is_stepping:
            return
        if training.is_inspected(training.step_of(optimizer)):
            optimizer.hold(training.resurvey().weights)
            optimizer.update = Update(optimizer)
        training.emit("before_step", optimizer)
        # A closure, as Lightning passes, computes the gradients inside the step.
        if not any(map(callable, (*args[1:], dict(kwargs).get("closure")))):
            self._take_gradients(optimizer)

    def _take_gradients(self, optimizer: Optimizer) -> None:
        if not optimizer.has_gradients:  # a subclass's step runs the hooks again in its parent's
            if optimizer.update or (optimizer.weights and not optimizer.sentinels):
                self._has_sentinels = True
                optimizer.choose_sentinels(partial(self._arrives, optimizer))
            self._training.emit("gradients", optimizer)
        if optimizer.update:
            optimizer.update.take_gradients()
        optimizer.has_gradients = True

    @torch.no_grad()
    def _after(self, optimizer: Optimizer, *_: object) -> None:
        if not optimizer.is_stepping:
            return
        if not optimizer.has_gradients:
            self._take_gradients(optimizer)
        training = self._training
        optimizer.is_stepping = optimizer.has_gradients = False
        # A distributed checkpoint makes the optimizer's state by an empty step.
        is_empty = not training.calls and all(_is_zero(g.get("lr")) for g in optimizer.groups)
        if not optimizer.keeps_gradients:
            training.cannot_see("DeepSpeed keeps the gradients to itself", GRADIENTS)
            is_empty = deepspeed.has_skipped(optimizer.reference())
        step = training.step_of(optimizer)
        if not is_empty:
            training.emit("after_step", optimizer)
            if optimizer.update:
                optimizer.update.record(training)
            optimizer.taken += 1
            optimizer.await_gradients(anew=training.is_inspected(step + 1))
        optimizer.update = None  # its samples are not needed while the weights are hashed
        if not is_empty and step > training.done:
            training.end_step(step, optimizer)


def _is_zero(rate: Any) -> bool:
    return isinstance(rate, int | float) and rate == 0

"""Gradient accumulation goes wrong: the passes are cleared in between, or are never averaged."""

from __future__ import annotations

from collections import Counter, deque
from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

from truetally.analysis.detectors.detector import (
    CALLS,
    GRADIENTS,
    Detector,
    Entries,
    Facts,
    at,
)
from truetally.analysis.detectors.graphs import operator

if TYPE_CHECKING:
    from torch import Tensor

    from truetally.guarding.calls import Call
    from truetally.guarding.losses import Loss
    from truetally.guarding.optimizers import Optimizer
    from truetally.guarding.training import Training

_IN_A_ROW = 3  # steps
_PASSES_AT_MOST = 256
_MEANS = {"NllLoss", "NllLoss2D", "MseLoss", "Mean", "BinaryCrossEntropyWithLogits"}


class _Pass(NamedTuple):
    """A backward pass, as a sentinel saw it."""

    number: int
    line: str
    is_a_mean: bool  # its loss is one, as torch gives it
    hashes: list[Tensor]
    earlier: Tensor | None  # the sentinel's gradient before it
    gradient: Tensor


class _Accumulation(Detector):
    """In the first steps, follows each optimizer's passes since any optimizer last stepped.

    Passes whose inputs have gradients are left out: they are an attack's, or a GAN critic's.
    """

    needs = CALLS, GRADIENTS
    is_early_only = True

    def __init__(self, training: Training) -> None:
        super().__init__(training)
        self._passes: dict[int, deque[_Pass]] = {}
        self._loss: tuple[str, bool] | None = None
        self._hashes: list[Tensor] = []
        self._any_steps = 0
        self._streaks: Counter[int] = Counter()

    def loss(self, loss: Loss) -> None:
        self._loss = None
        if loss.accumulates:
            if (steps := self.training.optimizers.any_steps) != self._any_steps:
                self._any_steps, self._passes = steps, {}
            self._loss = loss.line, _is_a_mean(loss)

    def backward(self, call: Call) -> None:
        self._hashes = [] if call.takes_activations else call.hashes

    def arrival(self, optimizer: Optimizer, gradient: Tensor) -> None:
        if self._loss and self._hashes:
            passes = self._passes.setdefault(optimizer.index, deque(maxlen=_PASSES_AT_MOST))
            earlier = optimizer.sentinels[0].gradient()
            earlier = None if earlier is None else earlier.clone()
            passes.append(
                _Pass(
                    passes[-1].number + 1 if passes else 1,
                    *self._loss,
                    self._hashes,
                    earlier,
                    gradient.clone(),
                )
            )

    def gradients(self, optimizer: Optimizer) -> None:
        passes, step = [*self._passes.pop(optimizer.index, ())], self.training.step_of(optimizer)
        if not optimizer.sentinels:
            return
        final = optimizer.sentinels[0].gradient()
        if len(passes) < 2 or final is None or any(p.gradient.shape != final.shape for p in passes):
            self._streaks[optimizer.index] = 0
            return
        facts = {"passes": passes[-1].number, "line": passes[-1].line}
        hashes = [one.hashes for one in passes]
        build = partial(self._entries, step, optimizer.index, facts)
        self.defer(build, hashes, self.signs(passes, final))

    def _entries(self, step: int, index: int, facts: Facts, hashes: Any, signs: Any) -> Entries:
        # SAM, L-BFGS and adversarial training run one batch more than once.
        is_wrong = all(signs) and len(set(hashes)) == len(hashes)
        self._streaks[index] = self._streaks[index] + 1 if is_wrong else 0
        if self._streaks[index] == _IN_A_ROW:
            return self.found(step, is_hint=isinstance(self, UnaveragedLoss), **facts)
        return []

    def signs(self, passes: Sequence[_Pass], final: Tensor) -> list[Tensor | bool]:
        """Return what must all hold of a step's passes, given the gradient that the step takes."""
        raise NotImplementedError


class ClearedGradient(_Accumulation):
    """Each pass finds no gradient from the one before, and the step takes just the last one's.

    A method that combines the passes' gradients by hand gives the step another.
    """

    kind = "cleared-gradient"

    def signs(self, passes: Sequence[_Pass], final: Tensor) -> list[Tensor | bool]:
        cleared = [one.earlier is None or ~one.earlier.any() for one in passes[1:]]
        # A loss scaler skips the step after a gradient that is not finite.
        sound = [one.gradient.isfinite().all() & one.gradient.any() for one in passes]
        is_reduced = self.training.world_size > 1
        is_one_loop = len({one.line for one in passes}) == 1
        return [
            is_one_loop,
            *cleared,
            *sound,
            is_reduced or _are_parallel(final, passes[-1].gradient),
        ]

    @staticmethod
    def explain(step: int, facts: Facts) -> tuple[str, str, str]:
        evidence = (
            f"Step {step:,} follows {facts['passes']} backward passes{at(facts['line'])} on "
            "different batches, and uses only the last: the gradient was cleared in between."
        )
        return "optimizer", evidence, "Call zero_grad() only after optimizer.step()."


class UnaveragedLoss(_Accumulation):
    """One line sends several mean losses backward undivided, and the step takes their plain sum."""

    kind = "unaveraged-loss"

    def signs(self, passes: Sequence[_Pass], final: Tensor) -> list[Tensor | bool]:
        if (earlier := passes[-1].earlier) is None:
            return [False]
        are_means = all(one.is_a_mean and one.line == passes[0].line for one in passes)
        return [are_means, earlier.any(), (final == earlier + passes[-1].gradient).all()]

    @staticmethod
    def explain(step: int, facts: Facts) -> tuple[str, str, str]:
        passes = facts["passes"]
        evidence = (
            f"Step {step:,} adds up the gradients of {passes} mean losses{at(facts['line'])}, so "
            f"its gradient is {passes} times that of one large batch."
        )
        return (
            "loss",
            evidence,
            f"That matters to SGD and to clipping. Divide each loss by {passes}.",
        )


def _is_a_mean(loss: Loss) -> bool:
    roots = loss.roots
    return len(roots) == 1 and operator(roots[0]) in _MEANS and loss.is_averaging(roots[0])


def _are_parallel(a: Tensor, b: Tensor) -> Tensor:
    """Tell whether one is the other, perhaps clipped or unscaled."""
    a, b = (x.float() / x.abs().amax() for x in (a, b))
    return (a - b).abs().amax() < 0.02

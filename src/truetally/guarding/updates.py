"""Measures an inspected step: the norms of each layer's gradient, weights and update."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from truetally import internals
from truetally.analysis.detectors.detector import Entries
from truetally.guarding import stack
from truetally.guarding.placement import Weight, dense_gradient
from truetally.guarding.tensors import sample, shard, squares
from truetally.states.guard_layers import LAYERS, LayerNorms

if TYPE_CHECKING:
    from truetally.guarding.optimizers import Optimizer
    from truetally.guarding.training import Training

_COPIED_WHOLE = 1 << 16
_ONE_IN = 200
_FEWEST, _MOST = 32, 1 << 14

Layers = dict[tuple[str, str], LayerNorms]  # by the layer, and the ranks that hold this shard


class Sample(NamedTuple):
    """Some of a weight's elements as they were before the step. A whole copy would be too large."""

    weight: Weight
    size: int
    before: Tensor

    def change(self) -> Tensor:
        after = sample(shard(self.weight.parameter), self.size)
        return after.to(torch.promote_types(after.dtype, torch.float32)) - self.before

    def gradient(self) -> Tensor | None:
        """Return the gradient of the same elements, if this rank has it."""
        part = dense_gradient(self.weight.parameter)
        return None if part is None else sample(part, self.size, shard(self.weight.parameter))


class Update:
    """Made before an optimizer's step, given the gradients once they are there, then recorded.

    Each of its `readers` gets the layers' norms and the loss scale, once the host has them.
    """

    def __init__(self, optimizer: "Optimizer") -> None:
        self._optimizer = optimizer
        weights = [weight for weight in optimizer.weights if weight.parameter.requires_grad]
        parts = [shard(weight.parameter) for weight in weights]
        sizes = _sample_sizes([part.numel() for part in parts])
        self.samples = [
            Sample(weight, size, sample(part, size).clone())
            for weight, part, size in zip(weights, parts, sizes, strict=True)
        ]
        self.readers: list[Callable[[Layers, float], Entries]] = []
        self._squares = [squares(part) for part in parts]
        self._gradients: dict[int, Any] = {}
        # A fused optimizer is told to skip, and gets its gradients with the scale still in them.
        notes: tuple[Any, Any] = internals.scaler_notes(optimizer.reference()) or (1, 1.0)
        self.skipped, self._scale_left = notes
        if not optimizer.keeps_gradients:
            self._scale_left = float(getattr(optimizer.reference(), "loss_scale", 1.0))
        scale = internals.loss_scale(stack.stepping_scaler())
        self._loss_scale = 1.0 if scale is None else scale.reshape(()).clone()

    def take_gradients(self) -> None:
        for index, (weight, *_) in enumerate(self.samples):
            if self._optimizer.has_gradient(weight.parameter):
                part = self._optimizer.gradient(weight.parameter)
                self._gradients[index] = None if part is None else squares(part)

    def record(self, training: "Training") -> None:
        """Measure the update, and record it all unless a loss scaler has skipped the step."""
        keys, rows = [], []
        with_gradients = {self.samples[index].weight.layer for index in self._gradients}
        for index, one in enumerate(self.samples):
            if one.weight.layer in with_gradients:
                update = squares(one.change()) * one.weight.size / max(1, one.before.numel())
                gradient, tag = self._gradients.get(index, 0.0), self._optimizer.index
                if not self._optimizer.keeps_gradients:  # each rank has a piece of its own
                    keys.append((one.weight.layer, f"rank {training.rank} #{tag}"))
                    rows.append((gradient, 0.0, 0.0))
                    gradient = 0.0
                keys.append((one.weight.layer, f"{one.weight.copies} #{tag}"))
                rows.append((gradient, self._squares[index], update))
        is_whole = training.survey.is_placed or training.world_size == 1
        build = partial(_entries, keys, self.readers, is_whole)
        training.defer(build, rows, self.skipped, self._scale_left, self._loss_scale)


def _sample_sizes(sizes: Sequence[int]) -> list[int]:
    """Share out a sample of the weights, with more for large tensors, but not in proportion."""
    if sum(sizes) <= _COPIED_WHOLE:
        return [_COPIED_WHOLE] * len(sizes)
    each = sum(sizes) / _ONE_IN / sum(map(math.sqrt, sizes))
    return [min(max(_FEWEST, int(each * math.sqrt(size))), _MOST) for size in sizes]


def _entries(
    keys: Sequence[tuple[str, str]],
    readers: Sequence[Callable[[Layers, float], Entries]],
    is_whole: bool,
    rows: Sequence[Any],
    skipped: float,
    scale: float,
    loss_scale: float,
) -> Entries:
    if skipped or not scale:
        return
    layers: Layers = {}
    for key, (gradient, weight, update) in zip(keys, rows, strict=True):
        norms = LayerNorms(1, (gradient or 0.0) / scale / scale, weight, update, gradient is None)
        layers[key] = layers[key] + norms if key in layers else norms
    for (layer, copies), norms in layers.items() if is_whole else ():
        yield (LAYERS + layer, copies), norms
    for reader in readers:
        yield from reader(layers, loss_scale)

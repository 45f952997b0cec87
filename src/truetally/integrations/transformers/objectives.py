"""The losses that models compute, each as a direct calculation of one value for each label."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from truetally.integrations.transformers.scalars import Number, count_true
from truetally.states.elementwise import IGNORED

# These bound the float32 copies of a direct calculation. A CPU's are to stay in its cache.
_LOGITS_AT_ONCE, _LOGITS_AT_ONCE_ON_CPU = 1 << 24, 1 << 20

Inputs = Mapping[str, Any]


class Scores(NamedTuple):
    """Logits, or the hidden states and the `head` of a model that never builds them all."""

    values: Tensor
    classes: int
    head: Callable[[Tensor], Tensor] | None = None

    def logits(self, part: Tensor) -> Tensor:
        """Return the logits of some of the values, in float32 at least."""
        part = part if self.head is None else self.head(part)
        return part if part.dtype == torch.float64 else part.float()

    def with_targets(self, targets: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield the logits and the targets of a few positions at a time."""
        at_once = _LOGITS_AT_ONCE_ON_CPU if self.values.is_cpu else _LOGITS_AT_ONCE
        size = -(-at_once // self.classes)
        parts = self.values.flatten(0, -2).split(size), targets.flatten().split(size)
        for part, its_targets in zip(*parts, strict=True):
            yield self.logits(part), its_targets


@dataclass(frozen=True)
class CrossEntropy:
    """Over the labels that are not -100. With `shifted`, each position predicts the next label."""

    shifted: bool

    def targets(self, inputs: Inputs, positions: torch.Size) -> Tensor | None:
        """Return what each position is to predict, or `None` if the labels do not fit."""
        if (found := self._aligned(inputs, positions)) is None:
            return None
        labels, shift, prompt = found
        if shift or prompt:
            labels = functional.pad(labels, (prompt - shift, shift), value=IGNORED)
        return labels.reshape(positions)

    def count(self, inputs: Inputs, positions: torch.Size) -> Number | None:
        """Return how many of those have a label."""
        if (found := self._aligned(inputs, positions)) is None:
            return None
        labels, shift, prompt = found
        return count_true(labels[..., 0 if prompt else shift :].ne(IGNORED))

    def _aligned(self, inputs: Inputs, positions: torch.Size) -> tuple[Tensor, int, int] | None:
        """Return the labels, how far they have yet to be shifted, and the positions before them."""
        is_given = self.shifted and isinstance(inputs.get("shift_labels"), Tensor)
        labels: Tensor = inputs["shift_labels" if is_given else "labels"]
        if labels.is_floating_point() or (self.shifted and labels.ndim < 2):
            return None
        # Prompt tuning puts positions without labels in front, and the last predicts the first.
        shape = labels.shape
        is_longer = len(positions) == len(shape) == 2 and positions[1] > shape[1]
        fits = positions[0] == shape[0] if is_longer else positions.numel() == shape.numel()
        prompt = positions[1] - shape[1] if is_longer else 0
        return (labels, int(self.shifted and not is_given), prompt) if fits else None

    def losses(
        self, scores: Scores, inputs: Inputs, smoothing: float
    ) -> tuple[Tensor, Tensor] | None:
        """Return each position's loss, which is 0 without a label, and which have one."""
        targets = self.targets(inputs, scores.values.shape[:-1])
        if targets is None or scores.classes < 2 or not targets.ndim:
            return None
        targets = targets.to(scores.values.device, torch.int64, non_blocking=True)
        scored = targets != IGNORED
        # On a GPU, a label that is no class would end the process.
        stray = scored & ((targets >= scores.classes) | (targets < 0))
        losses = [
            functional.cross_entropy(x, y, reduction="none", label_smoothing=smoothing)
            for x, y in scores.with_targets(targets.masked_fill(stray, IGNORED))
        ]
        return torch.cat(losses).view(targets.shape).masked_fill(stray, torch.inf), scored


@dataclass(frozen=True)
class Elementwise:
    """A mean over every label, as in regression and multi-label classification."""

    function: Callable[..., Tensor]

    def losses(
        self, scores: Scores, inputs: Inputs, smoothing: float
    ) -> tuple[Tensor, Tensor] | None:
        labels = inputs["labels"]
        if scores.head is not None or labels.numel() != scores.values.numel():
            return None
        logits = scores.logits(scores.values)
        targets = labels.reshape(logits.shape).to(logits, non_blocking=True)
        losses = self.function(logits, targets, reduction="none")
        return losses, torch.ones_like(losses, dtype=torch.bool)


Objective = CrossEntropy | Elementwise

NEXT_TOKEN = CrossEntropy(shifted=True)


def likeliest_first(predicts_next_token: bool) -> list[Objective]:
    """Return all objectives. The order decides between those that the numbers cannot tell apart."""
    return [
        CrossEntropy(shifted=predicts_next_token),
        CrossEntropy(shifted=not predicts_next_token),
        Elementwise(functional.mse_loss),
        Elementwise(functional.binary_cross_entropy_with_logits),
    ]

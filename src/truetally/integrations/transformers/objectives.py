"""The losses that models compute, each as a count of labels and a direct calculation."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

IGNORED = -100
_LOGITS_AT_ONCE = 1 << 24  # bounds the float32 copies that a direct calculation makes

Inputs = Mapping[str, Any]


def count_true(flags: Tensor) -> Any:
    """Count on the device that holds the flags: an `int` for the CPU, and otherwise a tensor."""
    count = torch.count_nonzero(flags)
    return count.item() if count.is_cpu else count


@dataclass(frozen=True)
class CrossEntropy:
    """Over the labels that are not -100. With `shifted`, each position predicts the next label."""

    shifted: bool

    def count(self, inputs: Inputs) -> Any:
        if self.shifted and "shift_labels" in inputs:
            return count_true(inputs["shift_labels"] != IGNORED)
        labels = inputs["labels"]
        return count_true((labels[..., 1:] if self.shifted else labels) != IGNORED)

    def applies(self, inputs: Inputs) -> bool:
        labels = inputs["labels"]
        return not labels.is_floating_point() and labels.ndim > self.shifted

    def row_totals(self, logits: Tensor, inputs: Inputs, smoothing: float) -> Tensor | None:
        targets = inputs["labels"]
        if self.shifted and "shift_labels" in inputs:
            targets = inputs["shift_labels"]
        elif self.shifted:
            targets = functional.pad(targets[..., 1:], (0, 1), value=IGNORED)
        classes = logits.shape[-1]
        flat = targets.reshape(-1).to(logits.device, torch.int64)
        if classes < 2 or flat.numel() * classes != logits.numel():
            return None
        if ((flat >= classes) | ((flat < 0) & (flat != IGNORED))).any():
            return None  # on a GPU, cross_entropy would end the process
        size = -(-_LOGITS_AT_ONCE // classes)
        pieces = zip(logits.reshape(-1, classes).split(size), flat.split(size), strict=True)
        losses = [
            functional.cross_entropy(_wide(x), y, reduction="none", label_smoothing=smoothing)
            for x, y in pieces
        ]
        return _by_row(torch.cat(losses), len(targets))


@dataclass(frozen=True)
class Elementwise:
    """A mean over every label, as in regression and multi-label classification."""

    function: Any

    def count(self, inputs: Inputs) -> Any:
        return inputs["labels"].numel()

    def applies(self, inputs: Inputs) -> bool:
        return True

    def row_totals(self, logits: Tensor, inputs: Inputs, smoothing: float) -> Tensor | None:
        labels, logits = inputs["labels"], _wide(logits)
        if labels.numel() != logits.numel():
            return None
        losses = self.function(logits, labels.reshape(logits.shape).to(logits), reduction="none")
        return _by_row(losses, len(labels))


Objective = CrossEntropy | Elementwise

OBJECTIVES: tuple[Objective, ...] = (
    CrossEntropy(shifted=True),
    CrossEntropy(shifted=False),
    Elementwise(functional.mse_loss),
    Elementwise(functional.binary_cross_entropy_with_logits),
)


def _wide(logits: Tensor) -> Tensor:
    return logits if logits.dtype == torch.float64 else logits.float()


def _by_row(losses: Tensor, rows: int) -> Tensor:
    return losses.reshape(rows, -1).cpu().double().sum(1)

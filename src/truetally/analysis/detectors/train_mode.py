"""The model is validated in training mode."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from typing import TYPE_CHECKING

from truetally.analysis.detectors.detector import (
    CALLS,
    OUTPUTS,
    Detector,
    Facts,
    at,
    some,
    spelled,
)
from truetally.analysis.detectors.layers import (
    depends_on_mode,
    has_dropout,
)
from truetally.analysis.detectors.splits import is_evaluation

if TYPE_CHECKING:
    from torch import nn

    from truetally.guarding.calls import Call
    from truetally.guarding.loaders import Batch
    from truetally.guarding.training import Training

_SELDOM = 5  # steps without such a call; a GAN's fakes and a teacher come at every step


class TrainMode(Detector):
    """A phase or a loss's name proves that a call without gradients is an evaluation.

    So does one whole pass over labelled data that is never trained on, if training then goes on.
    """

    kind = "train-mode"
    needs = CALLS, OUTPUTS

    def __init__(self, training: Training) -> None:
        super().__init__(training)
        self._module: nn.Module | None = None  # of the latest call, if that is suspect
        self._unaffected: set[nn.Module] = set()
        self._has_labels = self._has_hinted = self._has_alarmed = False
        self._latest = training.done
        self._passes: Counter[int] = Counter()  # the calls on each dataset, since one that trained
        self._whole_pass: Facts | None = None

    def batch(self, batch: Batch) -> None:
        self._has_labels = isinstance(batch.data, Mapping | list | tuple) and len(batch.data) > 1

    def forward(self, call: Call) -> None:
        self._module = None
        if call.has_grad or not call.is_training or call.module in self._unaffected:
            return
        training, source, self._module = self.training, call.source, call.module
        is_seldom, self._latest = training.done - self._latest >= _SELDOM, training.done
        if is_evaluation(training.phase):
            self._alarm(self._facts())
        elif source and source.dataset not in training.datasets and training.taken:
            self._passes[source.dataset] += 1
            is_whole = self._passes[source.dataset] == source.length and self._has_labels
            self._whole_pass = self._facts(needs_dropout=True) if is_whole else None
            self._hint(self._facts() if is_whole and not self._has_hinted else None)
        elif is_seldom and not self._has_hinted:
            self._hint(self._facts(needs_dropout=True))

    def recorded_loss(self, key: str) -> None:
        if self._module is not None and is_evaluation(key):
            self._alarm(self._facts())

    def backward(self, call: Call) -> None:
        self._alarm(self._whole_pass)
        self._module = self._whole_pass = None
        self._passes.clear()

    def _facts(self, needs_dropout: bool = False) -> Facts | None:
        if self._module is None or self._has_alarmed:
            return None
        inside = set(self._module.modules())
        active = {
            name: module
            for name, module in self.training.modules()
            if module in inside and module.training and depends_on_mode(module)
        }
        if not active:
            self._unaffected.add(self._module)
        # `update_bn` takes the momentum away while it gathers the statistics anew.
        is_updating = any(vars(m).get("momentum", 0) is None for m in active.values())
        if (
            not active
            or is_updating
            or (needs_dropout and not any(map(has_dropout, active.values())))
        ):
            return None
        return {**some(list(active)), "line": self.training.line}

    def _alarm(self, facts: Facts | None) -> None:
        if facts and not self._has_alarmed:
            self._has_alarmed = True
            self.record(self.found(self._latest, **facts))

    def _hint(self, facts: Facts | None) -> None:
        if facts:
            self._has_hinted = True
            self.record(self.found(self._latest, is_hint=True, **facts))

    @staticmethod
    def explain(step: int, facts: Facts) -> tuple[str, str, str]:
        evidence = (
            f"After step {step:,}, the model is evaluated in training mode{at(facts['line'])}, "
            f"with dropout or batch statistics switched on ({spelled(facts)})."
        )
        return facts["names"][0], evidence, "Call model.eval() first, and model.train() after."

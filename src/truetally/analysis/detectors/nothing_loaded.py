"""`load_state_dict(strict=False)` finds none of the weights, and says nothing."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from truetally.analysis.detectors.detector import (
    Detector,
    Facts,
    at,
)
from truetally.analysis.detectors.layers import (
    is_a,
)
from truetally.analysis.finding import counted

if TYPE_CHECKING:
    from torch import nn

    from truetally.guarding.optimizers import Optimizer
    from truetally.guarding.training import Training

_DEEPEST = 2  # as in `model.module.backbone`


class NothingLoaded(Detector):
    """After a load, every parameter is missing. Loading an adapter, or all but the head, has some.

    It is told at the next step, since a script may try again with other keys.
    """

    kind = "nothing-loaded"

    def __init__(self, training: Training) -> None:
        super().__init__(training)
        # Loading the Tally's state starts the detectors anew, and may come after the model's.
        self._failed: dict[nn.Module, Facts] = training.setup.memory.setdefault(self.kind, {})
        level = [training.model]
        for _ in range(_DEEPEST + 1):
            level = [m for m in level if not is_a(m, "ScriptModule")]
            for module in level:
                register = "register_load_state_dict_post_hook"
                self.handles.append(self.attach(module, register, self.loaded))
            level = [child for module in level for child in module.children()]

    def loaded(self, module: nn.Module, result: Any) -> None:
        names = {name for name, _ in module.named_parameters()}
        # Within its parent's load, a module's names have a prefix, and so are not among these.
        if names and names <= set(result.missing_keys) and result.unexpected_keys:
            keys = {"wanted": min(names), "given": min(result.unexpected_keys)}
            self._failed[module] = {**keys, "count": len(names), "line": self.training.line}
        else:
            self._failed.pop(module, None)

    def step(self, step: int, optimizer: Optimizer) -> None:
        if self._failed:
            self.record(self.found(step, **next(iter(self._failed.values()))))
            self._failed.clear()

    @staticmethod
    def explain(step: int, facts: Facts) -> tuple[str, str, str]:
        evidence = (
            f"Before step {step:,}, load_state_dict{at(facts['line'])} loaded none of "
            f"{counted(facts['count'], 'parameter')}: the model has keys like {facts['wanted']}, "
            f"and the file has keys like {facts['given']}."
        )
        cure = "Strip or add the prefix, and check the missing_keys that it returns."
        return "checkpoint", evidence, cure

"""A trainable parameter gets no gradient."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

from truetally.analysis.detectors.detector import (
    Detector,
    Entries,
    occurrence,
    some,
    spelled,
)
from truetally.analysis.detectors.layers import (
    is_a,
)
from truetally.analysis.finding import Finding, Severity
from truetally.report import Report
from truetally.states.guard import Status

if TYPE_CHECKING:
    from torch import nn

    from truetally.guarding.extra_pass import ExtraPass
    from truetally.guarding.optimizers import Optimizer
    from truetally.guarding.placement import Weight
    from truetally.guarding.training import Training

STARVED = "guard/starved"
CUT_OFF, UNUSED = range(2)  # the stages of the status

_PATIENCE, _LONG_PATIENCE = 9, 100  # steps
_CUT_OFF = (
    "The graph is cut on the way to the loss. Look for a detach() or a no_grad(), or for "
    "reentrant checkpointing after frozen layers: use_reentrant=False cures that."
)
_UNUSED = "If the model is not meant to use them, set requires_grad to False."


@dataclass
class _Suspect:
    """A weight without a gradient since a step, and in how many steps its module was called."""

    weight: Weight
    since: int
    optimizer: int
    handle: Any = None
    steps: int = 0
    calls: int = 0
    was_called: bool = False

    def call(self, *_: object) -> None:
        self.was_called = True


class NoGradient(Detector):
    """Follows each trainable weight that an inspection found with no gradient, until it has one.

    A module that runs, and whose output counts, is cut off. Any other is a rare head, or unused.
    """

    kind = "no-gradient"
    keys = (STARVED,)
    is_revocable = is_by_layer = True

    def __init__(self, training: Training) -> None:
        super().__init__(training)
        self._suspects: dict[int, _Suspect] = {}
        self._fed: set[str] = set()
        self._counts: dict[str, bool] = {}  # whether a weight's layer bears on what is trained
        self._told: tuple[int, list[str]] = (0, [])

    def gradients(self, optimizer: Optimizer) -> None:
        step = self.training.step_of(optimizer)
        if optimizer.update:
            self._inspect(step, optimizer)
        stages: dict[int, list[_Suspect]] = {}
        for key, suspect in list(self._suspects.items()):
            name, parameter = suspect.weight[:2]
            if suspect.optimizer == optimizer.index:
                if optimizer.has_gradient(parameter) or not parameter.requires_grad:
                    self._fed.add(name)
                    self._release(key)
                    continue
                suspect.steps += 1
                suspect.calls, suspect.was_called = suspect.calls + suspect.was_called, False
            if (stage := self._stage(suspect)) is not None:
                stages.setdefault(stage, []).append(suspect)
        stage = min(stages, default=0)
        worst = stages.get(stage, [])
        names = [suspect.weight.name for suspect in worst]
        if (stage, names) != self._told:
            self._told = stage, names
            facts = {**some(names), "steps": worst[0].steps} if worst else {}
            since = worst[0].since if worst else step
            self.record([(STARVED, Status(since, self.me, facts, stage))])

    def extra_pass(self, extra: ExtraPass) -> None:
        """Disturb the suspects' layers. If no output that is trained changes, they are unused."""
        calls = {call.module: call for call in extra.calls}
        for module, call in calls.items():
            layers = set(module.modules())
            inside = [s.weight for s in self._suspects.values() if s.weight.owner in layers]
            # Only a hook on a layer that has no others inside disturbs just its own weights' part.
            inside = [weight for weight in inside if next(weight.owner.children(), None) is None]
            hooks = dict.fromkeys((weight.owner for weight in inside), _disturbed)
            if inside and (plain := extra.run(call)) and (other := extra.run(call, hooks=hooks)):
                reached = [index for index in set(call.reached) if index < len(plain)]
                changed = [(plain[index] != other[index]).any() for index in reached]
                self.defer(partial(self._learn, [weight.name for weight in inside]), changed)

    def remove(self) -> None:
        for key in list(self._suspects):
            self._release(key)

    def _learn(self, names: Sequence[str], changed: Sequence[bool]) -> Entries:
        self._counts |= dict.fromkeys(names, any(changed) or not changed)
        return []

    def _inspect(self, step: int, optimizer: Optimizer) -> None:
        training, current = self.training, {id(weight.parameter) for weight in optimizer.weights}
        for key, suspect in list(self._suspects.items()):
            if suspect.optimizer == optimizer.index and key not in current:
                self._release(key)
        for weight in training.watched(optimizer.weights):
            parameter = weight.parameter
            if optimizer.has_gradient(parameter):
                self._fed.add(weight.name)
            elif parameter.requires_grad and parameter.numel():
                new = _Suspect(weight, step, optimizer.index)
                suspect = self._suspects.setdefault(id(parameter), new)
                if not (
                    suspect.handle or training.is_compiled or is_a(weight.owner, "ScriptModule")
                ):
                    register = "register_forward_pre_hook"
                    suspect.handle = self.attach(weight.owner, register, suspect.call)

    def _stage(self, suspect: _Suspect) -> int | None:
        name = suspect.weight.name
        never = name not in self._fed
        # Without an extra pass, only the best known of the layers that run in vain is spared.
        if self._counts.get(name, "pooler" not in name) or not never:
            if suspect.handle is None:  # in a compiled graph or a script, nothing tells if it ran
                return CUT_OFF if suspect.steps > (_PATIENCE if never else _LONG_PATIENCE) else None
            if suspect.calls >= _PATIENCE and 2 * suspect.calls > suspect.steps:
                return CUT_OFF
        return UNUSED if never and suspect.steps > _PATIENCE else None

    def _release(self, key: int) -> None:
        if handle := self._suspects.pop(key).handle:
            handle.remove()

    @classmethod
    def judge(cls, window: Report, total: Report) -> Finding | None:
        seen = occurrence(total, STARVED)
        if not seen or not seen.facts:
            return None
        evidence = (
            f"No gradient reached {spelled(seen.facts)} in the {seen.facts['steps']:,} steps from "
            f"step {seen.step:,} on."
        )
        severity: Severity = "warning" if seen.stage == CUT_OFF else "info"
        advice = _CUT_OFF if seen.stage == CUT_OFF else _UNUSED
        return Finding(cls.kind, seen.facts["names"][0], seen.step, severity, evidence, advice)


def _disturbed(module: nn.Module, args: Any, output: Any) -> Any:
    if isinstance(output, tuple) and not hasattr(output, "_fields"):
        return tuple(_disturbed(module, args, part) for part in output)
    return (
        0.25 - output.flip(-1) if is_a(output, "Tensor") and output.is_floating_point() else output
    )

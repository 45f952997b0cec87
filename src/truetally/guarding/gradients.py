"""Finds trainable parameters without gradients, and gradients that no optimizer uses."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from truetally.analysis.checks.guard.evidence import some
from truetally.analysis.checks.guard.no_gradient import CUT_OFF, UNUSED, UNUSED_SO_FAR
from truetally.guarding.notebook import Entries, Notebook
from truetally.guarding.placement import Weight
from truetally.guarding.tensors import fingerprint, flat, shard
from truetally.hooks import is_scripted
from truetally.states.guard import STARVED, UNHELD, Sighting, Status

PATIENCE = 9
LONG_PATIENCE = 100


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


class Starved:
    """Follows the trainable parameters that a look found without a gradient, until they get one.

    A module that runs and gets none is cut off. One that does not run may be a rare head.
    """

    def __init__(self, notebook: Notebook) -> None:
        self._notebook = notebook
        self._suspects: dict[int, _Suspect] = {}
        self._fed: set[str] = set()
        self._told: tuple[int, list[str]] = (0, [])

    def look(self, step: int, optimizer: int, held: Sequence[Weight], hookable: bool) -> None:
        """Take all the weights of an optimizer that is about to step."""
        current = {id(weight.parameter) for weight in held}
        for key, suspect in list(self._suspects.items()):
            if suspect.optimizer == optimizer and key not in current:
                self._release(key)
        for weight in held:
            parameter = weight.parameter
            if parameter.grad is not None:
                self._fed.add(weight.name)
            elif parameter.requires_grad and parameter.numel():
                suspect = self._suspects.setdefault(
                    id(parameter), _Suspect(weight, step, optimizer)
                )
                if hookable and suspect.handle is None and not is_scripted(weight.owner):
                    hook = self._notebook.hook(suspect.call)
                    suspect.handle = hook.attach(weight.owner, "register_forward_pre_hook")

    def step(self, step: int, optimizer: int) -> None:
        """See whether an optimizer's suspects have a gradient at last."""
        stages: dict[int, list[_Suspect]] = {}
        for key, suspect in list(self._suspects.items()):
            name, parameter = suspect.weight[:2]
            if suspect.optimizer == optimizer:
                if parameter.grad is not None or not parameter.requires_grad:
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
            self._notebook.add(STARVED, Status(since, self._notebook.me, facts, stage))

    def remove(self) -> None:
        for key in list(self._suspects):
            self._release(key)

    def _stage(self, suspect: _Suspect) -> int | None:
        never = suspect.weight.name not in self._fed
        if suspect.handle is None:  # in a compiled graph or a script, nothing tells whether it ran
            return CUT_OFF if suspect.steps > (PATIENCE if never else LONG_PATIENCE) else None
        if suspect.calls >= PATIENCE and 2 * suspect.calls > suspect.steps:
            return CUT_OFF
        if never and suspect.steps > PATIENCE:
            return UNUSED if suspect.steps >= LONG_PATIENCE else UNUSED_SO_FAR
        return None

    def _release(self, key: int) -> None:
        if handle := self._suspects.pop(key).handle:
            handle.remove()


class Unheld:
    """Finds parameters with gradients that no optimizer holds, and that nothing else updates."""

    def __init__(self, notebook: Notebook, optimizers: Sequence[torch.optim.Optimizer]) -> None:
        self._notebook, self._optimizers = notebook, optimizers
        self._suspects: list[tuple[Weight, torch.Tensor]] = []
        self._since = self._strays = 0

    def look(self, step: int, weights: Sequence[Weight]) -> None:
        """Take all the model's weights, just before a step."""
        if self._suspects:
            return
        held = self._held()
        unheld = [
            weight
            for weight in weights
            if held.pop(id(weight.parameter), None) is None
            and weight.parameter.requires_grad
            and weight.parameter.grad is not None
            and shard(weight.parameter).numel()
        ]
        # Tensors outside the model that are given gradients are master copies, or their shards.
        masters = sum(tensor.numel() for tensor in held.values() if tensor.grad is not None)
        if masters * self._notebook.world_size < sum(w.parameter.numel() for w in unheld):
            self._suspects = [(weight, _hash(weight)) for weight in unheld]
            self._since = step
            self._strays = sum(t.grad is None and t.requires_grad for t in held.values())

    def step(self, step: int) -> None:
        """Report the suspects that an optimizer unknown to the guard has not changed either."""
        if self._suspects and step >= self._since + PATIENCE - 2:
            held = self._held()
            still = [
                (weight.name, before, _hash(weight))
                for weight, before in self._suspects
                if id(weight.parameter) not in held
            ]
            self._suspects = []
            since, strays, me = self._since, self._strays, self._notebook.me

            def build(hashes: Sequence[tuple[str, int, int]]) -> Entries:
                if names := [name for name, before, after in hashes if before == after]:
                    yield UNHELD, Sighting(since, me, {**some(names), "strays": strays})

            self._notebook.defer(build, still)

    def _held(self) -> dict[int, torch.Tensor]:
        groups = (group for optimizer in self._optimizers for group in optimizer.param_groups)
        return {id(tensor): tensor for group in groups for tensor in group["params"]}


def _hash(weight: Weight) -> torch.Tensor:
    return fingerprint(flat(shard(weight.parameter)))

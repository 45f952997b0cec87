"""Weights that must be equal on several ranks differ."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from truetally.analysis.detectors.detector import (
    Detector,
    Entries,
    named,
    some,
    spelled,
    state,
)
from truetally.analysis.detectors.nonfinite import lost_at
from truetally.analysis.finding import Finding
from truetally.report import Report
from truetally.states.guard_hashes import Groups, Variants, WeightHashes

if TYPE_CHECKING:
    from torch import Tensor

    from truetally.guarding.optimizers import Optimizer
    from truetally.guarding.placement import Weight
    from truetally.guarding.training import Training

WEIGHT_HASHES = "guard/weight_hashes"

_ALL = (
    "The gradients are not being reduced, or the replicas never started equal. Call the DDP "
    "wrapper and not its .module, and look for a no_sync() that covers the last micro-batch. "
    "For replicas that differ by design, pass replicas=False."
)
_FEW = (
    "Look for code that changes these weights or their gradients on some ranks only, such as "
    "clipping by a local norm. If there is none, suspect the hardware."
)


class ReplicaDrift(Detector):
    """Each inspection sends a hash of every weight that other ranks hold too."""

    kind = "replica-drift"
    keys = (WEIGHT_HASHES,)
    is_by_layer = True

    def __init__(self, training: Training) -> None:
        super().__init__(training)
        self._first: dict[str, Tensor] = {}

    def before_step(self, optimizer: Optimizer) -> None:
        for weight in self._compared() if optimizer.update else ():
            if weight.is_beside_ddp and weight.name not in self._first:
                self._first[weight.name] = weight.fingerprint()

    def step(self, step: int, optimizer: Optimizer) -> None:
        if self.training.is_inspected(step) and (weights := self._compared()):
            hashes = [(self._first.get(w.name), w.fingerprint()) for w in weights]
            self.defer(partial(self._entries, step, [(w.name, w.copies) for w in weights]), hashes)

    def _compared(self) -> list[Weight]:
        training = self.training
        if training.world_size == 1 or not (training.setup.replicas and training.survey.is_placed):
            return []
        return training.watched([weight for weight in training.survey.weights if weight.has_copies])

    def _entries(self, step: int, weights: Sequence[tuple[str, str]], hashes: Any) -> Entries:
        held: dict[str, dict[str, int]] = {}
        for (name, copies), (first, now) in zip(weights, hashes, strict=True):
            # Beside DDP it may be sharded by hand, so only ranks that began alike are compared.
            held.setdefault(copies if first is None else f"{copies} from {first}", {})[name] = now
        groups: Groups = {
            (group, tuple(own)): {tuple(own.values()): self.me} for group, own in held.items()
        }
        yield WEIGHT_HASHES, WeightHashes(self.training.world_size, {step: (self.me, groups)})

    @classmethod
    def judge(cls, window: Report, total: Report) -> Finding | None:
        for step, (_, groups) in state(total, WEIGHT_HASHES, WeightHashes).looks.items():
            differing = {
                name: sides
                for (_, names), variants in groups.items()
                for index, name in enumerate(names)
                if len(sides := _sides(variants, index)) > 1
            }
            if not differing or step >= lost_at(total):
                continue
            name, (usual, *others) = next(iter(differing.items()))
            evidence = (
                f"After step {step:,}, {name} on {named(sum(others))} differs from its copy on "
                f"{named(usual)}."
            )
            if rest := list(differing)[1:]:
                evidence += f" So {'does' if len(rest) == 1 else 'do'} {spelled(some(rest))}."
            compared = {name for _, names in groups for name in names}
            advice = _ALL if 2 * len(differing) > len(compared) else _FEW
            return Finding(cls.kind, name, step, "error", evidence, advice)
        return None


def _sides(variants: Variants, index: int) -> list[int]:
    """Return the sets of ranks that agree on one tensor, the largest first."""
    sides: dict[int, int] = {}
    for hashes, ranks in variants.items():
        sides[hashes[index]] = sides.get(hashes[index], 0) | ranks
    return sorted(sides.values(), key=lambda ranks: (-ranks.bit_count(), ranks))

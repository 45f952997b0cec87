"""Pixels reach the first layer as they are stored, from 0 to 255."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING, Any

from truetally.analysis.detectors.detector import (
    CALLS,
    EXTRA_PASS,
    OUTPUTS,
    Detector,
    Entries,
    Facts,
    at,
)
from truetally.analysis.detectors.layers import (
    BATCH_NORMS,
    is_a,
    learns,
)

if TYPE_CHECKING:
    from torch import Tensor, nn

    from truetally.guarding.extra_pass import ExtraPass

_FEWEST_FEATURES = 16
_BRIGHT = 200
_NORMS = (*BATCH_NORMS, "GroupNorm", "LayerNorm", "InstanceNorm1d", "InstanceNorm2d")


class RawInputs(Detector):
    """In the extra pass, the first layer with weights gets whole numbers of up to about 255."""

    kind = "raw-inputs"
    needs = CALLS, OUTPUTS, EXTRA_PASS

    def extra_pass(self, extra: ExtraPass) -> None:
        call, step = extra.call, self.training.done + 1
        if not any(
            _is_dense(x) and (x.is_floating_point() or x.itemsize == 1) for x in call.inputs
        ):
            return
        inside = set(call.module.modules())
        layers = {m: name for name, m in self.training.modules() if m in inside and _has_weights(m)}
        first: list[tuple[nn.Module, Any]] = []

        def note(layer: nn.Module, _: object, args: Any, __: object) -> None:
            first.extend([] if first else [(layer, args[0] if args else None)])

        extra.run(hooks={layer: partial(note, layer) for layer in layers})
        if not first:
            return
        layer, x = first[0]
        if not (is_a(x, "Tensor") and _is_dense(x) and x.is_floating_point() and learns(layer)):
            return
        if not is_a(layer, *_NORMS) and x.numel() >= _FEWEST_FEATURES * len(x) > 0:
            # A norm makes the scale harmless, and a model that gives images may keep it on purpose.
            is_classifier = all(len(shape) < 3 for shape in call.shapes)
            is_hint = not is_classifier or any(is_a(module, *_NORMS) for module in inside)
            build = partial(self._entries, step, layers[layer], is_hint)
            self.defer(build, (x == x.round()).all(), x.amin().float(), x.amax().float())

    def _entries(self, step: int, layer: str, is_hint: bool, *figures: float) -> Entries:
        are_whole, lowest, highest = figures
        if are_whole and lowest >= 0 and _BRIGHT <= highest <= 255:
            return self.found(step, is_hint=is_hint or highest < 250, layer=layer, highest=highest)
        return []

    @staticmethod
    def explain(step: int, facts: Facts) -> tuple[str, str, str]:
        evidence = (
            f"At step {step:,}, the first layer{at(facts['layer'])} gets whole numbers of up to "
            f"{facts['highest']:.0f}, like pixels that have not been scaled."
        )
        return facts["layer"] or "model", evidence, "Divide them by 255, or normalise them."


def _is_dense(x: Tensor) -> bool:
    return x.ndim > 1 and str(x.layout) == "torch.strided" and not x.is_nested


def _has_weights(module: nn.Module) -> bool:
    return next(module.parameters(recurse=False), None) is not None

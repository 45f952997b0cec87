"""A layer that takes time first is given the batch first, so it runs across the samples."""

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
)
from truetally.analysis.detectors.layers import (
    is_a,
    is_time_first,
)
from truetally.analysis.detectors.sequences import agreements, offset_of

if TYPE_CHECKING:
    from truetally.guarding.calls import Call
    from truetally.guarding.extra_pass import ExtraPass


class BatchFirst(Detector):
    """The extra pass shows the layer's input. Its time axis is the model's axis of samples if:

    the output has one row for each of its places, the loader's batches are that long, or the
    targets follow the tokens along the other axis.
    """

    kind = "batch-first"
    needs = CALLS, OUTPUTS, EXTRA_PASS
    is_by_layer = True

    def extra_pass(self, extra: ExtraPass) -> None:
        training, call, step = self.training, extra.call, self.training.done + 1
        inside = set(call.module.modules())
        layers = {
            module: name
            for name, module in training.modules()
            if module in inside and is_time_first(module) and not training.is_ignored(f"{name}.")
        }
        given: dict[str, tuple[int, ...]] = {}

        def note(name: str, _: object, args: Any, __: object) -> None:
            if args and is_a(args[0], "Tensor") and args[0].ndim == 3:
                given.setdefault(name, tuple(args[0].shape))

        if layers:
            extra.run(hooks={module: partial(note, name) for module, name in layers.items()})
        for name, shape in given.items():
            length, width = shape[:2]
            if length == width or min(length, width) < 2 or call.inputs[0].shape[:1] != (length,):
                continue
            outputs = [call.shapes[index] for index in call.reached if call.shapes[index]]
            has_its_rows = [len(s) < 3 and s[0] == length and width not in s for s in outputs]
            is_a_batch = call.source is not None and call.source.batch_size == length
            counts = [agreements(t) for t in call.tokens if t.ids.shape == shape[:2]]
            is_shown = (bool(outputs) and all(has_its_rows)) or (is_a_batch and _is_full(call))
            self.defer(partial(self._entries, step, name, shape, is_shown), counts)
            return

    def _entries(self, step: int, name: str, shape: Any, is_shown: bool, counts: Any) -> Entries:
        is_shown |= 1 in map(offset_of, counts)
        return self.found(step, layer=name, shape=shape) if is_shown else []

    @staticmethod
    def explain(step: int, facts: Facts) -> tuple[str, str, str]:
        evidence = (
            f"At step {step:,}, {facts['layer']} takes time first and is given the batch first, "
            f"in shape {facts['shape']}, so it runs across the {facts['shape'][0]} samples."
        )
        return facts["layer"], evidence, "Make the layer with batch_first=True."


def _is_full(call: Call) -> bool:
    """An epoch's last batch may be short, and its length in time the batch size by chance."""
    return call.source is not None and call.source.position + 1 != call.source.length

"""A causal model can see the token that it is to predict."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

from truetally.analysis.detectors.detector import (
    CALLS,
    EXTRA_PASS,
    OUTPUTS,
    Detector,
    Entries,
    Facts,
)
from truetally.analysis.detectors.layers import (
    is_time_first,
)
from truetally.analysis.detectors.sequences import agreements, offset_of, tokens_of
from truetally.analysis.finding import counted
from truetally.states.elementwise import IGNORED

if TYPE_CHECKING:
    from torch import Tensor

    from truetally.guarding.extra_pass import ExtraPass
    from truetally.guarding.tokens import Tokens

# The change at a position, as a share of that where the token was changed. A causal model gives
# exactly 0, unless rounding carries a trace across positions, as an FFT's does.
_ROUNDING = {4: 1e-4, 8: 1e-4}  # by the bytes of a weight
_COARSE_ROUNDING = 5e-2


class _Changes(NamedTuple):
    """In how many of the `tried` rows an output changed, around the token that was replaced."""

    tried: int
    before: int
    here: int
    after: int
    other_rows: int


class _VisibleTarget(Detector):
    """In every other row, an extra pass replaces the token that follows a position with a loss."""

    needs = CALLS, OUTPUTS, EXTRA_PASS

    def extra_pass(self, extra: ExtraPass) -> None:
        found = tokens_of([extra.call])
        # An image's placeholder tokens must keep their number, or a kernel may fail.
        if any(x.is_floating_point() and x.ndim > 3 for x in extra.call.inputs):
            return
        for index, tokens in enumerate(found[:2]):
            for axis in (1, 0) if any(map(is_time_first, extra.call.module.modules())) else (1,):
                key = __name__, index, axis  # both detectors read the same passes
                if key not in extra.shared:
                    extra.shared[key] = _changes(extra, tokens, axis)
                if extra.shared[key]:
                    all_counts = [agreements(other, axis) for other in found]
                    self.defer(
                        partial(self._read, self.training.done + 1, index),
                        all_counts,
                        extra.shared[key],
                    )

    def _read(self, step: int, index: int, all_counts: Any, changes: Sequence[int]) -> Entries:
        offsets, seen = [offset_of(counts) for counts in all_counts], _Changes(*changes)
        # Experts with a capacity limit make every token's output depend on other tokens.
        if seen.tried and not seen.other_rows and self.is_visible(offsets[index], offsets, seen):
            return self.found(step, rows=seen.tried)
        return []

    def is_visible(self, offset: int | None, offsets: Sequence[int | None], seen: _Changes) -> bool:
        raise NotImplementedError


class FutureLeak(_VisibleTarget):
    """The target is the next token, and replacing that token changes the prediction of it."""

    kind = "future-leak"

    def is_visible(self, offset: int | None, offsets: Sequence[int | None], seen: _Changes) -> bool:
        return offset == 1 and seen.before == seen.tried

    @staticmethod
    def explain(step: int, facts: Facts) -> tuple[str, str, str]:
        evidence = (
            f"At step {step:,}, the model predicts each next token and can see it: replacing "
            f"a token changed the output before it, in {counted(facts['rows'], 'row')} tried."
        )
        cure = "Give attention a causal mask, as with is_causal=True, and let no layer look ahead."
        return "attention", evidence, cure


class UnshiftedLabels(_VisibleTarget):
    """The target is the token at the same position, in a model that looks only backwards.

    A masked model or an autoencoder looks both ways, and one that shifts inside cannot see it.
    """

    kind = "unshifted-labels"

    def is_visible(self, offset: int | None, offsets: Sequence[int | None], seen: _Changes) -> bool:
        is_causal = not seen.before and 2 * seen.after > seen.tried
        return offset == 0 and 1 not in offsets and is_causal and seen.here == seen.tried

    @staticmethod
    def explain(step: int, facts: Facts) -> tuple[str, str, str]:
        evidence = (
            f"At step {step:,}, the model is causal, and each position's target is the very "
            "token that it is given there."
        )
        cure = "It only learns to copy. Shift the labels: logits[:, :-1] against tokens[:, 1:]."
        return "labels", evidence, cure


def _changes(extra: ExtraPass, tokens: Tokens, axis: int) -> list[Tensor] | None:
    """Return the fields of `_Changes`. `axis` is that of time."""
    ids, has_loss = tokens.ids.movedim(axis, 1), tokens.targets.movedim(axis, 1) != IGNORED
    rows, length = ids.shape
    if length < 4 or tokens.output < 0:
        return None
    # Of the positions with a loss that have two more after them, take each row's middle one.
    so_far = has_loss[:, :-2].cumsum(1)
    middle = (2 * so_far < so_far[:, -1:]).sum(1, keepdim=True)
    is_tried = ids.new_ones(rows, 1).cumsum(0) % 2 == 1
    old, new = ids.gather(1, middle + 1), ids.gather(1, middle)
    is_tried &= (old != new) & (so_far[:, -1:] > 0)
    replaced = ids.scatter(1, middle + 1, new.where(is_tried, old)).movedim(1, axis).contiguous()
    outputs = [extra.run(), extra.run(swap=(tokens.ids, replaced))]
    plain, other = (tokens.by_position(found) if found else None for found in outputs)
    if plain is None or other is None:
        return None
    change = other.sub_(plain).nan_to_num_(0).abs_().amax(-1).float().movedim(axis, 1)
    before, here, after = (change.gather(1, middle + ahead) for ahead in range(3))
    least = min(weight.itemsize for weight in extra.call.module.parameters())
    noise = here * _ROUNDING.get(least, _COARSE_ROUNDING)
    changed = [
        (part > floor) & is_tried for part, floor in ((before, noise), (here, 0), (after, noise))
    ]
    return [part.sum() for part in (is_tried, *changed, (change > 0) & ~is_tried)]

"""Records each batch's loss with its weight, or tells the user why it cannot."""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from transformers import Trainer

from truetally.integrations._hosted import HostedTally
from truetally.integrations.transformers.logs import UNWEIGHED
from truetally.integrations.transformers.objectives import Inputs
from truetally.integrations.transformers.scale import Call, Scale, Weighed, loss_in, total_of

PASS_A_WEIGHT = (
    "it could not be matched with the logits. Pass loss_weight=, a function from a batch to the "
    "number of items that its loss is a mean over, and loss_uses_num_items=True if it is a sum "
    "divided by num_items_in_batch"
)
RETURN_ONE_LOSS = "loss_weight needs one number for each batch, returned by compute_loss"


class Losses:
    """Goes by the user's `weight` if there is one, and otherwise by the logits.

    `ranks` is the number of ranks that hold different data.
    """

    def __init__(
        self,
        tally: HostedTally,
        ranks: int,
        weight: Callable[[Inputs], Any] | None,
        uses_num_items: bool,
    ) -> None:
        if weight is not None and not callable(weight):
            raise TypeError("loss_weight is a function from a batch to its number of items")
        if uses_num_items and weight is None:
            raise ValueError("loss_uses_num_items describes a loss that has a loss_weight=")
        self._tally, self._ranks = tally, ranks
        self._weight, self._uses_num_items = weight, uses_num_items
        self._scales: dict[str, Scale] = {}
        self._record: Callable[..., None] | None = None

    def forget(self) -> None:
        """Check the formulas anew, as the model may have changed."""
        self._scales.clear()

    def record(self, trainer: Any, call: Call) -> Any:
        """Return `call.run()`, having recorded its loss."""
        if self._tally.is_paused:
            return call.run()
        if trainer.args.n_gpu > 1:
            result, weighed = call.run(), None
        elif self._weight is not None:
            count = self._weight(call.inputs)  # first, since the labels may be popped
            result = call.run()
            weighed = self._as_declared(trainer, loss_in(result), count, call.items)
        else:
            if call.path not in self._scales:
                smoothing = getattr(trainer.label_smoother, "epsilon", 0.0)
                self._scales[call.path] = Scale(self._ranks, smoothing)
            result, weighed = self._scales[call.path].weigh(call)
        if weighed is not None:
            # A name keeps its kind, so the first batch decides whether there is a perplexity.
            if self._record is None:
                self._record = self._tally.loss if weighed.per_token else self._tally.mean
            self._record("loss", total=weighed.total, weight=weighed.count)
        elif loss_in(result) is not None:
            self._tally.sum(UNWEIGHED, 1)
            self.explain(trainer)
        return result

    def explain(self, trainer: Any) -> None:
        """Say, once, why the Trainer's own loss stands."""
        if trainer.args.n_gpu > 1:
            remedy = "DataParallel hides each replica's weight; launch with torchrun instead"
        else:
            remedy = PASS_A_WEIGHT if self._weight is None else RETURN_ONE_LOSS
        self._tally.tell_once(
            f"the loss cannot be weighted exactly, so it stays the Trainer's own mean of batch "
            f"means: {remedy}"
        )

    def _as_declared(self, trainer: Any, loss: Any, count: Any, items: Any) -> Weighed | None:
        if not isinstance(loss, Tensor) or loss.numel() != 1:
            return None
        multiplier = count
        if items is not None:
            multiplier = items if self._uses_num_items else count
            # The stock method multiplies by the ranks even if the model ignores the items.
            is_stock = type(trainer).compute_loss is Trainer.compute_loss
            if trainer.args.average_tokens_across_devices and (is_stock or self._uses_num_items):
                multiplier = multiplier / self._ranks
        return Weighed(total_of(loss, multiplier), count, per_token=False)

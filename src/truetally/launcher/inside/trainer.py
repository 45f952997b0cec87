"""Hears the events of the Hugging Face Trainer, and so of TRL's trainers, and changes nothing."""

import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor

from truetally.keys import Role, guess
from truetally.keys.names import HOST
from truetally.launcher.inside.losses import Call
from truetally.recording.tally import Tally
from truetally.runlog.record import Record

_NOT_COPIED = Role.LEARNING_RATE, Role.COUNTER


class Trainer:
    """`on_loss` takes a loss that is none of torch's, and `on_text` what is printed."""

    def __init__(
        self,
        tally: Tally,
        record: Record,
        on_loss: Callable[[Call], None],
        on_text: Callable[[str], None],
    ) -> None:
        self._tally, self._record, self._on_loss, self._on_text = tally, record, on_loss, on_text
        self._hooked: weakref.WeakSet[Any] = weakref.WeakSet()

    def hear(
        self, handler: Any, event: str, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> None:
        """Take what the Trainer tells its callbacks."""
        arguments, state, *_ = args
        is_sft = any(cls.__name__ == "SFTConfig" for cls in type(arguments).__mro__)
        if is_sft and event == "on_init_end" and handler.model not in self._hooked:
            from truetally.hooks import Hook

            self._hooked.add(handler.model)
            Hook(self._after_forward, lambda *_: None).attach(
                handler.model, "register_forward_hook"
            )
        elif event == "on_train_begin":
            self._record.update(arguments, max(state.max_steps - state.global_step, 0))
        elif event == "on_log":
            self._copy(kwargs.get("logs") or {})

    def _copy(self, logs: Mapping[str, Any]) -> None:
        """Figures such as the reward and the gradient's norm are known to the Trainer alone."""
        for key, value in logs.items():
            if not isinstance(value, int | float):
                continue
            if (role := guess(key)).is_loss:
                self._on_text(
                    f"\n{key} {value:#.7g}\n" * key.startswith("eval")
                )  # it prints fewer digits
            elif not (role.is_of_the_machine or role in _NOT_COPIED):
                self._tally.last(HOST + key, value)

    def _after_forward(self, model: Any, args: Any, output: Any) -> None:
        """TRL's fused head gives each label's log-probability, and never the logits."""
        scores, mask = getattr(output, "log_probs", None), getattr(output, "label_mask", None)
        if isinstance(scores, Tensor) and isinstance(mask, Tensor):
            total = -scores.detach().float().sum()
            self._on_loss(Call("nll_loss", "sum", 0, scores.requires_grad, total, 0, None, mask))

"""What the run log takes from Lightning: its settings, its plan, and the figures that it logs."""

import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from torch import Tensor

from truetally.integrations._hosted import WORST, HostedTally
from truetally.integrations.lightning import internals
from truetally.integrations.lightning.overrides import After

if TYPE_CHECKING:
    from lightning.pytorch import Trainer

_SETTINGS = (
    *("max_epochs", "max_steps", "precision", "accumulate_grad_batches", "gradient_clip_val"),
    *("num_devices", "num_nodes"),
)


def settings(trainer: "Trainer") -> dict[str, Any]:
    """Return the module's hyperparameters, and the data's and the trainer's under their names."""
    own = {name: getattr(trainer, name) for name in _SETTINGS}
    own["strategy"] = type(trainer.strategy).__name__
    data = getattr(getattr(trainer, "datamodule", None), "hparams", {})
    return {**trainer.lightning_module.hparams, "datamodule": data, "trainer": own}


def planned_steps(trainer: "Trainer") -> int | None:
    """Under manual optimisation, only `max_steps` says how far `global_step` will count."""
    is_automatic = trainer.lightning_module.automatic_optimization
    steps = trainer.estimated_stepping_batches if is_automatic else trainer.max_steps
    return int(steps) if 0 < steps < math.inf else None


def follow_logging(trainer: "Trainer", take: Any) -> After | None:
    """Call `take(metrics)` with what a logger is given, or would be if there were one."""
    holder, *_ = *trainer.loggers, internals.logger_connector(trainer)
    if holder is None:
        return None
    return After(holder, "log_metrics", lambda metrics, *_, **__: take(metrics))


def record_batch(tally: HostedTally, trainer: "Trainer", outputs: Any, step: int) -> None:
    """Record the loss that `training_step` returned, which Lightning has divided."""
    loss = outputs.get("loss") if isinstance(outputs, Mapping) else None
    is_automatic = trainer.lightning_module.automatic_optimization
    if is_automatic and isinstance(loss, Tensor) and loss.numel() == 1:
        batches = trainer.accumulate_grad_batches
        loss = loss.reshape(()) if loss.dim() else loss
        tally.worst(WORST, loss if batches == 1 else loss * batches, ids=step)

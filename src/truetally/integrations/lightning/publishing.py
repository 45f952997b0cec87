"""Hands figures to Lightning's monitors, progress bar and loggers, as `self.log` would."""

import re
from collections.abc import Collection, Iterable
from typing import TYPE_CHECKING, Any

import torch

from truetally.states import Undefined

if TYPE_CHECKING:
    from lightning.pytorch import Trainer

_FIELD = re.compile(r"\{([^:}]*)")


def to_monitors(trainer: "Trainer", values: dict[str, float], prog_bar: Iterable[str]) -> None:
    """Show figures to callbacks and schedulers, and those in `prog_bar` on the progress bar."""
    if not values:
        return
    # Monitors see an undefined figure as NaN, since they would otherwise act on a stale one.
    trainer.callback_metrics.update(
        {key: torch.tensor(float(value), dtype=torch.float64) for key, value in values.items()}
    )
    trainer.progress_bar_metrics.update({key: values[key] for key in prog_bar if key in values})
    for checkpoint in trainer.checkpoint_callbacks:
        _keep_to_one_folder(checkpoint, values)


def to_loggers(trainer: "Trainer", values: dict[str, float], step: int) -> None:
    """Log the figures that exist."""
    defined = {key: value for key, value in values.items() if not isinstance(value, Undefined)}
    if defined:
        for logger in trainer.loggers:
            logger.log_metrics({**defined, "epoch": trainer.current_epoch}, step)
            logger.save()


def monitored(trainer: "Trainer") -> set[str]:
    """Return the keys without which a callback or a scheduler would end the run."""
    watchers = [*trainer.callbacks, *trainer.lr_scheduler_configs]  # type: ignore[attr-defined]
    return {
        key for watcher in watchers if isinstance(key := getattr(watcher, "monitor", None), str)
    }


def _keep_to_one_folder(checkpoint: Any, keys: Collection[str]) -> None:
    """Have `{val/loss}` in a file's name give `val_loss=…`, as the slash would make a folder."""
    template = getattr(checkpoint, "filename", None) or ""
    if getattr(checkpoint, "auto_insert_metric_name", False) and any(
        "/" in key and key in keys for key in _FIELD.findall(template)
    ):
        equals = checkpoint.CHECKPOINT_EQUALS_CHAR
        checkpoint.filename = _FIELD.sub(lambda m: m[1].replace("/", "_") + equals + m[0], template)
        checkpoint.auto_insert_metric_name = False

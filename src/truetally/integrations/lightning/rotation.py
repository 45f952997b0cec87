"""Keeps the last checkpoint from before a fault out of `ModelCheckpoint`'s reach."""

from typing import TYPE_CHECKING, Any

from truetally.integrations._hosted import HostedTally, to_spare
from truetally.integrations.lightning.overrides import After

if TYPE_CHECKING:
    from lightning.pytorch import Trainer


class Spared:
    """Stands in for the strategy's way of deleting a checkpoint, and puts some deletions off."""

    def __init__(self, trainer: "Trainer", tally: HostedTally) -> None:
        self._trainer, self._tally, self._start = trainer, tally, trainer.global_step
        self._steps: dict[str, int] = {}  # of the checkpoints that are there
        self._extra: set[str] = set()
        self._remove = trainer.strategy.remove_checkpoint
        self._after_saving = After(trainer.strategy, "save_checkpoint", self._saved)
        vars(trainer.strategy)["remove_checkpoint"] = self._remove_unless_needed

    def release(self, *, has_failed: bool) -> None:
        """Leave the strategy as it was, and if all is well delete what only this has kept."""
        self._after_saving.remove()
        vars(self._trainer.strategy).pop("remove_checkpoint", None)
        for path in self._extra if self._tally.is_calm and not has_failed else ():
            self._remove(path)

    def _saved(self, checkpoint: Any, filepath: Any, *_: Any, **__: Any) -> None:
        self._steps[str(filepath)] = self._trainer.global_step
        self._extra.discard(str(filepath))

    def _remove_unless_needed(self, filepath: Any) -> None:
        steps = self._steps
        steps.setdefault(str(filepath), self._start)
        self._extra.add(str(filepath))
        for path in sorted(self._extra - to_spare(steps, self._tally.calm)):
            self._extra.remove(path)
            del steps[path]
            self._remove(path)

"""Keeps the last checkpoint from before a fault out of `save_total_limit`'s reach."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any


class Spared:
    """A fault is certain only some windows after it began, so one checkpoint more may be kept."""

    def __init__(self) -> None:
        self._extra: Path | None = None

    @contextmanager
    def during_a_save(self, trainer: Any, new: Path, calm: float) -> Iterator[None]:
        """Hide the last checkpoint after which a window was calm, if it would be deleted."""
        limit, prefix = trainer.args.save_total_limit, new.name.rpartition("-")[0]
        found = (path for path in new.parent.glob(f"{prefix}-*") if path != new)
        steps = {int(n): path for path in found if (n := path.name.rpartition("-")[2]).isdigit()}
        step = max((step for step in steps if step < calm), default=min(steps, default=None))
        best = trainer.state.best_model_checkpoint
        kept = {str(new), str(best or new), *(str(steps[s]) for s in steps if s > (step or 0))}
        self._extra = None
        if step is None or not limit or len(kept) < limit or str(steps[step]) in kept:
            yield
            return
        hidden = steps[step].rename(new.with_name(f"good-{steps[step].name}"))
        try:
            yield
        finally:
            self._extra = hidden.rename(steps[step])

    def release(self) -> None:
        """Delete what only this has kept, once training has ended well."""
        if self._extra is not None:
            shutil.rmtree(self._extra, ignore_errors=True)
            self._extra = None

"""Keeps the last checkpoint from before a fault out of `save_total_limit`'s reach."""

import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from truetally.integrations._hosted import to_spare


class Spared:
    """Hides from the Trainer, while it saves, the checkpoints that it must not delete."""

    def __init__(self) -> None:
        self._extra: list[Path] = []

    @contextmanager
    def during_a_save(self, trainer: Any, new: Path, calm: float) -> Iterator[None]:
        limit, best = trainer.args.save_total_limit, trainer.state.best_model_checkpoint
        found = [*new.parent.glob(f"{new.name.rpartition('-')[0]}-*"), new]
        steps = {path: int(n) for path in found if (n := path.name.rpartition("-")[2]).isdigit()}
        latest_first = sorted(steps, key=lambda path: (path != new, -steps[path]))
        kept = list(dict.fromkeys([new, Path(best or new), *latest_first]))
        safe = kept[: max(limit, len({new, Path(best or new)}))] if limit and limit > 0 else kept
        self._extra = [path for path in to_spare(steps, calm) if path not in safe]
        with ExitStack() as hidden:
            for path in self._extra:
                hidden.callback(path.rename(path.with_name(f"spared-{path.name}")).rename, path)
            yield

    def release(self) -> None:
        """Delete what only this has kept, once training has ended well."""
        while self._extra:
            shutil.rmtree(self._extra.pop(), ignore_errors=True)

"""`--watch`: the numerics of a model's matrix products, on some of its updates."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import nn

from truetally.recipes.optimization import Updater
from truetally.recording.tally import Tally

BETWEEN_UPDATES = 0


class Watch:
    """Watches the first update and every `--watch-interval`th, if `--watch` names a target."""

    def __init__(self, model: nn.Module, updater: Updater, tally: Tally) -> None:
        options = updater.options
        self._watcher = None
        if options.watch:
            from truetally.numerics import watch  # which loads Numba

            self._watcher = watch(
                model,
                tally,
                layers=nn.Linear,
                target=options.watch,
                every=lambda n: (
                    n == 1 or (n != BETWEEN_UPDATES and n % options.watch_interval == 0)
                ),
                scaler=updater.scaler if options.fp16 else None,
                replicated_weights=not options.use_bmuf,
            )

    @contextmanager
    def during(self, update: int) -> Iterator[None]:
        """The block for one update. Outside it, as in validation, nothing is watched."""
        if self._watcher:
            self._watcher.step(to=update)
        yield
        if self._watcher:
            self._watcher.step(to=BETWEEN_UPDATES)

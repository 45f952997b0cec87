"""Puts true figures in the trainer's logs, and says once what has changed and what could not."""

import math
from collections.abc import Callable
from typing import Any

from truetally.integrations._hosted import HostedTally
from truetally.integrations.transformers import internals, logs, trl_names
from truetally.integrations.transformers.logs import Logs
from truetally.integrations.transformers.shield import Shield
from truetally.integrations.transformers.steps import StepHooks
from truetally.integrations.transformers.trl_figures import lists_of

_DIFFERENT, _ROUNDING = 1e-4, 1e-6  # the relative and the absolute gap that is worth a line
_RECORDED_AS = {"learning_rate": "lr", "grad_norm": "grad_norm"}
_DROP_LAST = "dataloader_drop_last=True drops a last batch that is not full"
_REPEATS = (
    "the last batch may count samples twice, as the repeats that fill it cannot be told apart: "
    "set the batch size to 1, or for an IterableDataset dispatch_batches=True"
)


class Corrections:
    """`whole_run` gives training's figures so far."""

    def __init__(
        self,
        trainer: Any,
        tally: HostedTally,
        steps: StepHooks,
        shield: Shield,
        whole_run: Callable[[], Logs],
    ) -> None:
        self._trainer, self._tally, self._steps = trainer, tally, steps
        self._shield, self._whole_run = shield, whole_run
        self._told: set[str] = set()
        self._exact: Logs = {}  # the latest figures in the run log, under the trainer's names

    def apply(
        self, stock: Logs, figures: Logs, prefix: str, mode: str, unlogged: Logs | None = None
    ) -> set[str]:
        """Put the true figures in place of the stock ones, and return the keys that are new."""
        if logs.FAULTS in figures:
            self.tell_of_fault()
            return set()
        loss = f"{prefix}loss"
        self._exact |= {prefix + key: value for key, value in figures.items()}
        replaced, of_trl = {loss: stock[loss]} if loss in stock else {}, {}
        if trl := self._steps.trl:
            means = trl.correct(mode, figures if unlogged is None else unlogged, self._whole_run())
            if mode == "eval":
                # TRL logs none of these for a prediction, and some versions drop a set's name.
                of_trl = {prefix + key: value for key, value in trl.exact(figures).items()}
                replaced |= {prefix + key: value for key, value in means.items()}
            figures = {key: value for key, value in figures.items() if not trl.owns(key)}
        true = logs.as_logs(figures, prefix) | of_trl
        self._exact |= true
        if mode == "eval":
            self._show_corrections(replaced, true)
        self._explain(mode, loss in stock and loss not in true, logs.UNSPLIT in figures)
        # What the user's code logs under one of these names is the user's choice.
        added = true.keys() - stock.keys()
        stock.update({key: value for key, value in true.items() if key in added or key == loss})
        return added - {loss} - (of_trl.keys() if prefix == "eval_" else set())

    def not_ours(self, logged: Logs) -> Logs:
        """Return those of a log's figures of which the run log has no exact one."""
        exact, trl = self._exact, self._steps.trl
        left_out = {"step", *(key for key, ours in _RECORDED_AS.items() if ours in exact)}
        left_out |= {key for key in logged if trl and trl.is_exact(key)}
        return {
            key: value
            for key, value in logged.items()
            if key not in left_out and not (key in exact and exact[key] is value)
        }

    def count_left_out(self, metrics: Logs, loader: Any, key: str) -> set[str]:
        """Say of how many samples the figures are, if the loader drops some. Return new keys."""
        if not self._trainer.args.dataloader_drop_last:
            return set()
        epoch = internals.epoch_of(loader)
        if epoch is None:
            self._tally.tell_once(f"evaluation may leave its last samples out: {_DROP_LAST}")
            return set()
        if not (left_out := epoch.samples % epoch.together):
            return set()
        metrics.setdefault(key, epoch.samples - left_out)
        self._tally.tell_once(
            f"evaluation left out {left_out:,} of {epoch.samples:,} samples: {_DROP_LAST}"
        )
        return {key}

    def tell_of_fault(self) -> None:
        if "fault" not in self._told:
            self._told.add("fault")
            self._tally.tell_once(
                "all figures stay the Trainer's own, as truetally cannot follow this trainer or "
                f"this version of it ({self._shield.fault or 'it failed on another rank'})"
            )

    def _show_corrections(self, stock: Logs, true: Logs) -> None:
        """Print both figures, at the first evaluation where they differ."""
        changes = [
            f"{key} from {theirs:.6g} to {true[key]:.6g}"
            for key, theirs in stock.items()
            if math.isfinite(true.get(key, math.nan))
            and not math.isclose(true[key], theirs, rel_tol=_DIFFERENT, abs_tol=_ROUNDING)
        ]
        if changes and "corrections" not in self._told:
            self._told.add("corrections")
            self._tally.say(f"corrected {', '.join(changes)}")

    def _explain(self, mode: str, loss_stays: bool, has_repeats: bool) -> None:
        """Name, in one warning, all that is not exact and has not been named."""
        trl, parts = self._steps.trl, []
        keys = lists_of(self._trainer).get(mode, {}).keys() - trl_names.NO_MEANS - self._told
        keys = {key for key in keys if not (trl and trl.is_exact(key))}
        if loss_stays and "loss" not in self._told:
            self._told.add("loss")
            parts.append(
                "the loss cannot be weighted exactly, so it stays the Trainer's own mean of batch "
                f"means: {self._steps.remedy}"
            )
        if keys:
            self._told |= keys
            names = ", ".join(sorted(keys))
            parts.append(f"TRL's means of batches stay, as they cannot be shown exact, for {names}")
        if trl and not lists_of(self._trainer) and "lists" not in self._told:
            self._told.add("lists")
            parts.append(f"TRL's means of batches stay, as there is no {trl_names.METRICS}")
        if has_repeats and not loss_stays and _REPEATS not in self._told:
            self._told.add(_REPEATS)
            parts.append(_REPEATS)
        if parts:
            self._tally.tell_once(". Also, ".join(parts))

"""The totals and the open window, as they are read, followed, saved and restored."""

from collections.abc import Mapping
from typing import Any

from truetally.recording.atomic import Changes, atomic
from truetally.recording.history import History
from truetally.recording.ledger import Ledger
from truetally.recording.listeners import Listener
from truetally.recording.outputs import Outputs
from truetally.recording.saving import warn_if_partial
from truetally.report import Formula, Report, derive
from truetally.report.report import misuse


class Totals:
    """Each call first finishes a flush that was cut short. The Tally's give the contracts."""

    def __init__(self, ledger: Ledger, outputs: Outputs) -> None:
        self._ledger, self._outputs = ledger, outputs

    def derive(self, key: str, formula: Formula) -> None:
        """Compute a further figure for every report."""
        with self._ledger.idle():
            self._ledger.formulas[key] = formula

    def subscribe(self, listener: Listener) -> None:
        """Tell a listener the run so far, and then all that happens."""
        ledger = self._ledger
        with ledger.idle():
            history = ledger.snapshot()[0]
            listener.restored(history.total("run").then(history.shared))
            ledger.listeners += (listener,)

    def unsubscribe(self, listener: Listener) -> None:
        """Tell a listener no more."""
        self._ledger.listeners = tuple(
            other for other in self._ledger.listeners if other is not listener
        )

    def peek(self, *, computes: bool = True) -> Report:
        """Return the open window. Unless it `computes`, none of the user's functions runs."""
        ledger = self._ledger
        with ledger.idle():
            window = ledger.snapshot()[0].shared
            return derive(ledger.collector.peeked(window), ledger.formulas) if computes else window

    def total(self, window: str) -> Report:
        """Return a named total."""
        ledger = self._ledger
        with ledger.idle():
            ledger.catch_up()
            return derive(ledger.history.total(window), ledger.formulas)

    def reset(self, window: str) -> None:
        """Start a named total afresh."""
        ledger = self._ledger
        with ledger.idle():
            ledger.catch_up()
            ledger.history.reset(window)

    def state_dict(self) -> dict[str, Any]:
        """Return the totals and the open window. A rank's clock alone does not make it differ."""
        ledger = self._ledger
        with ledger.idle():
            history, unshared = ledger.snapshot()
            saved = (history if unshared else ledger.history).dump()
            since = sum(ledger.spent.values())
        if ledger.world_size > 1:
            warn_if_partial(ledger.rank, unshared, ledger.has_recorded, history.equalled_by, since)
        return saved

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        """Go back to a saved state, or raise and change nothing."""
        ledger = self._ledger
        history = History.load(saved)
        with ledger.idle():
            ledger.catch_up(wait=True)
            ledger.observations.drain(ledger.states, ledger.spent)
            self._restore(history)
            ledger.collector.end_window()
            ledger.alarms.resume(is_same_run=bool(history.origin))
            for listener in ledger.listeners:
                listener.restored(history.total("run").then(history.shared))
            self._outputs.warn_once(misuse(history.shared, history.total("run")))

    @atomic
    def _restore(self, history: History) -> Changes:
        ledger = self._ledger
        yield from ((ledger.states.clear,), (ledger.spent.clear,))
        yield from ((setattr, ledger, "history", history), (setattr, ledger, "logged", ()))

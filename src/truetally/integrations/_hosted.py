"""A Tally whose loop belongs to a trainer, which logs, evaluates and saves on schedules apart."""

import inspect
import numbers
import operator
import os
import sys
import time
import weakref
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeVar

from tqdm import tqdm

from truetally import guarding, internals
from truetally.errors import printable, warn
from truetally.guarding.guard import check_every, check_ignore
from truetally.integrations._code import names_tally
from truetally.keys.names import HOST
from truetally.recording.alarms import kinds_to_stop
from truetally.recording.tally import Tally
from truetally.report import Report
from truetally.report.report import WALL_SHARE, as_figure
from truetally.states import Invalid, Undefined

T = TypeVar("T")

WORST = "loss/worst"  # each window's worst batches, with their steps

_SINCE_LOGGED = "since the trainer logged"
_MOST_LOGGED = 16  # of the trainer's logs between two flushes, that the live watch gets
# The run log has these. In a trainer's own log they would bury the rest.
_MINOR_READINGS = frozenset({"weight", "bits", "per_wall_s"})


class Stopwatch:
    """A clock that stands still while the trainer is idle, so that no rate is charged for it."""

    def __init__(self) -> None:
        self._banked = 0.0
        self._since: float | None = None

    def __call__(self) -> float:
        return self._banked + (0.0 if self._since is None else time.perf_counter() - self._since)

    def is_running(self) -> bool:
        return self._since is not None

    @contextmanager
    def running(self) -> Iterator[None]:
        """Let time pass in this block. Blocks may nest."""
        if self._since is not None:
            yield
            return
        self._since = time.perf_counter()
        try:
            yield
        finally:
            self._banked, self._since = self(), None


class HostedTally(Tally):
    """An evaluation closes a window wherever it falls, so what a trainer logs is a named total."""

    def __init__(
        self, run_dir: str | os.PathLike[str] | None, sinks: Iterable[Any], **options: Any
    ) -> None:
        self.stopwatch = Stopwatch()
        self._told: set[str] = set()
        self._scale_before: Any = None
        self._is_called_by_model = False
        self._uncopied: dict[str, Any] = {}
        super().__init__(run_dir, sinks=sinks, clock=self.stopwatch, **options)
        self._outputs.is_silent, self._own_config = False, self._outputs.record.config
        if self._watchdog:
            self._watchdog.is_at_work = self.stopwatch.is_running
        self.reset(_SINCE_LOGGED)

    @property
    def may_stop(self) -> bool:
        """Whether an alarm can stop the training."""
        return self._ledger.alarms.may_stop

    @property
    def calm(self) -> float:
        """The last step at which the losses are known to have been sound."""
        return self._ledger.alarms.watch.calm

    @property
    def is_calm(self) -> bool:
        """Whether the latest losses are sound."""
        return self._ledger.alarms.watch.is_calm

    def describe(self, settings: Any, total_steps: int | None = None) -> None:
        """Take the trainer's settings and plan. The user's own `config` stands in front."""
        self._outputs.describe(settings, total_steps)
        self._outputs.record.config |= self._own_config

    def begin_training(self, settings: Any, total_steps: int | None) -> None:
        """Note that the run is going, even if it had ended."""
        self.describe(settings, total_steps)
        self._ending.reopen()

    def end_training(self, error: BaseException | None) -> None:
        """Log how the run ended now, since the program may go on for days, as a notebook does."""
        self._write_copies()
        self._ending.write(error)

    def copy(self, logged: Mapping[str, Any], step: int | None) -> None:
        """Put the trainer's own figures in the window of this step, or else in the next one."""
        if self.rank == 0:
            self._uncopied.update(logged)
            if step == self._ledger.step and self._ledger.flushed:
                self._write_copies()

    def _write_copies(self) -> None:
        logged, self._uncopied = self._uncopied, {}
        figures = {f"{HOST}{key}": as_figure(v) for key, v in logged.items() if _is_figure(v)}
        if figures:
            self._ledger.logged = (
                *self._ledger.logged[-_MOST_LOGGED:],
                (self._ledger.step, figures),
            )
            if self._outputs.log:
                self._outputs.log.note_figures(figures)

    def close_with(self, owner: object) -> None:
        """Close when `owner` goes, or Python exits: an evaluation may follow any training."""
        weakref.finalize(owner, self.close)

    def lend_to(self, model: Any) -> None:
        """Make this `model.tally`, unless the model uses that name for something else."""
        if isinstance(getattr(model, "tally", None), HostedTally | None):
            model.tally = self
            self._is_called_by_model = names_tally(model)

    def start_over(self, has_trained: bool = False) -> None:
        """Begin a new run in the same log, if this one has logged a step or `has_trained`."""
        if has_trained or self.total().step:
            self.load_state_dict(Tally(sinks=[], distributed=False).state_dict())

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        super().load_state_dict(state_dict)
        try:
            self.total(_SINCE_LOGGED)
        except KeyError:
            self.reset(_SINCE_LOGGED)

    def before_update(self, scaler: Any) -> None:
        """Note the loss scale, if there is a scaler, between a backward pass and its update."""
        if self._scale_before is None and (scale := internals.loss_scale(scaler)) is not None:
            self._scale_before = scale.clone()

    def count_step(self, scaler: Any) -> Any:
        """Count an optimizer step, and return whether the scaler skipped it: `None` without one.

        What was recorded in a skipped step stays, as its losses are real.
        """
        self._scopes.count_step()
        before, self._scale_before = self._scale_before, None
        if before is None:
            return None
        # Only the falling scale shows it: a fused optimizer's `step` runs even when it skips.
        self.last("loss_scale", internals.loss_scale(scaler))
        return internals.loss_scale(scaler) < before

    def void(self, name: str, reason: str) -> None:
        """Note that some of a metric's data went unrecorded, so that the rest is not taken for all.

        It is then `Undefined` in this window and in any total over it. The caller tells the user.
        """
        scopes = self._scopes
        slot = scopes.key(name), self._layout.replicas(None, True, ())
        with scopes.observations.lock:
            scopes.window(discardable=False).add(slot, Invalid(reason, is_explained=True))

    def has_flushed(self, name: str) -> bool:
        """Tell whether an earlier window of this run, resumes included, has a metric."""
        return self._scopes.key(name) in self.total().states

    def open_keys(self) -> list[str]:
        """Return the open window's metrics, at no cost in `collect`'s functions."""
        return list(self._totals.peek(computes=False).states)

    def flush_at(self, step: int) -> Report:
        """Flush, never at an earlier step: loading the best model sets a trainer's step back."""
        try:
            return self.flush(max(step, self._ledger.step))
        finally:
            if self._uncopied:
                self._write_copies()

    def flush_pending(self, step: int) -> None:
        """Flush if any rank has something to report. Every rank must call this."""
        self.share()
        if self.open_keys():
            self.flush_at(step)

    def take_unlogged(self) -> Report:
        """Return the windows that have closed since the last call, merged."""
        report = self.total(_SINCE_LOGGED)
        self.reset(_SINCE_LOGGED)
        return report

    def tell_once(self, message: str) -> None:
        """Warn on the first rank, the first time."""
        if self.rank == 0 and message not in self._told:
            self._told.add(message)
            warn(message)

    def say(self, line: str) -> None:
        """Print on the first rank, above any progress bar."""
        if self.rank == 0:
            tqdm.write(printable(f"truetally: {line}"), file=sys.stderr)

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickled model needs truetally only if its own code records. It then gets a blank."""
        if self._is_called_by_model:
            return partial(HostedTally, None, ()), ()
        return operator.getitem, ((None,), 0)


def to_spare(steps: Mapping[T, int], calm: float) -> set[T]:
    """Return which checkpoints, saved at these steps, must stay in case a fault has begun.

    One is the last after which the losses were calm. The other is the next, which may become that.
    """
    ordered = sorted(steps, key=steps.__getitem__)
    sound = sum(steps[checkpoint] < calm for checkpoint in ordered)
    return set(ordered[max(0, sound - 1) : sound + 1])


def _is_figure(value: Any) -> bool:
    is_one = isinstance(value, numbers.Real) or getattr(value, "shape", None) in ((), (1,))
    return is_one and not isinstance(value, Undefined)


def guard_options(guard: bool | Mapping[str, Any]) -> dict[str, Any] | None:
    """Return the options that `guard=` asks for, or `None`. Raise now if the guard would later."""
    if not isinstance(guard, Mapping):
        return {} if guard else None
    known = list(inspect.signature(guarding.guard).parameters)[3:]
    for name in guard.keys() - known:
        raise TypeError(f"guard= has no option {name!r}; there are {', '.join(known)}")
    check_every(guard.get("every", 1))
    check_ignore(guard.get("ignore", ()))
    kinds_to_stop(guard.get("stop", False))
    return dict(guard)


def figures(report: Report, *, phase: str = "", outside: Iterable[str] = ()) -> dict[str, float]:
    """Return the figures worth a trainer's log: those in `phase`, and `outside` other phases."""
    readings = report.readings()
    others = tuple(f"{name}/" for name in (*outside, WALL_SHARE, WORST))
    return {
        key: value
        for key, value in report.items()
        if key.startswith(f"{phase}/" if phase else "")
        and not f"{key}/".startswith(others)
        and readings.get(key) not in _MINOR_READINGS
    }

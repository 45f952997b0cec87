"""One training process: takes what `patches.py` tells, and passes it to the parts that watch."""

import atexit
import multiprocessing.util
import os
import sys
import threading
import traceback
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from truetally import errors, internals
from truetally.launcher import spool
from truetally.launcher.inside import callers, losses, printed, settings, timing
from truetally.launcher.inside.evaluation import Evaluations
from truetally.launcher.inside.loaders import Loaders
from truetally.launcher.inside.models import Models
from truetally.launcher.inside.outbox import Outbox
from truetally.launcher.inside.shield import ALL, GUARD, LOSSES, PRINTS, RECORD, TRAINER, Shield
from truetally.launcher.inside.trainer import Trainer
from truetally.launcher.inside.training import Training
from truetally.launcher.inside.windows import Windows, ends_a_window
from truetally.recording.apart import ApartTally, is_any_other_open
from truetally.recording.context import is_capturing
from truetally.recording.exits import Exits, follow_exits
from truetally.runlog.record import Record

_WRITES_KEPT = 1024
_UNSTEPPED_AT_MOST = 1024  # backward passes, after which a window ends although no step has come
# The guard comes after the first step, or after so many passes, which no usual accumulation has.
_UNGUARDED_AT_MOST = 7
_FIRST_STEPS = 10  # in which several optimizers show whether they take turns, as a GAN's do

_PROGRESS = "loss", "compiled_loss", "backward_ends", "step_begins", "batch_ends"


class Rank:
    """Each public method but `tell` is an event. `tap` makes a stream tell what is written."""

    def __init__(self, folder: str, tap: Callable[[Any], None]) -> None:
        self._shield = Shield(lambda record: self._outbox.put(lambda: record), self._beat)
        self._try, self._note = self._shield.call, self._shield.note
        self._tally, self._timeline, self._loaders = ApartTally(), timing.Timeline(), Loaders()
        self._training = Training(self._tally, self._note, partial(self._try, LOSSES))
        self._evaluations = Evaluations(self._loaders)
        self._models = Models(self._tally, self._note)
        self._record, self._exits = Record(), Exits()
        told = self._fused_loss, partial(self.written, None)
        self._trainer = Trainer(self._tally, self._record, *told)
        self._written: deque[str] = deque(maxlen=_WRITES_KEPT)
        self._events, self._last_step, self._pid = 0, (0, 0), os.getpid()
        self._has_started = self._has_passes = False
        self._is_stepping = self._has_stepped = self._scaler_has_stepped = False
        self._outbox = Outbox(folder, self._beat, partial(self._shield.fail, ALL))
        self._windows = Windows(self._tally, self._timeline, self._outbox)
        follow_exits()
        errors.divert_warnings(self._note)
        for stream in {sys.__stdout__, sys.__stderr__} - {None}:
            self._try(PRINTS, tap, stream)
        atexit.register(self._end)
        # A forked child of `multiprocessing` runs no `atexit`.
        multiprocessing.util.Finalize(None, self._end, exitpriority=0)

    def tell(self, event: str, args: tuple[Any, ...]) -> None:
        self._try(ALL, self._take, event, args)

    def loss(self, *call: Any) -> None:
        # A loss inside a backward pass is being calculated again, for a checkpoint.
        if internals.backward_pass() == -1 and internals.has_a_value(call[-1]):
            self._try(LOSSES, self._take_loss, losses.call_of(*call), False)

    def compiled_loss(self, constants: tuple[Any, ...], parts: list[Any]) -> None:
        if internals.backward_pass() == -1:
            self._try(LOSSES, self._take_loss, losses.put_together(constants, parts), True)

    def loss_scaled(self, result: Any, scaler: Any, loss: Any) -> None:
        self._try(LOSSES, self._training.scaled, result, loss)

    def backward_begins(self, root: Any, *_: object) -> None:
        if self._is_trainings(root):
            self._outbox.thread = threading.current_thread()
            self._timeline.end(timing.FORWARD)
            frames = callers.frames()
            if not self._has_passes:
                self._training.is_policy = callers.speak_of_rewards(frames)
            name = callers.differentiated(callers.site_of(frames[0])) if frames else ""
            self._try(LOSSES, self._training.begin_backward, root, name)

    def backward_ends(self, _: None, root: Any, *__: object) -> None:
        if self._is_trainings(root):
            self._has_passes = True
            self._timeline.end(timing.BACKWARD)
            self._try(LOSSES, self._close_evaluation)
            self._training.end_backward()
            if not (self._training.optimizers or self._has_stepped):  # it updates by hand
                self._step(None)
            elif not self._has_stepped and len(self._training.unstepped) == _UNGUARDED_AT_MOST:
                self._guard(next(iter(self._training.optimizers)))
            elif len(self._training.unstepped) >= _UNSTEPPED_AT_MOST:
                self._close_window(unstepped_too=True)

    def optimizer_made(self, _: None, optimizer: Any, *__: object) -> None:
        self._training.made(optimizer)

    def step_begins(self, optimizer: Any) -> None:
        self._is_stepping = True

    def step_ends(self, optimizer: Any) -> None:
        # One optimizer's step may run another's, or its parent's. The innermost counts.
        if self._is_stepping:
            self._is_stepping = False
            rate = optimizer.param_groups[0].get("lr")
            # A distributed checkpoint makes an optimizer's state by an empty step.
            is_empty = not (self._has_passes or isinstance(rate, torch.Tensor) or rate != 0)
            # ZeRO steps once for each group of parameters, with nothing in between.
            is_repeated = self._has_passes and self._last_step == (id(optimizer), self._events - 1)
            self._last_step = id(optimizer), self._events
            if not (is_empty or is_repeated):
                self._has_stepped = self._scaler_has_stepped = True
                self._step(optimizer)

    def scaler_begins(self, scaler: Any, optimizer: Any) -> None:
        self._scaler_has_stepped = False
        if (scale := internals.loss_scale(scaler)) is not None:
            self._tally.last("loss_scale", scale)

    def scaler_ends(self, _: Any, scaler: Any, optimizer: Any) -> None:
        if not self._scaler_has_stepped and optimizer in self._training.optimizers:
            self._step(optimizer)  # it was skipped, and counts like any other

    def iteration_begins(self, *_: object) -> None:
        self._mark(timing.FORWARD)

    def iterator_made(self, iterator: Any, loader: Any) -> None:
        self._loaders.made(iterator, loader)
        self._mark(self._loaders.part_of(iterator))

    def batch_begins(self, iterator: Any) -> None:
        self._loaders.asked(iterator)
        self._mark(timing.FORWARD)

    def batch_ends(self, batch: Any, iterator: Any) -> None:
        self._mark(self._loaders.part_of(iterator))
        self._loaders.gave(iterator, batch)

    def written(self, _: Any, text: Any) -> None:
        # Generation and saving call nothing that is watched, but often show a progress bar.
        self._events += self._has_passes and threading.current_thread() is self._outbox.thread
        if self._evaluations.is_open and isinstance(text, str):
            self._written.append(text)

    def loaded(self, result: Any, module: Any, *_: object) -> None:
        self._try(GUARD, self._models.loaded, module, result)

    def trainer_event(self, *event: Any) -> None:
        self._try(TRAINER, self._trainer.hear, *event)

    def _take(self, event: str, args: tuple[Any, ...]) -> None:
        if event == "written":
            self.written(*args)
            return
        if self._tally.is_paused:  # the guard is running a copy of the model
            return
        self._events += event in _PROGRESS
        if is_capturing():
            self._note("Steps that are captured in a CUDA graph run no Python, and were not seen.")
        else:
            with internals.outside_dispatch_modes():
                getattr(self, event)(*args)

    def _fused_loss(self, call: losses.Call) -> None:
        self.tell("compiled_loss", losses.taken_apart(call))

    def _is_trainings(self, root: Any) -> bool:
        """Reentrant checkpointing starts further backward passes inside the one of training."""
        first = root[0] if type(root) in (list, tuple) and root else root
        is_real = hasattr(first, "placements") or internals.has_a_value(first)
        return is_real and internals.backward_pass() == -1

    def _take_loss(self, call: losses.Call | None, is_compiled: bool) -> None:
        if call is None or (not call.has_gradient and callers.is_no_evaluation()):
            return
        frames, term = callers.frames(), losses.term_of(call)
        term.name = (frames and callers.assigned(callers.site_of(frames[0]))) or call.function
        self._timeline.device = call.result.device
        if call.has_gradient:
            self._training.follow(call, term, is_compiled)
        split = self._evaluations.add(term, frames, call.target, call.has_gradient)
        if split is not None and not call.has_gradient:
            self._timeline.end_evaluation()
        if split in ("valid", "test"):
            self._try(GUARD, self._models.tell, "recorded_loss", f"{split}/loss")

    def _close_evaluation(self) -> None:
        step, texts = self._training.step, list(self._written)
        self._written.clear()
        if passes := self._evaluations.close():
            self._start()
            read = partial(self._try, PRINTS, printed.figures_in, texts)
            self._outbox.put(lambda: spool.Evaluation(step, passes(), read() or []))

    def _step(self, optimizer: Any) -> None:
        training = self._training
        if not training.step and is_any_other_open():
            self._end(has_own_tally=True)
            return
        if not training.unstepped:
            self._try(LOSSES, self._close_evaluation)
        is_new = training.take_step(optimizer)
        if optimizer is not None:
            if is_new and (rate := optimizer.param_groups[0].get("lr")) is not None:
                self._tally.last("lr", rate)
            self._timeline.end(timing.OPTIMIZER)
            self._guard(optimizer)
        is_settled = training.step >= _FIRST_STEPS or len(training.optimizers) < 2
        self._start()
        if is_new and is_settled and ends_a_window(training.step):
            self._close_window()

    def _guard(self, optimizer: Any) -> None:
        training = self._training
        self._try(GUARD, self._models.follow, optimizer, training.optimizers, training.step)

    def _close_window(self, *, unstepped_too: bool = False) -> None:
        self._start()
        self._try(LOSSES, partial(self._training.record, unstepped_too=unstepped_too))
        self._windows.close(self._training.step)

    def _mark(self, part: str) -> None:
        if threading.current_thread() is self._outbox.thread:
            self._timeline.end(part if torch.is_grad_enabled() else timing.VALID)
            self._windows.bound_the_timeline()

    def _start(self) -> None:
        if not self._has_started:
            self._has_started = True
            known = self._record, self._training.optimizers, self._tally.rank
            record = self._try(RECORD, settings.of_the_run, *known)
            config, origin, plan = record or ({}, {}, None)
            secrets = list(map(spool.digest, self._record.secrets))
            start = spool.Start(*self._beat()[:2], config, origin, plan, secrets)
            self._outbox.put(lambda: start)

    def _end(self, *, has_own_tally: bool = False) -> None:
        if self._pid != os.getpid():
            return
        has_own_tally |= not self._has_started and is_any_other_open()
        if not has_own_tally:
            self._try(ALL, self._send_the_rest)
        text = self._try(ALL, self._traceback) or ""
        self._shield.off.add(ALL)
        self._pid = 0
        errors.divert_warnings(None)
        self._outbox.put(lambda: spool.End(has_own_tally, text))
        self._outbox.close()

    def _traceback(self) -> str:
        error = self._exits.error(is_caller=True)
        lines = [] if error is None else traceback.format_exception(error, chain=False)
        return errors.without_secrets("".join(lines), self._record.secrets)

    def _send_the_rest(self) -> None:
        self._try(LOSSES, self._close_evaluation)
        if self._has_passes or self._training.step:
            if not self._models.searches:
                self._note("The guard was not on, as no optimizer took a step.")
            self._close_window(unstepped_too=not self._training.step)

    def _beat(self) -> spool.Beat:
        tally = self._tally
        return spool.Beat(tally.rank, tally.world_size, self._training.step, self._events, [])

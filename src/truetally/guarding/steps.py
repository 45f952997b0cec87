"""Follows the training step by step, from the guard's start or from a resume."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import nn

from truetally import internals
from truetally.analysis.checks.guard.evidence import state
from truetally.analysis.checks.guard.nonfinite import BACKWARD, FORWARD, UPDATE
from truetally.analysis.checks.guard.same_batch import IN_A_ROW
from truetally.distributed.layout import Layout
from truetally.errors import warn
from truetally.guarding import schedule
from truetally.guarding.batches import Batches
from truetally.guarding.gradients import Starved, Unheld
from truetally.guarding.modes import Modes
from truetally.guarding.notebook import Entries, Notebook
from truetally.guarding.passes import Pass, Passes
from truetally.guarding.placement import Survey, Weight
from truetally.guarding.updates import Look, compare_replicas
from truetally.guarding.witnesses import Witnesses
from truetally.report import Report
from truetally.states import guard as keys
from truetally.states.guard import Occasions, Series, Sighting

FIRST_LOOKS = 3

_PASSES_AT_MOST = 256
_UNCALLED_AT_MOST = 10  # steps, long after the model's parts have been hooked too


class _Track:
    """One optimizer. `taken` counts its steps since the start or the resume."""

    def __init__(
        self, notebook: Notebook, optimizer: torch.optim.Optimizer, index: int, past: Report
    ) -> None:
        self.optimizer, self.index, self.taken = optimizer, index, 0
        self.schedule = schedule.Schedule(notebook, optimizer, index, past)
        self.witnesses = Witnesses(notebook)
        self.is_stepping = self.has_gradients = False
        self.look: Look | None = None
        self.held: list[Weight] = []
        self.nonzero: list[torch.Tensor] = []
        self.scaler_notes: tuple[Any, Any] | None = None


class Steps:
    """Hooks a model and its optimizers. A step of the run is one of the busiest optimizer's."""

    def __init__(
        self,
        notebook: Notebook,
        model: nn.Module,
        optimizers: Sequence[torch.optim.Optimizer],
        layout: Layout,
        past: Report,
        every: int,
        replicas: bool,
    ) -> None:
        self._notebook, self._model, self._layout = notebook, model, layout
        self._every, self._replicas = every, replicas
        self._start = self.done = state(past, keys.STEPS, Series).count or past.step
        self.has_rollouts = False
        self._tracks = [_Track(notebook, one, i, past) for i, one in enumerate(optimizers)]
        self._batches, self._modes = Batches(notebook, past), Modes(notebook, model)
        self._starved, self._unheld = Starved(notebook), Unheld(notebook, optimizers)
        self._survey: Survey | None = None
        self._seen: list[Pass] = []
        self._passes = Passes(
            model, notebook, self._wants_hashes, self._is_evaluating, self._trained, self._backward
        )
        self._handles = []
        for track in self._tracks:
            for function, when in ((self._before, "pre"), (self._after, "post")):
                # The compiler ends its graph at an optimizer's step anyway.
                hook = notebook.hook(partial(function, track), traced=None)
                self._handles.append(hook.attach(track.optimizer, f"register_step_{when}_hook"))

    def remove(self) -> None:
        for handle in self._handles:
            handle.remove()
        self._passes.remove()
        self._starved.remove()
        for track in self._tracks:
            track.witnesses.remove()

    def _is_look(self, step: int, length: int = 1) -> bool:
        """Tell whether a step is among `length` that begin with a look."""
        return step - self._start < FIRST_LOOKS + length or step % self._every < length

    def _compares_batches(self, step: int) -> bool:
        return self._notebook.world_size > 1 and self._is_look(step, IN_A_ROW)

    def _wants_hashes(self) -> bool:
        return self._notebook.rank == 0 or self._compares_batches(self.done + 1)

    def _is_evaluating(self, flag: bool) -> bool:
        return self._modes.is_evaluating(flag, self._is_look(self.done + 1))

    def _trained(self, seen: Pass) -> None:
        if len(self._seen) < _PASSES_AT_MOST:
            self._seen.append(seen)
        if seen.hashes and self._notebook.rank == 0:
            self._batches.remember(self.done + 1, seen.hashes)

    def _backward(self) -> None:
        for track in self._tracks:
            track.witnesses.backward()

    @torch.no_grad()
    def _before(self, track: _Track, optimizer: Any, args: Any, kwargs: Any) -> None:
        notebook = self._notebook
        if not track.taken:
            notebook.locate()
        # A pause on one rank of several is a dummy batch: the weights still move on all of them.
        track.is_stepping = not (notebook.tally.is_paused and notebook.world_size == 1)
        if not track.is_stepping:
            return
        if self._is_look(self._start + track.taken + 1):
            self._survey = Survey(self._model, self._layout, notebook.rank)
            held = {id(tensor) for group in optimizer.param_groups for tensor in group["params"]}
            track.held = [w for w in self._survey.weights if id(w.parameter) in held]
            track.look = Look(track.held)
            track.scaler_notes = internals.scaler_notes(optimizer)
        track.schedule.before_step()
        # A closure, as Lightning passes, computes the gradients inside the step.
        if not any(map(callable, (*args[1:], kwargs.get("closure")))):
            self._take_gradients(track)

    def _take_gradients(self, track: _Track) -> None:
        step, survey = self._start + track.taken + 1, self._survey
        if not track.has_gradients:  # a subclass's step runs the hooks again in its parent's
            track.witnesses.judge_clearing(step)
            if track.look and survey:
                hookable = not (survey.is_compiled or self._passes.is_compiled)
                self._starved.look(step, track.index, track.held, hookable)
                self._unheld.look(step, survey.weights)
                track.witnesses.choose(track.held)
            self._starved.step(step, track.index)
            track.nonzero = track.witnesses.gradients() if self._notebook.rank == 0 else []
        if track.look:
            track.look.take_gradients(track.schedule.at_risk())
        track.has_gradients = True

    @torch.no_grad()
    def _after(self, track: _Track, *_: object) -> None:
        if not track.is_stepping:
            return
        if not track.has_gradients:
            self._take_gradients(track)
        look, track.look, track.is_stepping, track.has_gradients = track.look, None, False, False
        if not self._seen and all(_is_zero(g.get("lr")) for g in track.optimizer.param_groups):
            return  # the empty step by which a distributed checkpoint makes the optimizer's state
        track.taken += 1
        step = self._start + track.taken
        track.schedule.after_step()
        if look:
            if track.scaler_notes and self._survey:
                has_norms = self._survey.is_placed or self._notebook.world_size == 1
                look.finish(self._notebook, step, track.index, has_norms, *track.scaler_notes)
            track.witnesses.expect_clearing()
            del look  # its samples are not needed while the weights are hashed
        if step > self.done:
            self.done = step
            self._end_step(step, track)

    def _end_step(self, step: int, track: _Track) -> None:
        notebook, survey, passes, self._seen = self._notebook, self._survey, self._seen, []
        rank, world_size = notebook.rank, notebook.world_size
        if rank == 0:
            notebook.add(keys.STEPS, Series(step))
            if track.taken == 1:
                notebook.sight(keys.START, step, {})
            if track.taken == schedule.COMPARED:
                self._compare_with_the_past()
        self._passes.widen()
        if step - self._start == _UNCALLED_AT_MOST and not self._passes.ever_called:
            warn(
                f"the guard has seen no call of its model in {_UNCALLED_AT_MOST} steps, so it "
                "watches no batches, labels or outputs: give it the model that the loop calls"
            )
        self._unheld.step(step)
        modes = [seen.evaluating for seen in passes]
        self._modes.step(step, modes or [self._is_evaluating(self._model.training)])
        if survey and survey.is_placed and world_size > 1:
            if self._replicas and self._is_look(step):
                compare_replicas(notebook, step, survey.weights)
            if self._compares_batches(step):
                hashes = [one for seen in passes[:4] for one in seen.hashes]
                self._batches.compare(step, hashes, survey.data_group)
        # A policy's gradient is zero whenever its rollouts all earn the same reward.
        nonzero = [] if self.has_rollouts or notebook.tally.is_paused else track.nonzero
        notebook.defer(
            partial(_entries, step, rank),
            [(seen.labelled, seen.outputs, seen.gradients) for seen in passes],
            nonzero,
            [total for other in self._tracks for total in other.witnesses.arrived()],
            [total for other in self._tracks for total in other.witnesses.weights()],
        )

    def _compare_with_the_past(self) -> None:
        both = [(track.index, track.schedule.across_the_resume()) for track in self._tracks]
        step, me = self._start + 1, self._notebook.me
        if known := [(index, values) for index, values in both if values]:
            self._notebook.defer(
                lambda values: [(keys.RESUME, Sighting(step, me, schedule.facts(values)))], known
            )


def _is_zero(rate: Any) -> bool:
    return isinstance(rate, int | float) and rate == 0


def _entries(
    step: int,
    rank: int,
    passes: Sequence[Any],
    nonzero: Sequence[bool],
    arrived: Sequence[float],
    weights: Sequence[float],
) -> Entries:
    """Turn what every step measures into states. A sound step gives none."""
    labels = [labelled for labelled, _, _ in passes if labelled is not None]
    unlabelled = bool(labels) and not any(labels)
    if unlabelled:
        yield keys.UNLABELLED, Occasions({rank: (step,)})
    elif not labels and nonzero and not any(nonzero):
        yield keys.ZERO_GRADIENT, Occasions({rank: (step,)})
    # An output of minus infinity is a masked logit, and a mean over no labels is NaN.
    outputs = [x for labelled, found, _ in passes if labelled is not False for x in found]
    forward = any(not x < math.inf for x in outputs)
    if not all(map(math.isfinite, weights)):
        own = [*arrived, *(x for _, _, gradients in passes for x in gradients)]
        stage = FORWARD if forward else UPDATE if all(map(math.isfinite, own)) else BACKWARD
        yield keys.SPOILED_WEIGHTS, Sighting(step, 1 << rank, stage=stage)
    elif forward:
        yield keys.SPOILED_OUTPUT, Sighting(step, 1 << rank, stage=FORWARD)

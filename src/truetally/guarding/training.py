"""A training as the detectors see it, from the guard's start or from a resume."""

import fnmatch
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

from torch import nn

from truetally import internals
from truetally.analysis.detectors import DETECTORS
from truetally.analysis.detectors.detector import CALLS, EVENTS, INSIDE, Detector, Entries, state
from truetally.errors import warn
from truetally.guarding import deferred, extra_pass, patches, stack
from truetally.guarding.calls import Call, CallHooks
from truetally.guarding.loaders import Batch, Source, source_of
from truetally.guarding.optimizers import Optimizer
from truetally.guarding.placement import Survey, Weight, named_modules
from truetally.guarding.steps import StepHooks
from truetally.hooks import Function, Hook, Shield, idle, is_scripted
from truetally.recording.context import is_capturing
from truetally.recording.listeners import Subscription
from truetally.recording.tally import Tally
from truetally.report import Report
from truetally.states.guard import START, STEPS, UNWATCHED, Occurrence, Series, Unwatched

FIRST_INSPECTIONS = 3
EARLY_STEPS = 5  # which leaves a few for a guard that comes late, or has to hook the model's parts

_CALLS_AT_MOST = 256
_WALKED_A_STEP = 4
_UNCALLED_AT_MOST = 10  # steps, long after the model's parts have been hooked too


@dataclass
class Setup:
    """What lasts across a resume: what the guard was given, and the detectors' `memory`."""

    model: nn.Module
    tally: Tally
    subscription: Subscription
    shield: Shield
    every: int
    replicas: bool
    ignore: Sequence[str]
    extra_pass: bool
    memory: dict[str, Any] = field(default_factory=dict)


class Training:
    """Sends the hooks' events to the detectors, and their evidence to the Tally.

    `past` is the run so far. It `is_resumed` unless this model only follows another on one Tally.
    """

    def __init__(
        self, setup: Setup, optimizers: Sequence[Any], past: Report, is_resumed: bool
    ) -> None:
        self.setup, self.model, self.tally = setup, setup.model, setup.tally
        self.past, self.is_resumed = past, is_resumed
        self.start = self.done = state(past, STEPS, Series).count or past.step
        self.calls: list[Call] = []  # that have trained since the last step
        self.source: Source | None = None  # of the latest batch from a DataLoader
        self.datasets: set[int] = set()  # that have been trained on, as sources name them
        self.has_rollouts = self._has_had_extra_pass = False
        self._unwatched: set[str] = set()
        self.locate()
        self.optimizers, self.call_hooks = StepHooks(self, optimizers), CallHooks(self)
        has_loaders = internals.loader_iterator() is not None
        self._undo = [patches.BATCHES.add(self.shielded(self._batch))] if has_loaders else []
        self._undo.append(patches.SCHEDULER_STEPS.add(self.shielded(self._scheduler_step)))
        setup.subscription.follow_losses(partial(self.emit, "recorded_loss"))
        self._shields = {d.kind: Shield(partial(self._failed, d.kind)) for d in DETECTORS}
        self._detectors = [cls(self) for cls in DETECTORS if cls.kind not in setup.ignore]
        self._listeners = {event: self._listeners_of(event) for event in EVENTS}

    # Where the training stands

    def locate(self) -> None:
        """Ask the Tally where this rank stands, which changes if it joins a group later."""
        self.rank, self.world_size = self.tally.rank, self.tally.world_size

    def continue_from(self, step: int) -> None:
        """Count on from a step that was taken before the guard came. That is no resume."""
        self.start = self.done = step

    @property
    def taken(self) -> int:
        """The steps since the start or the resume."""
        return self.done - self.start

    @property
    def is_early(self) -> bool:
        """Whether the step under way is one of the first, which take the costliest evidence."""
        return self.done - self.start < EARLY_STEPS

    @property
    def reads_graphs(self) -> bool:
        """Whether the backward pass under way is one of the few whose whole graph is walked."""
        return self.is_early and len(self.calls) < _WALKED_A_STEP

    @property
    def phase(self) -> str:
        return self.setup.subscription.phase

    @property
    def line(self) -> str:
        """Where the script stands, outside a backward pass."""
        return stack.users_line()

    def step_of(self, optimizer: Optimizer) -> int:
        """Return the number of the step that an optimizer takes next, or is taking."""
        return self.start + optimizer.taken + 1

    def is_inspected(self, step: int, length: int = 1) -> bool:
        """Tell whether a step is among `length` that begin with an inspection of all weights."""
        return step - self.start < FIRST_INSPECTIONS + length or step % self.setup.every < length

    # The model

    @cached_property
    def survey(self) -> Survey:
        return Survey(self.model, self.setup.subscription.layout, self.rank)

    def resurvey(self) -> Survey:
        vars(self).pop("survey", None)
        return self.survey

    @property
    def is_compiled(self) -> bool:
        """Whether hooks on the model's layers may not run."""
        return self.survey.is_compiled or self.call_hooks.is_compiled

    def modules(self) -> Iterator[tuple[str, nn.Module]]:
        """Yield the model's modules, under the names that they have without wrappers."""
        return named_modules(self.model)

    def is_ignored(self, name: str) -> bool:
        """Tell whether `ignore=` covers a parameter's name, or a layer's with a dot after it."""
        patterns = (pattern for given in self.setup.ignore for pattern in (given, f"{given}.*"))
        return any(fnmatch.fnmatchcase(name, pattern) for pattern in patterns)

    def watched(self, weights: Sequence[Weight]) -> list[Weight]:
        return [weight for weight in weights if not self.is_ignored(weight.name)]

    # Hooks and events

    def shielded(self, function: Function, kind: str = "") -> Function:
        """Return a function whose first error turns off that kind's detector, or else the guard."""
        return partial(self._observe, self._shields[kind] if kind else self.setup.shield, function)

    def hook(self, function: Function, traced: Function | None = idle, kind: str = "") -> Hook:
        """Return a shielded hook. In a compiled graph it does what `traced` does.

        With None, it breaks the graph and runs.
        """
        return Hook(self.shielded(function, kind), traced)

    def emit(self, event: str, *args: Any) -> None:
        """Call the method of this name on each detector that has it."""
        for shield, method in self._listeners[event] if not self.setup.shield.has_failed else ():
            if not shield.has_failed:
                shield.call(method, *args)

    def trains_on(self, call: Call) -> None:
        """Take a call that a backward pass has reached."""
        self.emit("backward", call)
        if call.source and len(self.datasets) < _CALLS_AT_MOST:
            self.datasets.add(call.source.dataset)
        if len(self.calls) < _CALLS_AT_MOST:
            self.calls.append(call)
        if not call.arguments:
            call.release()

    def end_step(self, step: int, optimizer: Optimizer) -> None:
        if self.rank == 0:
            first = [(START, Occurrence(step, 1))] if not self.taken else []
            self.defer(lambda: [(STEPS, Series(step)), *first])
        if not self.taken:
            self._say_what_is_hidden()
        if self.is_early and not self._has_had_extra_pass and any(c.arguments for c in self.calls):
            self._has_had_extra_pass = True
            extra_pass.offer(self)
        self.emit("step", step, optimizer)
        for call in self.calls:
            call.release()
        self.done, self.calls = step, []
        self.call_hooks.end_step()
        if self.taken == EARLY_STEPS:
            self._listeners = {event: self._listeners_of(event) for event in EVENTS}
        if self.taken == _UNCALLED_AT_MOST and not self.call_hooks.ever_called:
            self.cannot_see("the model is never called", CALLS)
            warn(
                f"the guard has seen no call of its model in {_UNCALLED_AT_MOST} steps, so it "
                "watches no batches, labels or outputs: give it the model that the loop calls"
            )

    def remove(self) -> None:
        self.setup.subscription.follow_losses(None)
        for undo in (self.optimizers.remove, self.call_hooks.remove, *self._undo):
            undo()
        for detector in self._detectors:
            detector.remove()

    # Evidence

    def defer(self, build: Callable[..., Entries], *values: Any, kind: str = "") -> None:
        """Record the entries of `build(*values)`, once the host has the tensors' numbers."""
        shield = self._shields[kind] if kind else self.setup.shield
        deferred.defer(self.setup.subscription, shield, build, *values)

    def cannot_see(self, reason: str, *needs: str) -> None:
        """Say that the detectors with any of these needs are blind. With none given, all are."""
        if reason not in self._unwatched:
            self._unwatched.add(reason)
            kinds = [d.kind for d in self._detectors if not set(needs).isdisjoint(d.needs)]
            if kinds or not needs:
                say_unwatched(self.setup, reason, kinds)

    def _listeners_of(self, event: str) -> list[tuple[Shield, Function]]:
        own = (
            d for d in self._detectors if getattr(type(d), event) is not getattr(Detector, event)
        )
        due = (d for d in own if self.is_early or not d.is_early_only)
        return [(self._shields[detector.kind], getattr(detector, event)) for detector in due]

    def _observe(self, shield: Shield, function: Function, *args: Any) -> None:
        if not (shield.has_failed or self.setup.shield.has_failed or is_capturing()):
            shield.call(function, *args)

    def _batch(self, data: Any, iterator: Any) -> None:
        self.source = source_of(iterator, self.source)
        if self.source:
            self.emit("batch", Batch(self.source, data))

    def _scheduler_step(self, _: object, scheduler: Any, *__: object) -> None:
        if getattr(scheduler, "last_epoch", 1) > 0:  # making one steps it to 0
            self.emit("scheduler_step")
            self._undo[-1]()  # once is enough

    def _say_what_is_hidden(self) -> None:
        if self.is_compiled:
            self.cannot_see("the model is compiled", INSIDE)
        if any(is_scripted(weight.owner) for weight in self.survey.weights):
            self.cannot_see("the model has TorchScript in it", INSIDE)
        if ignored := [d.kind for d in DETECTORS if d.kind in self.setup.ignore]:
            say_unwatched(self.setup, "ignore= says so", ignored)

    def _failed(self, kind: str, error: Exception) -> None:
        say_unwatched(self.setup, "the guard met an error of its own", [kind])
        warn(f"the guard is off for {kind} on rank {self.rank}, after {error!r}; training goes on")


def say_unwatched(setup: Setup, reason: str, kinds: Sequence[str]) -> None:
    """Record, for `check` to tell, that some kinds of finding are not looked for, or all."""
    unwatched = Unwatched({reason: tuple(sorted(kinds))})
    setup.subscription.record((), lambda _: [((UNWATCHED, ""), unwatched)])

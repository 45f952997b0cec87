"""The blocks that decide where an observation goes: `phase`, `step` and `paused`."""

import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

from truetally.errors import warn
from truetally.recording.clock import Clock
from truetally.recording.context import refuse_capture
from truetally.recording.names import Names
from truetally.recording.observations import Observations, Scope
from truetally.recording.steps import Step
from truetally.recording.window import Window

_new = tuple.__new__  # a third of the cost of calling the class


class Scopes:
    """Scopes belong to the Tally, not to a thread, so hooks that autograd runs on threads of its
    own record where the training loop stands.

    Threads and generators may leave blocks in any order, and a signal may cut the leaving short.
    So a block only notes that it is open or not, and the scope is worked out from all that are.
    """

    def __init__(self, now: Callable[[], float]) -> None:
        self.clock, self.names, self.observations = Clock(now), Names(), Observations(Scope())
        # The buffer that a plain number goes to in this scope, by name.
        self.route = self.observations.window.routes.setdefault(Scope(), {})
        self._phases: dict[object, str] = {}
        self._pauses: dict[object, str] = {}
        self._in_step = False
        self._updates = 0
        self._inherited: list[Observations] = []  # from the processes that forked this one
        self._closed = False
        self.on_loss: Callable[[str], None] | None = None  # takes the key of each `Tally.loss`

    @property
    def paused(self) -> int:
        """How many pauses are open."""
        return self.observations.scope.paused

    def phase(self, name: str) -> AbstractContextManager[None]:
        return self._block(self._phases, name, "phase()")

    def pause(self, when: bool) -> AbstractContextManager[None]:
        return self._block(self._pauses, "pause", "paused()") if when else nullcontext()

    @contextmanager
    def step(self) -> Iterator[Step]:
        refuse_capture("step()")
        phase, in_step, paused = self.observations.scope
        step = Step(phase)
        if self._in_step:
            raise RuntimeError("steps do not nest; open one for each optimizer step")
        if paused:
            yield step
            return
        self.names.claim(step.slot[0], "step()")
        if in_step:  # two signals have cut the last one's end short
            self._update()
        try:
            self._in_step = True
            self._update()
            yield step
        except BaseException:
            step.reasons += ["exception"]
            raise
        finally:
            step.open, self._in_step, self.observations.ending = False, False, step
            try:
                self._update()
            except BaseException:
                self._update()
                raise

    def count_step(self) -> None:
        """Count a step that holds no observations. Unlike an empty block, it launches nothing."""
        with self.observations.lock:
            phase, in_step, paused = self.observations.scope
            if not (in_step or paused):
                step = Step(phase)
                self.names.claim(step.slot[0], "step()")
                self.observations.count(step)

    def mark(self) -> object:
        """Return something that changes when a block opens or ends, or anything is recorded."""
        return self._updates, self.observations.mark()

    def key(self, name: str) -> str:
        """Return a name with the current phase before it."""
        phase = self.observations.scope.phase
        return f"{phase}/{plain_name(name)}" if phase else plain_name(name)

    def window(self, discardable: bool) -> Window:
        """Return where the host's observations go just now."""
        if self._closed:
            raise RuntimeError("this Tally is closed")
        if self._inherited and _in_loader_worker():
            warn("what a DataLoader worker records stays in that worker; return it with the batch")
        observations = self.observations
        return (
            observations.staged
            if discardable and observations.scope.in_step
            else observations.window
        )

    def warn_if_in_step(self) -> None:
        """Warn that the open step is in no flush or checkpoint made now."""
        refuse_capture("Flushing or saving a Tally")
        if self.observations.scope.in_step:
            warn(
                "a step is still open, so what it has recorded will go in the next window and in "
                "no checkpoint made now; flush and save after the `with tally.step()` block"
            )

    def close(self) -> None:
        """Make every later recording raise."""
        self._closed, self.route = True, {}
        self.observations.window.routes, self.observations.staged.routes = {}, {}

    def after_fork(self) -> None:
        """In a forked child, set the parent's observations aside, with any locks held on them."""
        # They are kept, because freeing a CUDA tensor in a forked child can crash it.
        self._inherited.append(self.observations)
        self.observations = Observations(self.observations.scope)
        self.clock = Clock(self.clock.now)
        self._update()

    @contextmanager
    def _block(self, blocks: dict[object, str], name: str, call: str) -> Iterator[None]:
        refuse_capture(call)
        block, name = object(), name if type(name) is str and name else plain_name(name)
        try:
            blocks[block] = name
            self._update()
            yield
        finally:
            del blocks[block]
            try:
                self._update()
            except BaseException:
                self._update()
                raise

    def _update(self) -> None:
        """Enter the scope of the blocks that are open."""
        observations = self.observations
        with observations.lock:
            self._updates = update = self._updates + 1
            scope = _new(Scope, ("/".join(self._phases.values()), self._in_step, len(self._pauses)))
            if scope.phase != self.clock.phase:
                self.clock.switch(scope.phase)
            observations.enter(scope)
            window = observations.staged if scope.in_step else observations.window
            self.route = window.routes.setdefault(scope, {})
            if self._updates != update:  # the collector has closed a generator's block meanwhile
                self._update()


def plain_name(name: str) -> str:
    """Return a name as plain text, even if it is of a subclass, such as an enum's member."""
    if not isinstance(name, str):
        raise TypeError(f"a name is a string, not {type(name).__name__}; it comes first")
    if not name:
        raise ValueError("a name cannot be empty")
    return str.__str__(name)


def _in_loader_worker() -> bool:
    data = sys.modules.get("torch.utils.data")
    return data is not None and data.get_worker_info() is not None

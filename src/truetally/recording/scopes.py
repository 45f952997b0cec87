"""The blocks that decide where an observation goes: `phase`, `step` and `paused`."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from truetally.recording import operands
from truetally.recording.buffer import Buffer
from truetally.recording.clock import Clock
from truetally.recording.host import NEGATIVE_WEIGHT
from truetally.recording.kinds import Kind
from truetally.recording.layout import Layout, Replicated
from truetally.recording.names import Names
from truetally.recording.steps import Step, StepBook, steps_key
from truetally.recording.window import Address, Window


class Scopes:
    """Routes observations to buffers. Scopes belong to the Tally, not to a thread, so hooks that
    autograd runs on threads of its own record where the training loop stands.
    """

    def __init__(self, layout: Layout, clock: Callable[[], float]) -> None:
        self._layout = layout
        self._clock = Clock(clock)
        self._names = Names()
        self._window = Window()
        self._steps = StepBook(self._window)
        self._paused = 0
        self._in_step = False
        self._closed = False
        # For each combination of scopes, the buffer that a plain call with each name goes to.
        self._routes: dict[tuple[str, bool], dict[str, Buffer]] = {}
        self._reroute()

    @property
    def is_paused(self) -> bool:
        """Whether calls record nothing just now. A hook can ask before it does any work."""
        return bool(self._paused)

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        """Prefix keys with `name/`, and keep this block's time out of the enclosing `per_s`."""
        outer = self._clock.phase
        self._clock.switch(self._key(name))
        self._reroute()
        try:
            yield
        finally:
            self._clock.switch(outer)
            self._reroute()

    @contextmanager
    def paused(self, when: bool = True) -> Iterator[None]:
        """Record nothing in this block, as for a dummy batch. `when=False` records as usual."""
        depth = int(bool(when))
        self._paused += depth
        self._reroute()
        try:
            yield
        finally:
            self._paused -= depth
            self._reroute()

    @contextmanager
    def step(self) -> Iterator[Step]:
        """Count one optimizer step, whose observations `discard` or an exception can drop."""
        if self._in_step:
            raise RuntimeError("steps do not nest; open one for each optimizer step")
        step, phase = Step(), self._clock.phase
        if self._paused:
            yield step
            return
        self._names.claim(steps_key(phase), "step()")
        self._in_step = True
        self._reroute()
        try:
            yield step
        except BaseException:
            step.discard("exception")
            raise
        finally:
            self._in_step = step.open = False
            self._reroute()
            self._steps.end(step, phase)

    def _reroute(self) -> None:
        if self._paused or self._closed:
            self._route: dict[str, Buffer] = {}
        else:
            self._route = self._routes.setdefault((self._clock.phase, self._in_step), {})

    def _key(self, name: str) -> str:
        if not isinstance(name, str):
            raise TypeError(f"a name is a string, not {type(name).__name__}; it comes first")
        if not name:
            raise ValueError("a name cannot be empty")
        # `str.__str__` gives the plain text of a subclass, such as an enum's member.
        return (
            f"{self._clock.phase}/{str.__str__(name)}" if self._clock.phase else str.__str__(name)
        )

    def _buffer(self, kind: Kind, name: str) -> Buffer:
        """Return the buffer for a call without options, and remember the way to it."""
        self._names.claim(self._key(name), f"{kind.name}()")
        replicas = self._layout.replicas(None, kind.replicated, ())
        buffer = self._route[name] = self._buffer_at(kind, name, replicas)
        return buffer

    def _buffer_at(
        self,
        kind: Kind,
        name: str,
        replicas: str,
        labels: tuple[str, ...] = (),
        option: Hashable = None,
    ) -> Buffer:
        if self._closed:
            raise RuntimeError("this Tally is closed")
        window = self._steps.staged if self._in_step and kind.discardable else self._window
        address = Address(self._key(name), replicas, labels, option)
        return window.buffer(address, kind, self._clock.phase)

    def _observe(
        self,
        kind: Kind,
        name: str,
        value: Any,
        weight: Any = 1,
        mask: Any = None,
        replicated: Replicated = None,
        by: Any = None,
        labels: Sequence[object] | None = None,
        summed: bool = False,
        *,
        option: Hashable = None,
        replicas: str | None = None,
    ) -> None:
        """Record anything that is more than a plain number."""
        if self._paused:
            return
        key = self._key(name)
        try:
            names = _labels(by, labels)
            if replicas is None:
                replicas = self._layout.replicas(
                    replicated, kind.replicated, (value, weight, mask, by)
                )
            batch = operands.batch(value, weight, mask, by, len(names), summed)
            if mask is None and _is_negative(batch.weights):
                raise ValueError(NEGATIVE_WEIGHT)
            for claimed in (key, *(f"{key}/{label}" for label in names)):
                self._names.claim(claimed, f"{kind.name}()")
            if names:
                self._buffer_at(kind, name, replicas, names).observe(batch)
                batch.ids = None
            self._buffer_at(kind, name, replicas, option=option).observe(batch)
        except (TypeError, ValueError) as error:
            plain = TypeError if isinstance(error, TypeError) else ValueError
            raise plain(f"{kind.name}({name!r}): {error}") from None


def _is_negative(weights: Any) -> bool:
    if operands.is_tensor(weights):
        return False
    return bool((weights < 0).any() if operands.shape_of(weights) else weights < 0)


def _labels(by: Any, labels: Sequence[object] | None) -> tuple[str, ...]:
    if by is None and labels is None:
        return ()
    if by is None or labels is None or isinstance(labels, str) or not len(labels):
        raise TypeError("by= and labels= go together: an id for each element, a label for each id")
    names = tuple(map(str, labels))
    if len(set(names)) < len(names):
        raise ValueError(f"the labels must differ, but they are {list(names)}")
    return names

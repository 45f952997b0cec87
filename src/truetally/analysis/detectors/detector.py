"""What a detector is: one file with a mistake's evidence, its rule and its message.

While the model trains, the guard calls the events that a detector defines, and the detector records
states. They travel with the flush, and `judge` reads them, in the run and from its log alike. Since
a log is checked without torch, a detector imports none: it uses the methods of what it is handed.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, TypeVar

from truetally.analysis.finding import Finding, listed
from truetally.report import Report
from truetally.states import State
from truetally.states.guard import PREFIX, Occurrence, Status, ranks_in

if TYPE_CHECKING:
    from torch import Tensor, nn

    from truetally.guarding.calls import Call
    from truetally.guarding.extra_pass import ExtraPass
    from truetally.guarding.loaders import Batch
    from truetally.guarding.losses import Loss
    from truetally.guarding.optimizers import Optimizer
    from truetally.guarding.training import Training

Kind = TypeVar("Kind", bound=State)
Entries = Iterable[tuple[str | tuple[str, str], State]]  # a key may name the ranks with its data
Facts = Mapping[str, Any]

# What a detector `needs` to see, so that the guard can name those that are blind.
CALLS = "the model's calls"
OUTPUTS = "its outputs, and its calls without gradients"
INSIDE = "its layers' calls, or their autograd nodes"
EXTRA_PASS = "an extra forward pass"
GRADIENTS = "the parameters' gradients at the step"

EVENTS = (
    *("batch", "forward", "recorded_loss", "loss", "backward", "arrival", "new_optimizer"),
    *(
        "before_step",
        "gradients",
        "after_step",
        "extra_pass",
        "step",
        "rollout",
        "loaded",
        "scheduler_step",
    ),
)
ALARM, HINT = range(2)  # the stages of what `found` records

_NAMED_AT_MOST = 3


class Detector:
    """Most record `found(...)` and define `explain`. Others name their `keys`, and `judge` them."""

    kind: ClassVar[str]
    needs: ClassVar[tuple[str, ...]] = ()
    keys: ClassVar[tuple[str, ...]]  # of the states that `judge` reads
    is_revocable: ClassVar[bool] = False  # later evidence can withdraw the finding
    is_early_only: ClassVar[bool] = False  # it gets no events after the first steps
    is_by_layer: ClassVar[bool] = False  # `ignore=` can name its key

    def __init_subclass__(cls) -> None:
        if "keys" not in vars(cls) and "kind" in vars(cls):
            cls.keys = (PREFIX + cls.kind,)

    def __init__(self, training: Training) -> None:
        self.training = training
        self.handles: list[Any] = []  # of its own hooks

    # The events, in the order of a step. They run with autograd off.

    def batch(self, batch: Batch) -> None:
        """A DataLoader has given a batch."""

    def forward(self, call: Call) -> None:
        """The model has been called, with gradients or without."""

    def recorded_loss(self, key: str) -> None:
        """The script has called `tally.loss`."""

    def loss(self, loss: Loss) -> None:
        """A backward pass has come from a loss to the model."""

    def backward(self, call: Call) -> None:
        """A backward pass has reached a call, which has therefore trained."""

    def arrival(self, optimizer: Optimizer, gradient: Tensor) -> None:
        """A gradient is about to be added to that of an optimizer's first sentinel."""

    def new_optimizer(self, optimizer: Optimizer) -> None:
        """An optimizer that the guard was not given is about to take its first step."""

    def before_step(self, optimizer: Optimizer) -> None:
        """An optimizer's step begins. With a closure, the passes are yet to come."""

    def gradients(self, optimizer: Optimizer) -> None:
        """The gradients for an optimizer's step are complete."""

    def after_step(self, optimizer: Optimizer) -> None:
        """An optimizer has stepped."""

    def scheduler_step(self) -> None:
        """One of torch's learning-rate schedulers has been stepped, for the first time."""

    def extra_pass(self, extra: ExtraPass) -> None:
        """A copy of the model may be run. This comes once, in the first steps."""

    def step(self, step: int, optimizer: Optimizer) -> None:
        """A step of the run has ended, in which `training.calls` have trained."""

    def rollout(self, sampler: Tensor, trainer: Tensor, counted: Tensor) -> None:
        """The script has given the log-probabilities of sampled tokens."""

    def loaded(self, module: nn.Module, result: Any) -> None:
        """A module's `load_state_dict` has given this result."""

    def remove(self) -> None:
        """Take the detector's own hooks off."""
        while self.handles:
            self.handles.pop().remove()

    def attach(self, module: nn.Module, register: str, function: Callable[..., None]) -> Any:
        """Hook a module, by the method's name, and return the handle."""
        return self.training.hook(function, kind=self.kind).attach(module, register)

    # Recording

    @property
    def me(self) -> int:
        """The set of ranks that holds just this one."""
        return 1 << self.training.rank

    def defer(self, build: Callable[..., Entries], *values: Any) -> None:
        """Record the entries of `build(*values)`, with each tensor as a number or a list of them.

        No detector reads a tensor itself, which would wait for its device.
        """
        self.training.defer(build, *values, kind=self.kind)

    def record(self, entries: Entries) -> None:
        """Record what the host knows."""
        self.defer(lambda: entries)

    def found(self, step: int, *, is_hint: bool = False, **facts: Any) -> Entries:
        """Return the entry for a mistake, which replaces any before. No facts withdraw it."""
        return [(self.keys[0], Status(step, self.me, facts, HINT if is_hint else ALARM))]

    # Judging

    @classmethod
    def judge(cls, window: Report, total: Report) -> Finding | None:
        """Judge a window that has one of the `keys`. `total` merges them since the last resume."""
        seen = occurrence(total, cls.keys[0])
        if not seen or not seen.facts:
            return None
        key, evidence, cure = cls.explain(seen.step, seen.facts)
        return Finding(
            cls.kind, key, seen.step, "info" if seen.stage == HINT else "warning", evidence, cure
        )

    @staticmethod
    def explain(step: int, facts: Facts) -> tuple[str, str, str]:
        """Return the finding's key, its evidence and its cure."""
        raise NotImplementedError


def state(report: Report, name: str, kind: type[Kind]) -> Kind:
    """Return a state, or the empty one if it is absent or damaged."""
    found = report.states.get(name)
    return found if isinstance(found, kind) else kind()


def occurrence(report: Report, name: str) -> Occurrence | None:
    """Return an occurrence, if there was one."""
    found = state(report, name, Occurrence)
    return found if found.ranks else None


def named(ranks: int) -> str:
    """Write `rank 1` or `ranks 0 and 2`."""
    members = [str(rank) for rank in ranks_in(ranks)]
    return f"rank{'s' * (len(members) > 1)} {listed(members)}"


def some(names: Sequence[str]) -> dict[str, Any]:
    """Return the facts that stand for a list of names, however long."""
    return {"names": tuple(names[:_NAMED_AT_MOST]), "count": len(names)}


def spelled(facts: Facts) -> str:
    """Write the names that `some` was given.

    >>> spelled(some("abcde"))
    'a, b, c and 2 more'
    """
    more = facts["count"] - len(facts["names"])
    return listed([*facts["names"], *[f"{more:,} more"] * bool(more)])


def at(line: str) -> str:
    """Write ` (train.py:42)`, or nothing if the line is not known."""
    return f" ({line})" if line else ""

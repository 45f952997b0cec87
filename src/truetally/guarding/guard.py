"""`tt.guard`: its hooks' life, and what becomes of its findings."""

import operator
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from truetally.analysis.finding import Finding
from truetally.errors import warn
from truetally.guarding.notebook import Entries, Notebook
from truetally.guarding.optimizers import innermost, is_optimizer
from truetally.guarding.steps import Steps
from truetally.guarding.tensors import shard
from truetally.hooks import is_scripted
from truetally.recording import Tally
from truetally.recording.alarms import Stop, kinds_to_stop
from truetally.report import Report
from truetally.states import Mean
from truetally.states.guard import FIRST_ROLLOUT, ROLLOUT_KL, Sighting

_GUARDED: "weakref.WeakSet[Tally]" = weakref.WeakSet()


def guard(
    model: nn.Module | Sequence[nn.Module],
    optimizer: Any,
    tally: Tally,
    *,
    every: int = 100,
    replicas: bool = True,
    stop: Stop = False,
) -> "Guard":
    """Watch the training for faults that raise no error, and report each at a flush.

    Call it on every rank, with one model and one optimizer or with a list of either. The costly
    looks come on the first steps, on the first after a resume, and then once in `every` steps.
    `replicas=False` is for replicas that differ by design. `stop` is as for the Tally, and
    holds until the guard is removed.

    >>> import truetally as tt
    >>> model, tally = nn.Linear(2, 1), tt.Tally(sinks=[])
    >>> optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    >>> guard = tt.guard(model, optimizer, tally)
    >>> for step in (1, 2):  # zero_grad() is missing
    ...     model(torch.ones(2)).sum().backward()
    ...     optimizer.step()
    >>> _ = tally.flush(2)
    >>> [(finding.kind, finding.step) for finding in guard.findings]
    [('stale-gradient', 2)]
    """
    models: list[Any] = list(model) if isinstance(model, list | tuple) else [model]
    optimizers = list(optimizer) if isinstance(optimizer, list | tuple) else [optimizer]
    if not models or not all(isinstance(one, nn.Module) for one in models):
        raise TypeError("guard(model, optimizer, tally) takes a torch.nn.Module first, or a list")
    if not optimizers or not all(map(is_optimizer, optimizers)):
        raise TypeError("guard(model, optimizer, tally) takes an optimizer second, or a list")
    if not isinstance(tally, Tally):
        raise TypeError("guard(model, optimizer, tally) takes a Tally third")
    check_every(every)
    kinds_to_stop(stop)
    if tally in _GUARDED:
        raise ValueError(
            "this Tally has a guard already: remove() that one, or give one guard a list of "
            "models and a list of optimizers"
        )
    whole = models[0] if len(models) == 1 else nn.ModuleList(models)
    return Guard(whole, optimizers, tally, operator.index(every), replicas, stop)


def check_every(every: Any) -> None:
    """Raise unless this can be the steps from one costly look to the next."""
    if not hasattr(every, "__index__") or operator.index(every) < 1:
        raise ValueError(f"every is a number of steps, at least 1, not {every!r}")


class Guard:
    """What `tt.guard` returns. It works until `remove()`, or until the Tally is closed."""

    def __init__(
        self,
        model: nn.Module,
        optimizers: Sequence[Any],
        tally: Tally,
        every: int,
        replicas: bool,
        stop: Stop,
    ) -> None:
        self._model, self._tally = model, tally
        self._every, self._replicas = every, replicas
        inner = [innermost(optimizer) for optimizer in optimizers]
        self._optimizers = list({id(one): one for one in inner if one is not None}.values())
        self._past = Report()
        self._findings: list[Finding] | None = None  # once it is removed
        self._steps: Steps | None = None
        self._removed = False
        self._subscription = tally.subscribe(self)
        self._subscription.alarms.ask(Guard, stop)
        self._notebook = Notebook(tally, self._subscription, self._fail)
        _GUARDED.add(tally)
        if None in inner:
            self.remove()
            name = type(optimizers[inner.index(None)]).__name__
            warn(f"the guard cannot see the steps of {name}, so it is off; training goes on")
        else:
            self._start()
            _warn_of_scripts(model)

    @property
    def findings(self) -> list[Finding]:
        """What the flushes so far have brought, the gravest first. All ranks have the same."""
        live = self._subscription.alarms.watch.judge.findings
        return live if self._findings is None else self._findings

    def rollout(self, sampler_logprobs: Any, trainer_logprobs: Any, *, mask: Any = None) -> None:
        """Compare the log-probabilities that the sampler and the trainer give the sampled tokens.

        Call it before the trainer has stepped on these rollouts. It records `guard/rollout_kl`.
        """
        trainer = shard(torch.as_tensor(trainer_logprobs))
        sampler = shard(torch.as_tensor(sampler_logprobs))
        counted = torch.ones_like(trainer) if mask is None else shard(torch.as_tensor(mask))
        if not sampler.shape == trainer.shape == counted.shape:
            shapes = [tuple(part.shape) for part in (sampler, trainer, counted)]
            raise ValueError(f"rollout() takes one value and mask for each token, not {shapes}")
        if self._steps is None or self._tally.is_paused:
            return
        parts = trainer.float(), sampler.float(), counted != 0
        # All go to the device: a copy to the host either waits, or may be read unfinished.
        device = next((part for part in parts if not part.is_cpu), trainer).device
        trainer, sampler, counted = (part.to(device, non_blocking=True) for part in parts)
        gap = trainer - sampler
        # Samplers give NaN for a token that they did not score.
        counted = counted & gap.isfinite()
        # exp(gap) − 1 − gap estimates the KL without bias, and is never negative.
        total: Tensor = torch.where(counted, gap.clamp(max=20).expm1() - gap.clamp(max=20), 0).sum()
        step, me = self._steps.done + 1, self._notebook.me

        def build(total: float, tokens: int) -> Entries:
            if tokens:
                yield ROLLOUT_KL, Mean(total, tokens)
                yield FIRST_ROLLOUT, Sighting(step, me, {"kl": total / tokens})

        self._steps.has_rollouts = True
        self._notebook.defer(build, total, counted.sum())

    def remove(self) -> None:
        """Take all hooks off. The findings so far stay."""
        if not self._removed:
            self._removed, self._findings = True, self.findings
            self._subscription.alarms.ask(Guard, False)
            self._unhook()
            self._subscription.cancel()
            _GUARDED.discard(self._tally)

    def restored(self, past: Report) -> None:
        """Start again from a loaded state. The Tally calls this."""
        self._past = past
        if self._steps is not None:
            self._unhook()
            self._start()

    def flushed(self, report: Report) -> None:
        """The Tally's live watch judges the guard's states."""

    def closed(self) -> None:
        """End with the Tally, which calls this."""
        self.remove()

    def _start(self) -> None:
        parts = self._notebook, self._model, self._optimizers, self._subscription.layout
        options = self._past, self._every, self._replicas
        self._steps = self._notebook.shield.call(Steps, *parts, *options)

    def _unhook(self) -> None:
        if self._steps is not None:
            self._steps.remove()
            self._steps = None

    def _fail(self, error: Exception) -> None:
        """Stop watching, but go on judging, so that all ranks still stop at the same flush."""
        warn(f"the guard is off on rank {self._tally.rank}, after {error!r}; training goes on")


def _warn_of_scripts(model: nn.Module) -> None:
    modules = model.named_modules()
    names = [
        name for name, module in modules if is_scripted(module) and any(module.named_parameters())
    ]
    if names:
        where = f"the module {names[0]!r}" if names[0] else "this model"
        warn(
            f"the guard cannot see inside TorchScript, which {where} is: it finds no eval-mode "
            "there, and cannot tell an unused part from one that is cut off. All else is watched"
        )

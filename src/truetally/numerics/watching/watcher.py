"""`watch`: records the statistics of a model's tensors as it trains."""

import operator
import os
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from typing_extensions import Self

from truetally import internals
from truetally.distributed.layout import Replicated
from truetally.errors import InputError, warn
from truetally.hooks import Shield, is_scripted
from truetally.numerics import torchao
from truetally.numerics.subclasses import plain_tensor
from truetally.numerics.targets import (
    BACKWARD,
    Target,
    check_choice,
    elements_of,
    for_tensor,
    resolve,
)
from truetally.numerics.watching import debug_config
from truetally.numerics.watching.layers import Selector, select
from truetally.numerics.watching.nonfinite import Sentinel, witness
from truetally.numerics.watching.probes import Probe, Schedule, View
from truetally.numerics.watching.products import Products
from truetally.numerics.watching.taps import TENSORS, CompilerAlert, Tap
from truetally.recording.context import is_capturing
from truetally.recording.tally import Tally
from truetally.states import FirstNonFinite

Targets = str | Target | Iterable[str | Target] | None

_ALL_LAYERS = ".*"
_INPUTS = ("activation", "weight", "gradient")


def watch(
    model: nn.Module,
    tally: Tally,
    *,
    layers: Selector | Iterable[Selector] = _ALL_LAYERS,
    tensors: str | Iterable[str] = _INPUTS,
    target: Targets | Mapping[str, Targets] = None,
    every: int | Schedule = 1,
    config: str | os.PathLike[str] | Mapping[str, Any] | None = None,
    scaler: Any = None,
    replicated_weights: Replicated = True,
) -> "Watcher":
    """Record the statistics of a model's tensors under `numerics/<layer>/<tensor>`.

    `layers` is a pattern to search for in the names of modules that own a weight, or module types,
    or several of either. `target` is one format or recipe, several, or a dict of those by tensor.
    Without one, a layer of torchao's float8 training reports the casts that it makes.
    `every` is a number of steps or a function of the step, which counts from 0. `config`, a
    Transformer Engine debug YAML file, takes the place of `layers`, `tensors` and `every`.
    `scaler` has gradients reported unscaled: it is a `GradScaler`, a number, or a function that
    gives one. `replicated_weights=False` is for ranks whose layers of one name differ.

    >>> import truetally as tt
    >>> model, tally = nn.Sequential(nn.Linear(8, 4)), tt.Tally(sinks=[])
    >>> with watch(model, tally, target="e4m3") as watcher:
    ...     (model(torch.ones(2, 8)).sum() * 1e-4).backward()
    ...     watcher.step()
    >>> report = tally.flush(1)
    >>> report["numerics/0/activation/count"], report["numerics/0/gradient/underflow_pct"]
    (16, 100.0)
    """
    if not isinstance(tally, Tally):
        raise TypeError(f"watch(model, tally) takes a Tally second, not {type(tally).__name__}")
    loss_scale = _loss_scale(scaler)
    if config is not None:
        if (layers, tensors, every) != (_ALL_LAYERS, _INPUTS, 1):
            raise InputError("config= chooses the layers, tensors and steps; pass none of those")
        if not isinstance(target, str | Target | None):
            raise InputError(
                "with config=, target= is the one recipe for statistics that name none"
            )
        watched, products = debug_config.read(config, model, target)
        alert = CompilerAlert(model)
        return Watcher(tally, watched, products, loss_scale, replicated_weights, alert)
    chosen = list(dict.fromkeys([tensors] if isinstance(tensors, str) else tensors))
    by_tensor = target if isinstance(target, Mapping) else dict.fromkeys(chosen, target)
    if not chosen:
        raise InputError("tensors= is empty, so there is nothing to watch")
    for tensor in chosen:
        check_choice("tensor", tensor, TENSORS)
    for tensor in by_tensor:
        check_choice("watched tensor", tensor, chosen)
    targets = {tensor: _listed(by_tensor.get(tensor)) for tensor in chosen}
    schedule = _schedule(every)
    watched = {
        name: (module, [p for t in chosen for p in _probes(module, t, targets[t], schedule)])
        for name, module in select(model, layers).items()
    }
    return Watcher(tally, watched, [], loss_scale, replicated_weights, CompilerAlert(model))


class Watcher:
    """What `watch` returns. Call `step()` after each optimizer step, and `remove()` when done.

    As a context manager, it removes itself.
    """

    def __init__(
        self,
        tally: Tally,
        watched: Mapping[str, tuple[nn.Module, list[Probe]]],
        products: list[Products],
        loss_scale: Callable[[], Any],
        replicated_weights: Replicated,
        alert: CompilerAlert | None = None,
    ) -> None:
        if scripted := [name for name, (module, _) in watched.items() if is_scripted(module)]:
            names = ", ".join(map(repr, scripted[:5])) + " and others" * (len(scripted) > 5)
            warn(f"the watcher leaves out {names}: it cannot see inside TorchScript")
            watched = {name: layer for name, layer in watched.items() if name not in scripted}
        self._alert = alert
        self._shield = Shield(self._fail)
        self._warned: set[str] = set()
        self._tally = tally
        self._products = products
        self._loss_scale = loss_scale
        self._replicated_weights = replicated_weights
        self._probes = {name: probes for name, (_, probes) in watched.items()}
        stays = alert is not None and not alert.is_heard
        self._taps = {
            name: Tap(module, partial(self._observe, name, module), self._shield, stays)
            for name, (module, _) in watched.items()
        }
        self._schedules = {probe.schedule for probes in self._probes.values() for probe in probes}
        self._due: set[Schedule] = set()
        self._weighed: set[tuple[str, bool]] = set()
        self._sentinel = Sentinel()
        self._step = 0
        for product in products:
            product.install()
        self._begin()

    @property
    def layers(self) -> list[str]:
        """The names of the layers whose statistics are recorded."""
        return list(self._probes)

    @property
    def first_nonfinite(self) -> FirstNonFinite | None:
        """This rank's first tensor with a NaN or inf. On a device, it is known after a flush."""
        return self._sentinel.first

    def step(self, to: int | None = None) -> None:
        """Begin the next step, or after a restart the one numbered `to`."""
        if self._due:
            for probes in self._probes.values():
                for probe in probes:
                    probe.step()
        self._step = self._step + 1 if to is None else operator.index(to)
        self._begin()

    def remove(self) -> None:
        """Leave the model and the compiler as they were. What was recorded stays in the Tally."""
        self._schedules = set()
        self._begin()
        for tap in self._taps.values():
            tap.remove()
        while self._products:
            self._products.pop().remove()
        if self._alert:
            self._alert.end()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.remove()

    def _begin(self) -> None:
        self._weighed.clear()
        self._sentinel.step()
        schedules = () if self._shield.has_failed else self._schedules
        due = {schedule for schedule in schedules if schedule(self._step)}
        if due == self._due:
            return
        self._due = due
        for layer, tap in self._taps.items():
            wanted = {probe.tensor for probe in self._probes[layer] if probe.schedule in due}
            # A layer that makes a NaN shows it in what it puts out, measured or not.
            made = {"output", "dgrad"} if wanted.intersection(BACKWARD) else {"output"}
            tap.want(wanted and wanted | made)

    def _observe(self, layer: str, module: nn.Module, tensor: str, x: Any) -> None:
        if self._tally.is_paused or x.is_meta:
            return
        if is_capturing():
            self._warn_once("its replays run no Python", "the watcher leaves out a CUDA graph")
            return
        if tensor == "weight":
            # An evaluation between two steps must not use up the next one's turn.
            if (layer, module.training) in self._weighed:
                return
            self._weighed.add((layer, module.training))
        self._record(layer, tensor, x, module.training)

    def _record(self, layer: str, tensor: str, x: Any, training: bool) -> None:
        sharded, is_part = None, False
        if hasattr(x, "placements"):
            # The terms of a pending sum are tensors in their own right, and each rank's counts.
            sharded = None if any(p.is_partial() for p in x.placements) else x
            is_part = x.device_mesh.size() > 1 and not all(p.is_replicate() for p in x.placements)
            x = x.to_local()
        is_cast = torchao.is_quantized(x)
        try:
            x = plain_tensor(internals.waited(x))
        except InputError as error:
            self._warn_once(
                str(error), f"the {tensor} of {layer!r} is skipped, and any other of its kind"
            )
            return
        loss_scale = self._loss_scale() if tensor in BACKWARD else None
        loss_scale = None if loss_scale is None else torch.as_tensor(loss_scale)
        replicated = self._replicated_weights if tensor == "weight" else None
        record = None
        for probe in self._probes[layer]:
            if probe.tensor != tensor or probe.schedule not in self._due:
                continue
            if isinstance(probe.target, torchao.Float8Cast):
                if probe.views[0].suffix and (is_cast or is_part or not training):
                    continue
                if is_cast or is_part:
                    reason = "it arrives cast" if is_cast else "its scale needs other ranks' shards"
                    self._warn_once(
                        reason, f"the {tensor} of {layer!r} has no readings of its cast"
                    )
                    probe = Probe(tensor, probe.schedule, None, (View(),))
            record = probe.scan(x, loss_scale)
            for suffix, state in probe.states(record):
                key = f"numerics/{layer}/{tensor}{suffix}"
                self._tally.add(key, state, replicated=replicated, of=sharded)
        found = self._sentinel.note(layer, tensor, self._step, witness(x, record))
        if found is not None:
            self._tally.add("numerics/first_nonfinite", found, replicated=False)

    def _fail(self, error: Exception) -> None:
        where = f"on rank {self._tally.rank} from step {self._step}"
        warn(f"the watcher is off {where}, after {error!r}; training goes on")

    def _warn_once(self, reason: str, outcome: str) -> None:
        if reason not in self._warned:
            self._warned.add(reason)
            warn(f"{outcome}: {reason}")


def _listed(targets: Targets) -> list[str | Target]:
    if targets is None:
        return []
    several = isinstance(targets, Iterable) and not isinstance(targets, str)
    listed: list[Any] = list(targets) if several else [targets]  # type: ignore[arg-type]
    names = [resolve(target).name for target in listed]
    if len(set(names)) < len(names):
        raise InputError(f"the targets must differ, but they are {', '.join(names)}")
    return listed


def _probes(
    layer: nn.Module, tensor: str, targets: list[str | Target], schedule: Schedule
) -> list[Probe]:
    probes: list[Probe] = []
    if not targets:
        casts = torchao.casts_in(layer, tensor)
        for suffix, cast in casts.items():
            probes.append(
                Probe(tensor, schedule, cast, (View(suffix, cast.name, cast.format.name),))
            )
        return probes if "" in casts else [Probe(tensor, schedule, None, (View(),)), *probes]
    for target in targets:
        own, name = for_tensor(target, tensor), resolve(target).name
        view = View(f"/{name}" if len(targets) > 1 else "", name, elements_of(own).name)
        shared = (View(),) if view.suffix and not probes else ()
        probes.append(Probe(tensor, schedule, own, (*shared, view)))
    return probes


def _schedule(every: int | Schedule) -> Schedule:
    if callable(every):
        return every
    if not hasattr(every, "__index__") or every < 1:
        raise InputError(f"every= is a number of steps from 1 up, or a function, not {every!r}")
    return lambda step: step % every == 0


def _loss_scale(scaler: Any) -> Callable[[], Any]:
    if isinstance(scaler, torch.amp.GradScaler):
        return lambda: internals.loss_scale(scaler)
    if callable(scaler):
        return scaler  # type: ignore[no-any-return]
    if (
        scaler is None
        or isinstance(scaler, Tensor)
        or (isinstance(scaler, int | float) and scaler > 0)
    ):
        return lambda: scaler
    raise InputError(f"scaler= is a GradScaler, a number above 0 or a function, not {scaler!r}")

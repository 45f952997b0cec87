"""Runs an evaluation step on a batch of our own, and undoes all that it did but for the Tally.

A step gives figures for a whole batch, from which no repeat can be taken out. Changing Lightning's
batches would change the user's own figures and random numbers, so the step runs once more instead.
"""

import builtins
import copy
import importlib
import io
import os
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, redirect_stdout
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch.nn.parallel import DistributedDataParallel

from truetally.errors import reraise_interruption
from truetally.integrations._code import names_tally
from truetally.integrations.lightning.logged import Call, call_of
from truetally.integrations.lightning.overrides import has_own
from truetally.integrations.lightning.packages import package_of
from truetally.integrations.lightning.repeats import (
    Inexact,
    Repeats,
    Shard,
    emptied,
    like,
    load_without_last,
)
from truetally.integrations.lightning.snapshot import Snapshot
from truetally.integrations.lightning.staging import StagingTally, States
from truetally.random_state import RandomState

if TYPE_CHECKING:
    from lightning.pytorch import Trainer

IRREVERSIBLE = (
    "an extra run of the step has changed what could not be put back, such as a tensor too large "
    "to copy; it is the last, and rerun=False prevents it"
)

_TRANSFERS = ("on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer")
# A data set's generators of random numbers lie in small containers, and its samples in large ones.
_SMALL = 64


class Outcome(NamedTuple):
    """What one run of the step gave the Tally and `self.log`."""

    states: States
    calls: list[Call]


class Rerun:
    """The step for one batch. Making it raises `Inexact` if the step could not be undone."""

    def __init__(
        self, trainer: "Trainer", tally: StagingTally, batch_idx: int, dataloader_idx: int | None
    ) -> None:
        self._trainer, self._tally, self._module = trainer, tally, trainer.lightning_module
        self._batch_idx, self._dataloader_idx = batch_idx, dataloader_idx
        self._stage = "test" if trainer.testing else "validation"
        self._wrapper = trainer.strategy.model
        if not _is_unsharded(trainer):
            raise Inexact(f"a step cannot be run again under {type(trainer.strategy).__name__}")
        start, end = f"on_{self._stage}_batch_start", f"on_{self._stage}_batch_end"
        callbacks: list[Any] = trainer.callbacks  # type: ignore[attr-defined]
        ours = [c for c in callbacks if vars(c).get("_hosted") is tally]
        others = [c for c in callbacks if c not in ours and c is not trainer.progress_bar_callback]
        # Any callback may prepare the batch. Only one that records needs the step's outputs.
        self._starts = [getattr(c, start) for c in others if has_own(c, start)]
        self._ends = [getattr(c, end) for c in others if has_own(c, end) and names_tally(c)]
        own = [getattr(self._module, name) for name in (start, f"{self._stage}_step", end)]
        transfers = [getattr(holder, n) for holder, n in self._own_transfers()]
        self._snapshot = Snapshot(
            [self._module, *own, *transfers, *self._starts, *self._ends],
            if_named={
                "datamodule": trainer.datamodule,  # type: ignore[attr-defined]
                "optimizers": trainer.optimizers,
                "callbacks": others,
            },
            opaque=[trainer, *trainer.loggers, *ours],
        )
        if self._snapshot.irreversible:
            raise Inexact(f"the step reaches {self._snapshot.irreversible}, so it runs only once")
        self._callbacks, self.may_record = others, "tally" in self._snapshot.names

    def alone(self, loader: Any, shard: Shard) -> Any:
        """Return one loader's last batch without its repeat, as the step would get it."""
        trainer, index = self._trainer, self._dataloader_idx or 0
        with self._undone([]), self._tally.paused():
            data = Snapshot([loader.dataset, loader.collate_fn], longest=_SMALL, copies=False)
            try:
                batch = trainer.precision_plugin.convert_input(load_without_last(loader, shard))
            finally:
                data.restore()
            batch = self._before_transfer(batch, index)
            return trainer.strategy.batch_to_device(batch, dataloader_idx=index)

    def combined(
        self, batch: Any, loader: Any, shards: Sequence[Shard], repeats: Sequence[Repeats]
    ) -> Any:
        """Return a batch of a `CombinedLoader` without these repeats, one entry for each loader."""
        if any(self._own_transfers()):
            raise Inexact("a transfer hook may have rearranged the combined batch")
        places = {id(each): index for index, each in enumerate(loader.flattened)}

        def without(loaders: Any, part: Any) -> Any:
            if (index := places.get(id(loaders))) is None:
                keys = part if isinstance(part, dict) else range(len(part))
                return like(part, [without(loaders[key], part[key]) for key in keys])
            if repeats[index] is Repeats.LAST:
                return self.alone(loaders, shards[index])
            if repeats[index] is Repeats.ALL:
                return emptied(part, shards[index].size(self._batch_idx))
            return None if repeats[index] is Repeats.NO_BATCH else copy.deepcopy(part)

        return without(loader.iterables, batch)

    def __call__(self, batch: Any) -> Outcome:
        """Run the step, with its hooks. All ranks must, as it may communicate."""
        calls: list[Call] = []
        self._tally.stage()
        try:
            with self._undone(calls, batch):
                self._step(batch)
        except Inexact:
            raise
        except Exception as error:
            reraise_interruption(error)
            raise Inexact(f"the step fails on a batch without them ({error!r:.200})") from error
        finally:
            states = self._tally.unstage()
        return Outcome(states, calls)

    def _step(self, batch: Any) -> None:
        trainer, module, index = self._trainer, self._module, self._dataloader_idx
        args = [batch, self._batch_idx, *([] if index is None else [index])]
        step = f"{self._stage}_step"
        signatures = importlib.import_module(f"{package_of(trainer)}.utilities.signature_utils")
        takes_index = signatures.is_param_in_hook_signature(
            getattr(module, step), "batch_idx", min_args=2
        )
        with ExitStack() as phase:
            if index is not None:
                phase.enter_context(self._tally.phase(str(index)))
            for hook in self._starts:
                hook(trainer, module, *args)
            getattr(module, f"on_{self._stage}_batch_start")(*args)
            outputs = getattr(trainer.strategy, step)(*args if takes_index else [batch, *args[2:]])
        for hook in self._ends:
            hook(trainer, module, outputs, *args)
        getattr(module, f"on_{self._stage}_batch_end")(outputs, *args)

    def _before_transfer(self, batch: Any, index: int) -> Any:
        """Call the data module's hook if it has one, and else the module's, as Lightning does."""
        hook = _TRANSFERS[0]
        own = [holder for holder, name in self._own_transfers() if name == hook]
        return getattr(own[0], hook)(batch, index) if own else batch

    def _own_transfers(self) -> Iterator[tuple[Any, str]]:
        for holder in filter(None, [self._trainer.datamodule]):  # type: ignore[attr-defined]
            yield from ((holder, name) for name in _TRANSFERS if has_own(holder, name))
        yield from ((self._module, name) for name in _TRANSFERS if has_own(self._module, name))

    @contextmanager
    def _undone(self, calls: list[Call], batch: Any = None) -> Iterator[None]:
        """Keep the block from Lightning, files and the terminal, and then put all state back."""
        trainer = self._trainer

        def log(*args: Any, **kwargs: Any) -> None:
            calls.extend(call_of(trainer, batch, self._dataloader_idx, *args, **kwargs))

        with ExitStack() as stack:
            stack.callback(self._restore)
            stack.callback(RandomState.of(self._module.device).restore)
            stack.enter_context(torch.set_grad_enabled(torch.is_grad_enabled()))
            # A new shape would make the compiler generalise its kernels, those of training too.
            stack.enter_context(torch.compiler.set_stance("force_eager"))
            stack.enter_context(warnings.catch_warnings())
            warnings.simplefilter("ignore")
            stack.enter_context(redirect_stdout(io.StringIO()))
            for holder in (self._module, *self._callbacks):
                stack.enter_context(_set(holder, "log", log))
            stack.enter_context(_set(trainer, "barebones", True))  # silences a kept `self.log`
            loggers = trainer.loggers
            stack.callback(setattr, trainer, "loggers", loggers)
            trainer.loggers = [_Muted(logger) for logger in loggers]  # type: ignore[misc]
            stack.callback(setattr, trainer, "should_stop", trainer.should_stop)
            for library in (builtins, io):
                stack.enter_context(_set(library, "open", _without_appending(library.open)))
            if isinstance(self._wrapper, DistributedDataParallel):
                # An evaluation's first pass brings rank 0's buffers, and they are put back too.
                flag = "require_forward_param_sync"
                stack.callback(setattr, self._wrapper, flag, getattr(self._wrapper, flag))
            yield

    def _restore(self) -> None:
        if not self._snapshot.restore():
            raise Inexact(IRREVERSIBLE)


def _is_unsharded(trainer: "Trainer") -> bool:
    """Tell whether each rank has the whole model. A step that fails would leave shards gathered."""
    strategies = importlib.import_module(f"{package_of(trainer)}.strategies")
    strategy, module = trainer.strategy, trainer.lightning_module
    return (
        isinstance(strategy, strategies.DDPStrategy | strategies.SingleDeviceStrategy)
        and (strategy.model is module or isinstance(strategy.model, DistributedDataParallel))
        and not any(hasattr(parameter, "placements") for parameter in module.parameters())
    )


@contextmanager
def _set(holder: Any, name: str, value: Any) -> Iterator[None]:
    attributes = vars(holder)
    before = {name: attributes[name]} if name in attributes else {}
    attributes[name] = value
    try:
        yield
    finally:
        attributes.update(before) if before else attributes.pop(name, None)


def _without_appending(plain: Callable[..., Any]) -> Callable[..., Any]:
    """Return an `open` that drops what the step's real run, which follows, would not overwrite."""
    thread = threading.get_ident()

    def open_(file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        if {"a", "x"} & {*mode} and threading.get_ident() == thread and not isinstance(file, int):
            file, mode = os.devnull, mode.replace("x", "a")
        return plain(file, mode, *args, **kwargs)

    return open_


class _Ignored:
    def _nothing(self, *_: Any, **__: Any) -> "_Ignored":
        return self

    __call__ = __getattr__ = __getitem__ = __setitem__ = _nothing


class _Muted:
    """Passes for a logger, with its name and its folders, and logs nothing."""

    def __init__(self, logger: Any) -> None:
        self._logger = logger

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._logger)

    def __getattr__(self, name: str) -> Any:
        if name == "experiment" or callable(found := getattr(self._logger, name)):
            return _Ignored()
        return found

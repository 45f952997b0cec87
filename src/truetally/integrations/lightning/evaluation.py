"""One validation or test, in which each sample counts once and Lightning's batches stay the same.

A batch with repeats runs as usual, and what it records is held apart. The Tally gets instead what
the step records on that batch without its repeats. All ranks take that extra step, on one shape.
"""

import inspect
import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from truetally.errors import TallyWarning, reraise_interruption
from truetally.integrations.lightning import internals, logged
from truetally.integrations.lightning.overrides import After
from truetally.integrations.lightning.repeats import Inexact, Repeats, Shard, shard_of
from truetally.integrations.lightning.rerun import IRREVERSIBLE, Outcome, Rerun
from truetally.integrations.lightning.shield import Shield, shielded
from truetally.integrations.lightning.staging import StagingTally, States
from truetally.report.report import join_all
from truetally.states import State, Undefined
from truetally.states.invalid import across_windows

if TYPE_CHECKING:
    from lightning.pytorch import Trainer

# The repeats of each loader in one rank's batch.
Pattern = tuple[Repeats, ...]


class Past:
    """What earlier evaluations have settled."""

    def __init__(self, rerun: bool) -> None:
        self.never_rerun = "" if rerun else "rerun=False"
        self.has_spoken = False  # of a figure of `self.log`
        # Comparing each batch with the Tally waits for devices, so it is done while it can teach.
        self.compared: set[str] = set()
        # The steps that gave the Tally nothing, and of whose `self.log` there is nothing to say.
        self.idle: set[str] = set()


class Evaluation:
    """Every rank makes one, and calls `finish`. Both communicate, as a batch with repeats does."""

    def __init__(self, trainer: "Trainer", tally: StagingTally, past: Past, shield: Shield) -> None:
        self._trainer, self._tally, self._past, self._shield = trainer, tally, past, shield
        self._step = "test_step" if trainer.testing else "validation_step"
        self._doubts: dict[str, None] = {}
        self._cannot_rerun = ""
        self._loader: Any = None
        self._mode = "sequential"
        self._is_in_order = False
        own: list[Shard] = []
        with self._doubting():
            own = self._find_shards()
        self._ranks: list[list[Shard]] = tally.gather(own)
        if len({tuple(shard.batches for shard in rank) for rank in self._ranks}) > 1:
            self._cannot_rerun = "the ranks have unequally many batches"
        self._left_out = 0
        self._logged = None if past.has_spoken or not self._is_in_order else logged.Logged()
        self._tap = self._logged and After(trainer.lightning_module, "log", self._note_call)
        self._batch: tuple[Any, int | None] | None = None
        self._calls: list[logged.Call] = []
        self._of_step: States = {}
        self._is_staged = False
        # What counts in place of a batch with repeats: nothing, or the outcomes of its `_variants`.
        self._instead: list[Outcome] | None = None

    def start_batch(self, batch: Any, batch_idx: int, dataloader_idx: int | None) -> bool:
        """Prepare for a batch, and tell whether `end_batch` must follow its last hook."""
        self._calls, self._instead = [], None
        if not self._is_in_order:
            return False
        loaders = slice(None)
        if self._mode == "sequential":
            loaders = slice(dataloader_idx or 0, (dataloader_idx or 0) + 1)
        ranks = [rank[loaders] for rank in self._ranks]
        patterns = [tuple(s.repeats(batch_idx, self._mode) for s in rank) for rank in ranks]
        self._left_out += sum(s.left_out for r in ranks for s in r if s.batches == batch_idx + 1)
        own = patterns[self._tally.rank]
        if _has_repeats(own) and not _has_news(own):
            self._instead = []
        if mixed := sorted({p for p in patterns if _has_repeats(p) and _has_news(p)}):
            self._run_without_repeats(batch, batch_idx, dataloader_idx, mixed, own)
        if self._logged and not batch_idx:
            self._logged.start_loader()
        self._is_staged = self._instead is not None or self._compares()
        if self._is_staged:
            self._tally.stage()
        self._batch = batch, dataloader_idx
        return self._is_staged or self._logged is not None

    def end_step(self) -> None:
        """Tell what the step has recorded from what the hooks after it will."""
        if self._is_staged:
            self._of_step = self._tally.unstage()
            self._tally.stage()

    def end_batch(self) -> None:
        """Give the Tally the batch's observations, without those of repeats."""
        stock, of_hooks, self._batch = self._of_step, self._tally.unstage(), None
        self._of_step = {}
        join_all(stock, of_hooks, across_windows)
        self._tally.keep(self._each_once(stock, of_hooks))
        if self._logged:
            self._logged.add(self._calls, self._true_calls(), stock if self._compares() else None)

    def finish(self, phase: str, values: Mapping[str, float]) -> None:
        """Say what is not exact in the Tally's `values`, or else in those of `self.log`."""
        own: dict[str, logged.Figure] = {}
        with self._shield():
            self.close()
            own = self._logged.close(self._trainer.callback_metrics) if self._logged else {}
        doubts, ranks = zip(*self._tally.gather(([*self._doubts], own)), strict=True)
        faults = []
        if reasons := dict.fromkeys(doubt for rank in doubts for doubt in rank):
            faults.append(f"count some samples twice, as {', and '.join(reasons)}")
        if self._left_out:
            faults.append(f"lack {self._left_out} of the samples, which drop_last leaves out")
        if faults and (values or IRREVERSIBLE in reasons):
            self._tally.tell_once(f"the figures under {phase}/ {'; they '.join(faults)}")
        if not logged.is_undecided(ranks):
            self._past.compared.add(self._step)
        if not faults and (line := logged.correction(ranks, values)):
            self._past.has_spoken = True
            self._tally.say(line)
        is_idle = not values and (self._past.has_spoken or not ranks[0])
        (self._past.idle.add if is_idle else self._past.idle.discard)(self._step)

    def close(self) -> None:
        """Leave the module as it was, and the Tally too if a step has ended the loop."""
        self._tally.keep(self._tally.unstage())
        if self._tap:
            self._tap.remove()

    def _find_shards(self) -> list[Shard]:
        step = getattr(self._trainer.lightning_module, self._step)
        self._is_in_order = "dataloader_iter" not in inspect.signature(step).parameters
        if (found := internals.evaluation_loader(self._trainer)) is None:
            self._past.has_spoken = True  # with no true figure to give
            return []
        self._loader, self._mode = found
        shards = [*map(shard_of, found[0].flattened)]
        self._doubts = {shard.doubt: None for shard in shards if shard.doubt}
        lengths = {shard.batches for shard in shards}
        cycles = self._mode == "max_size_cycle" and len(shards) > 1
        if cycles and 0 in lengths:
            self._doubts["a loader of unknown length may start again"] = None
        has_repeats = any(s.ends_in_repeat for s in shards) or (cycles and len(lengths) > 1)
        if has_repeats and not self._is_in_order:
            self._doubts["the step draws its own batches from dataloader_iter"] = None
        return shards

    def _run_without_repeats(
        self, batch: Any, batch_idx: int, index: int | None, mixed: list[Pattern], own: Pattern
    ) -> None:
        shards, batches = self._ranks[self._tally.rank], {}
        if not self._cannot_rerun:
            with self._doubting() as reasons:
                if self._past.never_rerun:
                    raise Inexact(self._past.never_rerun)
                rerun = Rerun(self._trainer, self._tally, batch_idx, index)
                if self._step in self._past.idle and not rerun.may_record:
                    raise Inexact("the step had recorded nothing until now")
                for pattern in mixed:
                    if self._mode == "sequential":
                        loader = self._loader.flattened[index or 0]
                        batches[pattern] = [rerun.alone(loader, shards[index or 0])]
                    else:
                        variants = self._variants(pattern, batch_idx)
                        made = [rerun.combined(batch, self._loader, shards, v) for v in variants]
                        batches[pattern] = made
            self._cannot_rerun = max(self._tally.gather("".join(reasons)))
        if self._cannot_rerun:
            self._doubts[self._cannot_rerun] = None
            return
        for pattern, variants in batches.items():
            outcomes = []
            for variant in variants:  # after a failure too, since the other ranks go on
                with self._doubting(pattern == own):
                    outcomes.append(rerun(variant))
            if pattern == own and len(outcomes) == len(variants):
                self._instead = outcomes

    def _variants(self, pattern: Pattern, batch_idx: int) -> list[Pattern]:
        """Return what to leave out of a combined batch: its repeats, and then all else."""
        shards = self._ranks[self._tally.rank]
        if self._mode == "max_size":  # a step expects `None` of a loader that ends early
            longest = max(shard.batches for shard in shards)
            pattern = tuple(
                Repeats.NO_BATCH if repeats is Repeats.ALL and shard.batches < longest else repeats
                for repeats, shard in zip(pattern, shards, strict=True)
            )
        if Repeats.ALL not in pattern:
            return [pattern]
        opposite = {Repeats.ALL: Repeats.NONE, Repeats.NO_BATCH: Repeats.NO_BATCH}
        return [pattern, tuple(opposite.get(repeats, Repeats.ALL) for repeats in pattern)]

    def _each_once(self, stock: States, of_hooks: States) -> States:
        if self._instead is None:
            return stock
        for name in (name for name, replicas in stock if replicas):  # its first rank's counts
            self._doubts[f"{name} is replicated, so every rank's values may hold them"] = None
        if not self._instead:
            return {}
        kept, *others = [dict(outcome.states) for outcome in self._instead]
        for slot, state in stock.items():
            new, of_repeats = kept.get(slot), others[0].get(slot) if others else None
            # A mean over no samples may be NaN or 0, and still have a weight.
            if of_repeats is not None and (
                (of_repeats == state and new != state)
                or (_is_finite(of_repeats) and not _is_finite(new))
            ):
                kept.pop(slot, None)
            elif new is None and slot in of_hooks:
                kept[slot] = state
                self._doubts[f"a callback records {slot[0]} out of the step's reach"] = None
            elif _is_finite(state) and not _is_finite(new):
                kept[slot] = state
                self._doubts[f"{slot[0]} is not finite on a batch without them"] = None
        return kept

    def _true_calls(self) -> list[logged.Call] | None:
        if not self._instead:
            return self._calls if self._instead is None else []
        # Of a combined batch, `self.log` weighs every figure by the first loader's part.
        return (self._mode == "sequential" and self._instead[0].calls) or None

    def _compares(self) -> bool:
        is_new = self._step not in self._past.compared
        return is_new and self._logged is not None and self._logged.seeks_twins()

    @shielded
    def _note_call(self, *args: Any, **kwargs: Any) -> None:
        if self._batch is not None:
            self._calls += logged.call_of(self._trainer, *self._batch, *args, **kwargs)

    @contextmanager
    def _doubting(self, matters: bool = True) -> Iterator[list[str]]:
        """Keep an error as a doubt, so that this rank still meets the others where they wait."""
        reasons: list[str] = []
        try:
            yield reasons
        except TallyWarning:
            raise
        except Exception as error:
            reraise_interruption(error)
            is_ours = isinstance(error, Inexact)
            reasons.append(str(error) if is_ours else f"leaving them out raised {error!r:.200}")
            if IRREVERSIBLE in reasons:
                self._past.never_rerun = IRREVERSIBLE
            if matters or IRREVERSIBLE in reasons:
                self._doubts[reasons[0]] = None


def _has_repeats(pattern: Pattern) -> bool:
    return Repeats.LAST in pattern or Repeats.ALL in pattern


def _has_news(pattern: Pattern) -> bool:
    return Repeats.LAST in pattern or Repeats.NONE in pattern


def _is_finite(state: State | None) -> bool:
    value = 0.0 if state is None else state.read().get("value", 0.0)
    return isinstance(value, Undefined) or math.isfinite(value)

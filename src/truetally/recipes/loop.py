"""The training loop that every recipe shares: when to log, validate and save, and how to resume."""

from collections.abc import Sequence
from dataclasses import replace

import torch

from truetally.distributed.sampler import ExactSampler
from truetally.errors import InputError
from truetally.guarding import Guard, guard
from truetally.recipes.batching import Place, Schedule, Turn, batch_by_tokens, shuffled
from truetally.recipes.checkpoint import Checkpoint, refusal
from truetally.recipes.display import Display
from truetally.recipes.folders import BEST_CHECKPOINT, LAST_CHECKPOINT
from truetally.recipes.loading import load
from truetally.recipes.optimization import Updater
from truetally.recipes.options import DEFAULT_UPDATES, TrainingOptions
from truetally.recipes.provenance import digest
from truetally.recipes.ranks import Rank
from truetally.recipes.task import Task
from truetally.recipes.turns import take_turn
from truetally.recipes.vocabulary import Lengths
from truetally.recipes.watching import Watch
from truetally.recording.tally import Tally
from truetally.report import Best, Report
from truetally.speed import record_memory

# The Tally's name for the window that holds the final validation, which a checkpoint so keeps.
FINAL = "final"


def train(task: Task, options: TrainingOptions, rank: Rank) -> Report:
    """Train from the folder's checkpoint or from scratch, and return the final validation."""
    return _Loop(task, options, rank).run()


def validation_batches(
    lengths: Lengths, options: TrainingOptions, rank_index: int, world_size: int
) -> list[list[int]]:
    """One rank's batches. Over all ranks they hold each example once."""
    share = ExactSampler(lengths, rank=rank_index, world_size=world_size)
    max_examples = options.batch_size_valid or options.batch_size
    return list(batch_by_tokens(share, lengths, options.max_tokens, max_examples))


class _Loop:
    def __init__(self, task: Task, options: TrainingOptions, rank: Rank) -> None:
        self._task, self._options, self._rank = task, options, rank
        self._path = options.save_dir / LAST_CHECKPOINT
        saved = self._find_checkpoint()
        lengths = task.train.lengths
        order = shuffled(len(lengths), options.seed)
        batches = batch_by_tokens(order, lengths, options.max_tokens, options.batch_size)
        self._batching = digest(batches)
        start = saved.place if saved else Place()
        self._notes: list[str] = []
        if saved and saved.batching != self._batching and start.batches:
            start = replace(start, batches=0)
            self._notes.append(f"The batches have changed, so epoch {start.epoch} starts again")
        self._schedule = Schedule(
            batches, rank.world_size, options.seed, options.update_freq, start
        )
        self._last_update = max(start.update, _last_update(options, self._schedule))
        self._updates = range(start.update + 1, self._last_update + 1)

        self._updater = updater = Updater(task.model, options, rank)
        updater.settle(lambda: task.loss(updater.model, task.train.batch(batches[0][:1], 1)).total)
        if saved:
            self._restore_replica(saved)  # first, since a Tally opens the log
        self._best = Best(
            task.best_key, "max" if options.maximize_best_checkpoint_metric else "min"
        )
        self._display = Display(self._last_update, task.columns, lambda: self._tally.total())
        self._tally: Tally = Tally(
            options.save_dir,
            sinks=[self._display],
            config=task.provenance.settings,
            total_steps=self._last_update,
        )
        self._finished = False
        if saved:
            self._restore_figures(saved)
        self._guard: Guard | None = None
        if options.guard and not self._finished:
            replicas = not options.use_bmuf
            self._guard = guard(updater.model, updater.optimizer, self._tally, replicas=replicas)

    def run(self) -> Report:
        with self._tally:
            self._say([self._task.description, self._plan(), *self._notes])
            if not self._finished:
                self._train()
                self._tally.reset(FINAL)
                self._checkpoint(self._last_update, self._validate(self._last_update, final=True))
        final = self._tally.total(FINAL)
        if self._rank.is_first:
            self._display.summarise(final, self._best)
            if self._guard:
                self._display.conclude(self._guard.findings)
        return final

    def _train(self) -> None:
        task, options, rank = self._task, self._options, self._rank
        watch = Watch(task.model, self._updater, self._tally)
        for work in load(
            task.train, self._schedule, rank.index, self._updates, options.num_workers
        ):
            with watch.during(work.turn.update):
                take_turn(task, self._updater, self._tally, work, rank)
            synced = self._updater.sync()
            if rank.is_first:
                self._display.advance(work.turn.update)
            if work.turn.update < self._last_update:
                self._after(work.turn, synced)

    def _after(self, turn: Turn, synced: bool) -> None:
        """Do what is due between two updates."""
        options, update = self._options, turn.update
        saves = not options.no_save and _is_due(
            turn, options.save_interval, options.save_interval_updates
        )
        shows = update % options.log_interval == 0
        is_best = False
        if _is_due(turn, options.validate_interval, options.validate_interval_updates):
            is_best = self._validate(update, final=False)
        # Replicas flush only where they meet anyway. Sharing the window for a checkpoint instead
        # would mix the others' figures into each one's own.
        elif (synced or saves) if options.use_bmuf else shows:
            self._flush(update)
        elif shows:
            self._display.write_own(self._tally.peek(), update, self._rank.index)
        if saves or is_best:
            self._checkpoint(update, is_best)

    def _validate(self, update: int, *, final: bool) -> bool:
        """Validate and flush, and return whether the model is the best so far."""
        task, tally, updater, rank = self._task, self._tally, self._updater, self._rank
        batches = validation_batches(task.valid.lengths, self._options, rank.index, rank.world_size)
        task.model.eval()
        with tally.phase("valid"), updater.as_first_replica(), torch.no_grad(), updater.autocast():
            for indices in batches:
                task.loss(task.model, task.valid.batch(indices, 0)).record(tally)
            lines = task.evaluate(tally, batches, final=final)
        task.model.train()
        self._say(lines)
        report = self._flush(update)
        return len(task.valid.lengths) > 0 and self._best.update(report)

    def _flush(self, update: int) -> Report:
        record_memory(self._tally, self._rank.device)
        return self._tally.flush(update)

    def _checkpoint(self, update: int, is_best: bool) -> None:
        options, rank, updater = self._options, self._rank, self._updater
        if options.no_save:
            return
        with self._tally.phase("checkpoint"):
            self._tally.share()
            replicas = rank.gather_on_first(updater.state_dict()) if options.use_bmuf else None
            if rank.is_first:
                checkpoint = Checkpoint(
                    provenance=self._task.provenance,
                    place=self._schedule.place_after(update),
                    batching=self._batching,
                    finished=update == self._last_update,
                    replicas=replicas or [updater.state_dict()],
                    averager=updater.averager.state_dict() if updater.averager else None,
                    tally=self._tally.state_dict(),
                    best=self._best.state_dict(),
                )
                # The best goes first: after a kill between the two, the run finds it again.
                names = [BEST_CHECKPOINT, LAST_CHECKPOINT] if is_best else [LAST_CHECKPOINT]
                checkpoint.write([options.save_dir / name for name in names])
            rank.from_first(None)  # wait here, rather than in the next update's time

    def _find_checkpoint(self) -> Checkpoint | None:
        """The first rank reads for all, which need not share its disk."""
        found: Checkpoint | InputError | None = None
        if self._rank.is_first and not self._options.no_resume and self._path.exists():
            try:
                found = Checkpoint.read(self._path, self._task.provenance)
            except InputError as error:
                found = error
        found = self._rank.from_first(found)
        if isinstance(found, InputError):
            raise found
        if found and found.provenance.vocabulary != self._task.provenance.vocabulary:
            raise refusal(self._path, f"rank {self._rank.index} needs a copy, for its vocabulary")
        return found

    def _restore_replica(self, saved: Checkpoint) -> None:
        updater = self._updater
        try:
            updater.load_state_dict(saved.replicas[self._rank.index if updater.averager else 0])
            if updater.averager:
                updater.averager.load_state_dict(saved.averager or {})
        except (RuntimeError, ValueError, LookupError) as error:
            raise refusal(self._path, "its model or optimizer is damaged") from error

    def _restore_figures(self, saved: Checkpoint) -> None:
        self._tally.load_state_dict(saved.tally)
        if (saved.best["key"], saved.best["mode"]) == (self._best.key, self._best.mode):
            self._best.load_state_dict(saved.best)

        changes = self._task.provenance.changes(saved.provenance).values()
        self._finished = saved.finished and not self._updates and not changes
        path, update = self._path, saved.place.update
        if self._finished:
            note = f"{path} is at update {update:,} already: raise the limit, or pass --no-resume"
        else:
            note = f"Resuming from {path} after update {update:,}"
        self._notes.insert(0, f"{note}, with {', '.join(changes)}" if changes else note)

    def _say(self, lines: Sequence[str]) -> None:
        if self._rank.is_first:
            for line in lines:
                self._display.print(line)

    def _plan(self) -> str:
        options, rank = self._options, self._rank
        parameters = sum(parameter.numel() for parameter in self._task.model.parameters())
        ranks = "1 rank" if rank.world_size == 1 else f"{rank.world_size} ranks"
        manner = f"{rank.device.type}, {options.precision}{', BMUF' if options.use_bmuf else ''}"
        return (
            f"{parameters:,} parameters on {ranks} ({manner}); "
            f"updates: {self._last_update:,} in all, {self._schedule.updates_per_epoch:,} an epoch"
        )


def _last_update(options: TrainingOptions, schedule: Schedule) -> int:
    """The earlier of the limits that were given."""
    by_epochs = options.max_epoch and schedule.end_of(options.max_epoch)
    limits = (limit for limit in (options.max_update, by_epochs) if limit is not None)
    return min(limits, default=DEFAULT_UPDATES)


def _is_due(turn: Turn, every_epochs: int, every_updates: int) -> bool:
    if turn.ends_epoch and turn.epoch % every_epochs == 0:
        return True
    return every_updates > 0 and turn.update % every_updates == 0

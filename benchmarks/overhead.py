"""What a full set of figures adds to the translation recipe's step: 20 keys, flushed every 100.

A difference of 1% between two training runs is lost in their noise. So the figures are recorded
straight after each real step, when the caches are as cold as in training, and timed by themselves.
"""

import itertools
import tempfile
import time
from collections import defaultdict
from pathlib import Path
from statistics import fmean

import torch
from timing import print_table
from torchmetrics import MaxMetric, MeanMetric, MinMetric, SumMetric

import truetally as tt
from truetally.health import record_step
from truetally.recipes.batching import Schedule, batch_by_tokens
from truetally.recipes.demo.grammar import generate
from truetally.recipes.loading import Work
from truetally.recipes.optimization import Updater
from truetally.recipes.options import ModelOptions, TrainingOptions, TranslationOptions
from truetally.recipes.ranks import Rank
from truetally.recipes.translation.recipe import Recipe
from truetally.recipes.translation.task import TranslationTask
from truetally.sinks import Console
from truetally.speed import record_memory

KEYS = 20
WINDOW = 100
CLIP_NORM = 1.0
MODELS = {
    "the recipe's default model": ModelOptions(),
    "the demo's model": ModelOptions(encoder_embed_dim=64, encoder_ffn_embed_dim=128, dropout=0.0),
}


class Truetally:
    """All that the recipe records with clipping on, and a few keys more."""

    def __init__(self, folder, lines, optimizer):
        self.tally = tt.Tally(folder, sinks=[Console(stream=lines)])
        self.optimizer = optimizer

    def record(self, loss, norm, epoch):
        tally = self.tally
        with tally.step() as step:
            tally.last("epoch", epoch)
            with tally.paused(False), tally.timer("forward"):
                pass
            loss.record(tally)
            tally.flops(loss.flops, dtype="fp32")
            skipped = record_step(tally, self.optimizer, grad_norm=norm, max_norm=CLIP_NORM)
            step.discard("overflow", when=skipped)
            tally.max("largest_grad_norm", norm)
            tally.min("smallest_batch", loss.labels)
            tally.max("largest_batch", loss.labels)
            tally.distribution("batch_width", loss.mask.shape[1])

    def flush(self, update):
        record_memory(self.tally)
        assert len(self.tally.flush(update).states) == KEYS


class Torchmetrics:
    """The same 20 inputs, with no rates, quantiles, console or log."""

    def __init__(self):
        self.losses = [MeanMetric(), MeanMetric()]
        self.means = [MeanMetric() for _ in range(6)]
        self.sums = [SumMetric() for _ in range(9)]
        self.extremes = [MaxMetric(), MinMetric(), MaxMetric()]

    def record(self, loss, norm, epoch):
        for metric, total in zip(
            self.losses, (loss.total, loss.other_losses["nll_loss"]), strict=True
        ):
            metric.update(total.detach() / loss.labels, loss.labels)
        rows, width = loss.mask.shape
        counts = [1, rows, rows, loss.mask.sum(), loss.mask.size, loss.labels, loss.flops]
        values = [epoch, 0.01, 1e-3, norm, norm > CLIP_NORM, width]
        values += [*counts, *loss.other_counts.values(), norm, loss.labels, loss.labels]
        for metric, value in zip(self.means + self.sums + self.extremes, values, strict=True):
            metric.update(value)

    def flush(self, update):
        for metric in self.losses + self.means + self.sums + self.extremes:
            metric.compute().item()
            metric.reset()


def prepare(folder, model):
    pairs = generate(5000, seed=1)
    for split, part in {"train": pairs[10:], "valid": pairs[:10]}.items():
        for language, lines in zip(("en", "de"), zip(*part, strict=True), strict=True):
            (folder / f"{split}.{language}").write_text("\n".join(lines), "utf-8")
    return Recipe.prepare(TrainingOptions(folder), model, TranslationOptions(folder, "en", "de"))


def measure(recipe, lines):
    """Return the mean CPU seconds of a bare step, of its gradient norm, and of each recorder."""
    rank, clock = Rank(0, 1, torch.device("cpu")), time.process_time
    task = TranslationTask(recipe, rank)
    updater = Updater(task.model, recipe.training, rank)
    parameters, lengths = list(task.model.parameters()), task.train.lengths
    batches = batch_by_tokens(range(len(lengths)), lengths, recipe.training.max_tokens)
    schedule = Schedule(batches, 1, seed=1)
    recorders = {
        "truetally": Truetally(recipe.training.save_dir, lines, updater.optimizer),
        "torchmetrics": Torchmetrics(),
    }

    def window(updates):
        spent = defaultdict(list)
        # The recorders take turns on the same batches, so a busy spell hits them alike.
        for update, (name, recorder) in itertools.product(updates, recorders.items()):
            start = clock()
            work = Work.of(schedule.turn(update, 0), task.train)
            updater.optimizer.zero_grad()
            loss = task.loss(task.model, work.batches[0])
            updater.backward(loss.total, work)
            before_norm = clock()
            norm = torch.nn.utils.get_total_norm([parameter.grad for parameter in parameters])
            norm_seconds = clock() - before_norm
            updater.optimizer.step()
            stepped = clock()
            recorder.record(loss, norm, work.turn.epoch)
            if update == updates[-1]:
                recorder.flush(update)
            spent[name].append(clock() - stepped)
            spent["norm"].append(norm_seconds)
            spent["step"].append(stepped - start - norm_seconds)
        return {part: fmean(seconds) for part, seconds in spent.items()}

    window(range(1, 3))  # imports and first calls
    return window(range(3, 3 + WINDOW))


def main():
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile("w") as lines:
        measured = [measure(prepare(Path(folder), model), lines) for model in MODELS.values()]
    rows = {
        "the step, recording nothing": "step",
        f"truetally: {KEYS} keys, the console and the run log": "truetally",
        f"torchmetrics: {KEYS} metrics": "torchmetrics",
        "computing the gradient's norm, for either": "norm",
    }
    print_table(
        f"CPU time for each step of the translation recipe, with a flush every {WINDOW}",
        ["", *MODELS],
        [
            [title, *(f"{s[key] * 1e3:.2f} ms ({s[key] / s['step']:.2%})" for s in measured)]
            for title, key in rows.items()
        ],
    )


if __name__ == "__main__":
    main()

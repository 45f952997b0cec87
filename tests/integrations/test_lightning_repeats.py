"""Evaluations on several ranks count each sample once, and leave all else as Lightning has it."""

import contextlib
import io
import random
import warnings
from collections import Counter
from pathlib import Path
from statistics import fmean

import numpy as np
import pytest
import torch
import torch.distributed as dist
from integrations.tiny_lightning import PACKAGES, built_on
from ranks import on_ranks
from torch.utils.data import DataLoader, Dataset, SubsetRandomSampler
from torchmetrics import MeanMetric, MetricCollection, SumMetric

import truetally as tt
from truetally.integrations.lightning import TallyCallback

VALUES = [1.0, 2.0, 4.0, 8.0, 16.0, 32.0, 64.0]
MODES = ["sequential", "min_size", "max_size", "max_size_cycle"]
CALLS = []


def loader(values=VALUES, batch_size=2, **options):
    return DataLoader(torch.tensor(values), batch_size, **options)


def validated(lit, folder, step, data, *callbacks, **options):
    """Return the figures, our warnings and the printed lines of `step(module, batch)`."""

    class Module(lit.Averager):
        def validation_step(self, batch, batch_idx, dataloader_idx=0):
            return step(self, batch)

    run = lit.trainer(folder, *callbacks, **options)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", tt.TallyWarning)
        with contextlib.redirect_stderr(io.StringIO()) as printed:
            run.validate(Module(), data, verbose=False)
    figures = {key: value.item() for key, value in run.callback_metrics.items()}
    told = [str(warning.message) for warning in caught if warning.category is tt.TallyWarning]
    return figures, told, printed.getvalue().splitlines()


def record(module, batch):
    module.tally.mean("loss", batch.mean(), weight=len(batch))
    module.tally.sum("rows", len(batch))


def simple_steps(lit, folder):
    def gathers(module, batch):
        module.all_gather(batch)
        record(module, batch)

    def records_gathered(module, batch):
        module.tally.mean("loss", module.all_gather(batch), replicated=True)

    def logs(module, batch):
        module.log("own", batch.mean(), sync_dist=True)

    def needs_two(module, batch):
        record(module, batch)
        module.all_gather(batch.squeeze()[1])

    def spreads(module, batch):
        record(module, batch)
        module.tally.mean("spread", batch.std())

    def by_class(module, batch):
        for value in batch.tolist():
            module.tally.sum(f"is_{value:.0f}", 1)

    def peeks(module, batch):
        record(module, batch)
        module.log("so_far", float(module.tally.peek()["val/rows"]), reduce_fx="max")

    def writes(module, batch):
        record(module, batch)
        print(len(batch), file=opened)

    yield "gathers", validated(lit, folder, gathers, loader([1.0, 2.0, 3.0]))
    yield "gathered", validated(lit, folder, records_gathered, loader([1.0, 2.0, 3.0]))
    yield "logs", validated(lit, folder, logs, loader([1.0, 1.0, 1.0]))
    yield "needs two", validated(lit, folder, needs_two, loader([1.0, 2.0, 3.0]))
    yield "spreads", validated(lit, folder, spreads, loader([1.0, 2.0, 3.0]))
    yield "by class", validated(lit, folder, by_class, loader([1.0, 2.0, 3.0]))
    yield "peeks", validated(lit, folder, peeks, loader())
    opened = io.StringIO()
    yield "writes", (*validated(lit, folder, writes, loader([1.0, 2.0, 3.0])), opened.getvalue())
    once = TallyCallback(folder, rerun=False)
    yield "once", validated(lit, folder, record, loader([1.0, 2.0, 3.0]), once, tally=False)
    yield "limited", validated(lit, folder, record, loader(), limit_val_batches=1)
    yield "dropped", validated(lit, folder, record, loader(batch_size=3, drop_last=True))
    torch.manual_seed(0)
    yield "shuffled", validated(lit, folder, record, loader(sampler=SubsetRandomSampler(range(7))))


def callbacks(lit, folder):
    def doubles(trainer, module, batch, *_):
        batch *= 2

    def records(trainer, module, outputs, *_):
        module.tally.mean("outputs", outputs)

    def hidden(trainer, module, outputs, *_):
        getattr(module, "TALLY".lower()).sum("hidden", len(outputs))

    hooks = lit.LambdaCallback(on_validation_batch_start=doubles, on_validation_batch_end=records)
    yield "callbacks", validated(lit, folder, lambda _, batch: batch, loader(), hooks)
    hooks = lit.LambdaCallback(on_validation_batch_end=hidden)
    yield "hidden", validated(lit, folder, lambda _, batch: batch, loader(), hooks)


def combined(lit, folder):
    def step(module, batch):
        for key, part in batch.items():
            if part is not None:
                module.all_gather(part)
                module.tally.mean(key, part.mean(), weight=len(part))
                module.tally.sum(f"{key}_rows", len(part))
                module.tally.mean(f"{key}_unweighted", part.sum())

    for mode in MODES:
        for size, a, b in [(1, [4.0, 1.0, 1.0], [1.0, 2.0, 3.0, 4.0]), (2, VALUES[:3], VALUES * 2)]:
            data = lit.pl.utilities.CombinedLoader(
                {"a": loader(a, size), "b": loader(b, size)}, mode
            )
            figures = validated(lit, folder, record if mode == "sequential" else step, data)
            yield (mode, size), (a, b, *figures)


def self_log(lit, folder):
    def logging(**options):
        return lambda module, batch: module.log("val_loss", batch.mean(), **options)

    def tokens(module, batch):
        loss, weight = batch.mean(), batch.sum()
        module.log("val_loss", loss, sync_dist=True)
        module.tally.loss("ce", loss, weight=weight)

    def right(module, batch):
        mean = batch.mean()
        module.log("synced", mean, sync_dist=True)
        module.log("gathered", module.all_gather(batch).mean())
        module.log("gathered_sum", module.all_gather(batch).sum(), reduce_fx="sum")
        module.log("rank_0", mean, rank_zero_only=True)
        module.log_dict({"largest": batch.max()}, reduce_fx="max", sync_dist=True)
        module.log("loss", 2 * mean, sync_dist=True)  # another figure under the Tally's name
        if len(batch) == 2:
            module.log("first_batch", mean, sync_dist=True)
        else:
            module.log("last_batch", mean, sync_dist=True)
        module.tally.mean("unweighted", mean)
        record(module, batch)

    def right_despite_a_repeat(module, batch):
        module.log("largest", batch.max(), reduce_fx="max", sync_dist=True)
        module.log("constant", 3.0, sync_dist=True)
        module.log("batches", 1.0, reduce_fx="sum", sync_dist=True)

    def unweighted(module, batch):
        module.log("val_loss", batch.mean(), sync_dist=True)
        module.tally.mean("loss", batch.mean())

    def counts(module, batch):
        module.log("rows", float(len(batch)), reduce_fx=torch.sum, sync_dist=True)

    three, own = loader([1.0, 2.0, 3.0]), {"use_distributed_sampler": False}
    uneven = loader([2.0] * (2 - dist.get_rank()))
    cases = {
        "repeat": (logging(sync_dist=True), three, {}),
        "count": (counts, three, {}),
        "weight": (logging(sync_dist=True), uneven, own),
        "share": (logging(), loader(VALUES[:4]), {}),
        "twin": (tokens, loader(VALUES[:4], 1), {}),
        "unweighted twin": (unweighted, loader(VALUES[:3]), {}),
        "right": (right, loader(VALUES[:6]), {}),
        "right despite a repeat": (right_despite_a_repeat, three, {}),
    }
    for name, (step, data, options) in cases.items():
        yield ("line", name), validated(lit, folder, step, data, **options)[2]


class Noisy(Dataset):
    """Training and validation draw from one generator, as two subsets of one data set do."""

    def __init__(self, size, generator):
        self.size, self.generator = size, generator

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        return torch.tensor([index, self.generator.random()], dtype=torch.float32)


class Meter:
    __slots__ = ("count",)


def busy_run(lit, folder, tally):
    """Return all that a user could see of a run whose validation has every kind of side effect."""
    in_closure, file = [], Path(f"{folder}-{tally}-{dist.get_rank()}.txt")

    class Busy(lit.pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = torch.nn.Sequential(
                torch.nn.Linear(2, 4), torch.nn.BatchNorm1d(4), torch.nn.Dropout()
            )
            self.metrics = MetricCollection({"mean": MeanMetric(), "sum": SumMetric()})
            self.outputs, self.seen, self.meter = [], Counter(), Meter()
            self.total, self.array, self.meter.count = torch.zeros(()), np.zeros(1), 0
            self.generator, self.kept_log = torch.Generator().manual_seed(0), self.log

        def noise(self, rows):
            own = torch.rand(rows, generator=self.generator).sum()
            return torch.randn(rows).sum() + own + random.random() + np.random.rand(rows).sum()

        def training_step(self, batch, batch_idx):
            return self.net(batch).square().mean() * self.noise(len(batch))

        def validation_step(self, batch, batch_idx):
            out = self.net(batch).sum(1) + self.noise(len(batch))
            for how in ("mean", "sum", "min", "max"):
                self.log(how, out.mean(), reduce_fx=how, sync_dist=True, on_step=True)
            self.log("of_batches", out.mean(), batch_size=1, sync_dist=True)
            self.kept_log("kept", out.mean(), sync_dist=True)
            self.metrics.update(out)
            self.log_dict({f"object_{key}": metric for key, metric in self.metrics.items()})
            self.logger.log_metrics({"direct": out.sum().item()}, batch_idx)
            self.outputs.append(out.tolist())
            self.seen[len(batch)] += 1
            self.total += out.sum()
            self.array += len(batch)
            self.meter.count += 1
            in_closure.append(batch_idx)
            CALLS.append(batch_idx)
            with open(file, "a") as predictions:
                print(out.tolist(), file=predictions)
            print("batch", batch_idx)
            if tally:
                self.tally.mean("index", batch[:, 0].mean(), weight=len(batch))

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.01)

    def bar(trainer, module, outputs, batch, batch_idx):
        progress.append((batch_idx, len(batch), trainer.num_val_batches))

    lit.pl.seed_everything(0, verbose=False)
    CALLS.clear()
    generator, progress, module = np.random.default_rng(0), [], Busy()
    hooks = lit.LambdaCallback(on_validation_batch_end=bar)
    printed, said = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(printed), contextlib.redirect_stderr(said):
        for size in (20, 4):  # the second's only batch is also the one that brings rank 0's buffers
            run = lit.trainer(folder, hooks, tally=tally, max_epochs=2, num_sanity_val_steps=1)
            run.fit(module, *(DataLoader(Noisy(n, generator), size) for n in (48, 11)))
    ours = ("val/", "epoch/", "steps")
    rows = [
        (step, row) for step, row in run.logger.rows if not any(k.startswith(ours) for k in row)
    ]
    seen = {
        "weights": {key: value.tolist() for key, value in module.state_dict().items()},
        "logged": rows,
        "attributes": (module.outputs, module.seen, module.total.item(), module.array.tolist()),
        "elsewhere": (module.meter.count, in_closure, [*CALLS], progress, file.read_text()),
        "printed": printed.getvalue(),
    }
    return seen, run.logger.series("val/index"), said.getvalue().count("truetally: ")


def every_case(rank, folder, package, groups):
    lit, results = built_on(package), {}
    for cases in groups:
        results.update(cases(lit, f"{folder}/{cases.__name__}"))
    return results | {("busy", on): busy_run(lit, f"{folder}/busy", on) for on in (False, True)}


@pytest.fixture(scope="module")
def two(tmp_path_factory):
    groups, folder = (simple_steps, callbacks, combined, self_log), tmp_path_factory.mktemp("two")
    return on_ranks(2, every_case, str(folder), PACKAGES[0], groups, timeout=400)


@pytest.fixture(scope="module")
def three(tmp_path_factory):
    folder = tmp_path_factory.mktemp("three")
    return on_ranks(3, every_case, str(folder), PACKAGES[1], [combined], timeout=400)


@pytest.fixture(params=["two", "three"])
def ranks(request):
    return request.getfixturevalue(request.param)


def test_a_step_that_gathers_across_ranks_runs_and_is_exact(two):
    assert [rank["gathers"] for rank in two] == [({"val/loss": 2, "val/rows": 3}, [], [])] * 2


def test_self_log_is_as_without_the_callback(two):
    assert two[0]["logs"] == ({"own": 1}, [], [])


@pytest.mark.parametrize("what", ["weights", "logged", "attributes", "elsewhere", "printed"])
def test_all_that_a_validation_leaves_behind_is_as_without_the_callback(ranks, what):
    for rank in ranks:
        (stock, *_), (seen, exact, _) = rank["busy", False], rank["busy", True]
        assert seen[what] == stock[what] and stock[what]
        assert [value for _, value in exact] == pytest.approx([fmean(range(11))] * 2)


@pytest.mark.parametrize(
    ("case", "expected", "cause"),
    [
        ("needs two", {"val/loss": 7 / 4, "val/rows": 4}, "the step fails on a batch without them"),
        ("spreads", {"val/loss": 2, "val/spread": fmean([2**0.5, 0.5**0.5])}, "val/spread is not"),
        ("writes", {"val/loss": 7 / 4}, "reaches a StringIO"),
        ("gathered", {"val/loss": 7 / 4}, "val/loss is replicated"),
        ("once", {"val/loss": 7 / 4}, "rerun=False"),
        ("hidden", {"val/hidden": 8}, "a callback records val/hidden"),
        ("dropped", {"val/rows": 6}, "lack 1 of the samples"),
    ],
)
def test_what_cannot_be_exact_is_left_as_it_was_with_one_warning(two, case, expected, cause):
    (figures, (told,), *_), (_, others, *_) = (rank[case] for rank in two)
    assert {key: figures[key] for key in expected} == pytest.approx(expected)
    assert cause in told and not others


def test_a_step_that_writes_to_an_open_file_runs_once(two):
    assert [rank["writes"][-1] for rank in two] == ["2\n", "2\n"]


@pytest.mark.parametrize(
    ("case", "expected"),
    [
        ("by class", {"val/is_1": 1, "val/is_2": 1, "val/is_3": 1}),
        ("peeks", {"val/loss": fmean(VALUES), "val/rows": 7, "so_far": 4}),
        ("limited", {"val/loss": fmean(VALUES[:4]), "val/rows": 4}),
        ("shuffled", {"val/loss": fmean(VALUES), "val/rows": 7}),
        ("callbacks", {"val/outputs": 2 * fmean(VALUES)}),
    ],
)
def test_each_sample_counts_once(two, case, expected):
    figures, told, _ = two[0][case]
    assert figures == pytest.approx(expected) and not told


@pytest.mark.parametrize("size", [1, 2])
@pytest.mark.parametrize("mode", MODES)
def test_each_loader_of_a_combined_one_counts_its_samples_once(ranks, mode, size):
    a, b, figures, told, _ = ranks[0][mode, size]
    if mode == "min_size":  # it ends with a's last batch
        b = b[: -(-len(a) // (size * len(ranks))) * size * len(ranks)]
    for index, (key, values) in enumerate({"a": a, "b": b}.items()):
        keys = (f"{index}/loss", f"{index}/rows") if mode == "sequential" else (key, f"{key}_rows")
        assert [figures[f"val/{key}"] for key in keys] == pytest.approx(
            [fmean(values), len(values)]
        )
        if size == 1 and mode != "sequential":
            assert figures[f"val/{key}_unweighted"] == pytest.approx(fmean(values))
    assert not told


@pytest.mark.parametrize(
    ("case", "line"),
    [
        ("repeat", "val_loss is 2.0000; self.log gives 1.7500"),
        ("count", "rows is 3.0000; self.log gives 4.0000"),
        ("weight", "val_loss is 2.0000; self.log gives 3.0000"),
        ("share", f"val_loss is {15 / 4:.4f}; self.log gives {5 / 2:.4f}"),
        ("unweighted twin", f"val_loss is {7 / 3:.4f}; self.log gives {8 / 4:.4f}"),
        ("twin", f"val_loss is {85 / 15:.4f}; self.log gives {15 / 4:.4f}"),
    ],
)
def test_a_figure_of_self_log_that_is_off_gets_one_line_on_the_first_rank(two, case, line):
    assert [rank["line", case] for rank in two] == [[f"truetally: {line}"], []]


@pytest.mark.parametrize("case", ["right", "right despite a repeat"])
def test_a_figure_of_self_log_that_is_right_gets_no_line(two, case):
    assert two[0]["line", case] == []


def test_the_line_comes_once_in_a_run(two):
    assert [rank["busy", True][2] for rank in two] == [2, 0]  # it made two runs of two epochs

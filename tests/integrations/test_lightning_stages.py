"""`TallyCallback` among Lightning's other stages and tools, and when a part of it breaks."""

import copy
import io
import itertools
import pickle
import warnings
from statistics import fmean

import lightning
import pytest
import torch
from devices import on_stand_in
from integrations.tiny_lightning import PACKAGES, built_on
from torch.utils.data import DataLoader, DistributedSampler

import truetally as tt
from truetally.integrations.lightning import (
    TallyCallback,
    evaluation,
    internals,
    logged,
    publishing,
)
from truetally.integrations.lightning.staging import StagingTally
from truetally.private import Private

pytestmark = [
    pytest.mark.filterwarnings("ignore::UserWarning:lightning.*"),
    pytest.mark.filterwarnings("ignore:.*LeafSpec"),
]
VALUES = [1.0, 2.0, 4.0, 8.0, 16.0, 32.0, 64.0]


@pytest.fixture(scope="module")
def lit():
    return built_on(PACKAGES[0])


def loader(values=VALUES, batch_size=2):
    return DataLoader(torch.tensor(values), batch_size=batch_size)


def second_of_two_ranks():
    """Return a loader of 2, 8, 32 and the repeat 1."""
    sampler = DistributedSampler(VALUES, 2, 1, shuffle=False)
    return DataLoader(torch.tensor(VALUES), 2, sampler=sampler)


@pytest.mark.parametrize(
    ("hook", "key", "stock", "expected"),
    [
        ("on_validation_epoch_end", "val/loss", "val_stock", [3, 3, 4]),  # the sanity check's first
        ("on_train_epoch_end", "epoch/loss", "stock_epoch", [3, 4]),
        ("on_train_epoch_end", "loss", "stock_epoch", [3, 4]),
    ],
)
def test_other_hooks_find_an_epochs_figure_when_they_find_self_logs(
    lit, tmp_path, hook, key, stock, expected
):
    def read(trainer, *_):
        seen.append((trainer.callback_metrics[key], trainer.callback_metrics[stock]))

    class Rising(lit.Averager):
        def training_step(self, batch, batch_idx):
            self.log("stock", 3.0 + self.current_epoch, on_epoch=True)
            return super().training_step(batch + self.current_epoch, batch_idx)

        def validation_step(self, batch, batch_idx):
            self.log("val_stock", 3.0 + self.current_epoch)
            super().validation_step(batch + self.current_epoch, batch_idx)

    seen, data = [], loader([3.0] * 4)
    setattr(Rising, hook, lambda self: read(self.trainer))
    options = {"max_epochs": 2, "log_every_n_steps": 50, "num_sanity_val_steps": 1}
    run = lit.trainer(tmp_path, lit.LambdaCallback(**{hook: read}), **options)
    run.fit(Rising(), data, data)
    assert seen == [(value, value) for value in expected for _ in ("callback", "module")]
    assert tt.read(tmp_path).total()["val/loss/weight"] == 8


def tunable(lit):
    class Tunable(lit.Averager):
        batch_size, lr = 2, 0.1

        def data(self):
            return loader([float(n) for n in range(10)], self.batch_size)

        def count(self, batch, batch_idx):
            self.tally.sum("samples", len(batch))
            return self.weight * batch.mean()

        train_dataloader = val_dataloader = test_dataloader = predict_dataloader = data
        training_step = validation_step = test_step = predict_step = count

    return Tunable()


def counts(folder):
    return {key: n for key, n in tt.read(folder).total().items() if key.endswith("samples")}


STAGES = {
    "fit": {"samples": 10, "val/samples": 10},
    "validate": {"val/samples": 10},
    "test": {"test/samples": 10},
    "predict": {"predict/samples": 10},
}


@pytest.mark.parametrize("stage", STAGES)
def test_the_trials_of_a_batch_size_finder_are_in_no_figure(lit, tmp_path, stage):
    run = lit.trainer(tmp_path, lit.BatchSizeFinder(steps_per_trial=2, max_trials=2))
    getattr(run, stage)(tunable(lit))
    assert counts(tmp_path) == STAGES[stage]


@pytest.mark.parametrize("stage", [*STAGES, "lr_find"])
def test_a_tuner_leaves_nothing_behind(lit, tmp_path, stage):
    run, module = lit.trainer(tmp_path), tunable(lit)
    if stage == "lr_find":
        lit.pl.tuner.Tuner(run).lr_find(module, num_training=8, update_attr=False)
        stage = "fit"
    else:
        lit.pl.tuner.Tuner(run).scale_batch_size(module, method=stage, max_trials=2)
    getattr(run, stage)(module)
    assert counts(tmp_path) == STAGES[stage]
    assert all(run.callback_metrics[key] == 10 for key in STAGES[stage] if "/" in key)


def test_predictions_have_keys_of_their_own(lit, tmp_path):
    class Predictor(lit.Averager):
        def predict_step(self, batch, batch_idx):
            self.tally.mean("loss", batch)
            return batch

    run, module = lit.trainer(tmp_path, log_every_n_steps=2), Predictor()
    assert torch.cat(run.predict(module, loader([10.0, 10.0], 1))).tolist() == [10, 10]
    run.fit(module, loader([2.0, 2.0], 1))
    assert [run.logger.series(key)[0][1] for key in ("predict/loss", "loss")] == [10, 2]


def test_a_loader_that_cycles_counts_its_samples_once_in_one_process_too(lit, tmp_path):
    class Pairs(lit.Averager):
        def validation_step(self, batch, batch_idx):
            (points, names), others = batch
            self.tally.mean("a", points["x"].mean(), weight=len(names))
            self.tally.mean("b", others)

    rows = DataLoader([({"x": value}, "name") for value in VALUES[:3]], 2)
    data = lit.pl.utilities.CombinedLoader([rows, loader()], "max_size_cycle")
    (results,) = lit.trainer(tmp_path).validate(Pairs(), data, verbose=False)
    assert results == pytest.approx({"val/a": fmean(VALUES[:3]), "val/b": fmean(VALUES)})


def test_an_evaluation_that_fails_leaves_no_figure_in_the_log(lit, tmp_path):
    class Failing(lit.Averager):
        def on_validation_batch_end(self, outputs, batch, batch_idx):
            if batch_idx == 2:
                raise KeyError

    module = Failing()
    with pytest.raises(KeyError):
        lit.trainer(tmp_path, log_every_n_steps=50).fit(module, loader(), loader())
    assert not {"log", "on_validation_batch_end"} & vars(module).keys()
    module.tally.close()
    whole = tt.read(tmp_path).total()
    assert whole["loss/weight"] == 7 and "val/loss" not in whole


def test_an_epoch_whose_beginning_the_checkpoint_lacks_is_not_logged_as_whole(lit, tmp_path):
    class Stock(lit.Averager):
        def training_step(self, batch, batch_idx):
            return self.weight * batch.mean()

    saver = lit.ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=2, save_top_k=-1)
    lit.trainer(tmp_path, saver, tally=False).fit(Stock(), loader())
    run = lit.trainer(tmp_path, lit.EarlyStopping("epoch/loss"), max_epochs=2)
    with pytest.warns(tt.TallyWarning, match="not logged for epoch 0"):
        run.fit(lit.Averager(), loader(), ckpt_path=tmp_path / "step=2.ckpt")
    assert [value for _, value in run.logger.series("epoch/loss")] == [fmean(VALUES)]


def test_a_step_that_trains_does_so_once_for_each_batch(lit, tmp_path):
    class Probing(lit.Averager):
        def __init__(self):
            super().__init__()
            self.probe = torch.optim.Adam(self.parameters())

        def validation_step(self, batch, batch_idx):
            with torch.enable_grad():
                (self.weight * batch).square().mean().backward()
            self.probe.step()

    stock, module = Probing(), Probing()
    for each in (stock, module):
        run = lit.trainer(tmp_path, tally=each is module, inference_mode=False)
        run.validate(each, second_of_two_ranks(), verbose=False)
    assert stock.weight == module.weight != 1 and stock.weight.grad == module.weight.grad


def test_a_change_that_was_too_large_to_undo_is_told_of_and_made_no_more(
    lit, tmp_path, monkeypatch
):
    class Counting(lit.Averager):
        def validation_step(self, batch, batch_idx):
            super().validation_step(batch, batch_idx)
            self.bank += 1

    monkeypatch.setattr("truetally.integrations.lightning.snapshot.COPIED_AT_MOST", 100)
    module = Counting()
    module.bank = torch.zeros(100)
    with pytest.warns(tt.TallyWarning, match="too large to copy"):
        lit.trainer(tmp_path, max_epochs=2).fit(module, loader(), second_of_two_ranks())
    assert module.bank[0] == 2 * 2 + 1


def stock_and_exact(lit, folder):
    """Fit, resume a validation that failed, validate, and return the weight and the figures."""

    class Both(lit.Averager):
        fails = True

        def validation_step(self, batch, batch_idx):
            super().validation_step(batch, batch_idx)
            self.log("stock", batch.mean())
            if self.fails and batch_idx:
                raise KeyError

    with pytest.raises(KeyError):
        run = lit.trainer(folder, lit.OnExceptionCheckpoint(folder))
        run.fit(Both(), loader(), loader())
    run, module = lit.trainer(folder, strategy="auto"), Both()
    module.fails = False
    run.fit(module, loader(), loader(), ckpt_path=folder / "on_exception.ckpt")
    resumed = run.logger.series("val/loss")
    run.strategy._launcher = type("Launcher", (), {"launch": staticmethod(launch)})()
    (results,) = run.validate(module, second_of_two_ranks(), verbose=False)
    return module.weight.item(), resumed, results, run.callback_metrics.get("val/loss")


def launch(function, *args, trainer, **kwargs):
    return function(*args, **kwargs)


OURS = [
    name
    for value in vars(internals).values()
    for name in ([value[PACKAGES[0]]] if value is internals._SPAWNER else [value])
    if isinstance(name, Private)
]


@pytest.mark.parametrize("name", OURS, ids=lambda name: name.path.rpartition(".")[2])
def test_a_private_name_that_is_gone_costs_its_feature_with_a_warning(
    lit, tmp_path, monkeypatch, name
):
    # Lightning's own code needs the name, so it is ours that is made to ask for another.
    monkeypatch.setattr(name, "_parts", [*name._parts[:-1], "renamed"])
    name.forget()
    with pytest.warns(tt.TallyWarning) as caught:
        weight, resumed, results, last = stock_and_exact(lit, tmp_path)
    name.forget()
    (told,) = [str(w.message) for w in caught if w.category is tt.TallyWarning]
    assert name.cost in told
    assert weight == pytest.approx(1 - 0.1 * (1.5 + 6 + 24 + 64)) and results["stock"] == 43 / 4
    assert [value for _, value in resumed] == ([] if "resumed" in told else [fmean(VALUES)])
    assert last == (43 / 4 if "repeats" in told else 42 / 3)


@pytest.mark.parametrize(
    ("holder", "name"),
    [
        (StagingTally, "flush"),
        (StagingTally, "share"),
        (StagingTally, "count_step"),
        (StagingTally, "stage"),
        (StagingTally, "state_dict"),
        (publishing, "to_loggers"),
        (logged, "call_of"),
        (logged, "correction"),
        (evaluation, "shard_of"),
    ],
)
def test_an_error_of_ours_ends_no_run(lit, tmp_path, monkeypatch, holder, name):
    class Logging(lit.Averager):
        def validation_step(self, batch, batch_idx):
            super().validation_step(batch, batch_idx)
            self.log("stock", batch.mean())

    monkeypatch.setattr(holder, name, lambda *_, **__: 1 / 0)
    run, module = lit.trainer(tmp_path, lit.ModelCheckpoint(monitor="stock")), Logging()
    with pytest.warns(tt.TallyWarning, match="ZeroDivisionError"):
        run.fit(module, loader(), loader())
    assert run.global_step == 4 and run.checkpoint_callback.best_model_score == pytest.approx(
        127 / 7
    )
    monkeypatch.undo()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", tt.TallyWarning)
        module.tally.close()


def test_a_bad_option_of_the_guard_is_refused_at_once():
    with pytest.raises(ValueError, match="every is a number of steps"):
        TallyCallback(guard={"every": 0})


def test_a_module_with_a_tally_of_its_own_keeps_it(lit, tmp_path):
    class Counting(lit.Averager):
        tally = 0

        def training_step(self, batch, batch_idx):
            self.tally += len(batch)
            return self.weight * batch.mean()

    with pytest.warns(tt.TallyWarning, match="callback.tally"):
        lit.trainer(tmp_path).fit(module := Counting(), loader())
    assert module.tally == 7


def test_a_step_that_records_nothing_runs_again_only_until_its_line_is_printed(tmp_path, lit):
    class Logging(lit.Averager):
        def training_step(self, batch, batch_idx):
            return self.weight * batch.mean()

        def validation_step(self, batch, batch_idx):
            self.log("stock", batch.mean())
            next(steps)  # nothing puts a counter back

    steps = itertools.count()
    lit.trainer(tmp_path, max_epochs=3).fit(Logging(), loader(), second_of_two_ranks())
    assert next(steps) == 3 * 2 + 1


class Plain(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(1, 1)

    def forward(self, inputs):
        return self.layer(inputs)

    def training_step(self, batch):
        loss = self(batch[:, None]).square().mean()
        self.log("stock", loss)
        return loss

    validation_step = training_step

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1e-4)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("guard", [False, True])
def test_a_copy_of_the_module_at_any_time_carries_nothing_of_ours(lit, tmp_path, guard):
    def copy_it(trainer, module, *_):
        saved = io.BytesIO()
        torch.jit.save(module.to_torchscript(), saved)
        trainer.save_checkpoint(tmp_path / "whole.ckpt")
        checkpoint = torch.load(tmp_path / "whole.ckpt", weights_only=True)
        twin = copy.deepcopy(module)
        copies.extend(
            [saved.getvalue(), *map(pickle.dumps, (module, twin, checkpoint["state_dict"]))]
        )

    copies, hooks = [], ("train_batch_end", "validation_batch_end", "train_epoch_end", "fit_end")
    copier = lit.LambdaCallback(**{f"on_{hook}": copy_it for hook in hooks})
    run = lit.trainer(tmp_path, copier, TallyCallback(tmp_path, guard=guard), tally=False)
    run.fit(Plain(), loader([1.0]), loader([1.0]))
    assert len(copies) == 16 and not [n for n, data in enumerate(copies) if b"truetally" in data]


def in_mixed_precision(folder):
    lit, results = built_on(PACKAGES[0]), {}

    class Classifier(lit.pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = torch.nn.Sequential(
                torch.nn.Linear(4, 8), torch.nn.Dropout(0.1), torch.nn.Linear(8, 3)
            )

        def training_step(self, batch):
            points, classes = batch
            loss = torch.nn.functional.cross_entropy(self.net(points), classes, reduction="none")
            if hasattr(self, "tally"):
                self.tally.loss("loss", loss.mean(), weight=len(classes))
            if not self.training:
                self.losses += loss.tolist()
                self.log("stock", loss.mean() + 0 * torch.rand(len(loss), device="cuda").sum())
            return loss.mean() * (torch.inf if self.global_step == 1 and scaled else 1)

        validation_step = training_step

        def on_validation_start(self):
            self.losses = []

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters())

    for precision, on in itertools.product(("bf16-mixed", "16-mixed"), (False, True)):
        torch.manual_seed(0)
        scaled, rows = precision == "16-mixed", [(torch.randn(4), n % 3) for n in range(11)]
        valid = DataLoader(rows, 3, sampler=DistributedSampler(rows, 2, 1, shuffle=False))
        callbacks, module = [TallyCallback(folder, guard=True)] * on, Classifier()
        options = {"accelerator": "cuda", "devices": 1, "precision": precision, "max_epochs": 2}
        run = lit.trainer(folder, *callbacks, tally=False, **options)
        run.fit(module, DataLoader(rows, 4), valid)
        results[precision, on] = {
            "weights": [parameter.tolist() for parameter in module.parameters()],
            "stock": run.logger.series("stock"),
            "direct": fmean(module.losses[:-1]),
            "exact": run.logger.series("val/loss"),
            "skipped": [skipped for _, skipped in run.logger.series("skipped")],
            "findings": on and callbacks[0].guard.findings,
        }
    return results


def test_mixed_precision_on_cuda_is_exact_and_changes_no_bit_under_the_guard(tmp_path):
    results = on_stand_in(in_mixed_precision, tmp_path)
    for precision, skipped in [("bf16-mixed", []), ("16-mixed", [0, 1, 0, 0, 0, 0])]:
        stock, ours = results[precision, False], results[precision, True]
        assert (ours["weights"], ours["stock"]) == (stock["weights"], stock["stock"])
        assert ours["exact"][-1][1] == pytest.approx(stock["direct"], rel=1e-6)
        assert ours["skipped"] == skipped and ours["findings"] == []

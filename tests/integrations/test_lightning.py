"""`TallyCallback` under real Lightning trainers, in one process and on several ranks."""

import copy
import math
import os
import pickle
import warnings

import lightning
import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint, TQDMProgressBar
from lightning.pytorch.loggers import Logger
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.plugins.environments import TorchElasticEnvironment
from lightning.pytorch.strategies import DDPStrategy
from ranks import on_ranks
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler

import truetally as tt
from truetally.integrations.lightning import TallyCallback

pytestmark = [
    pytest.mark.filterwarnings("ignore::lightning.fabric.utilities.warnings.PossibleUserWarning"),
    pytest.mark.filterwarnings("ignore:.*LeafSpec"),
]
VALUES = [1.0, 2.0, 4.0, 8.0, 16.0, 32.0, 64.0]
MEAN = sum(VALUES) / len(VALUES)


class Rows(Logger):
    name, version = "rows", 0

    def __init__(self):
        self.rows = []

    def log_metrics(self, metrics, step=None):
        self.rows.append({**metrics, "step": step})

    def log_hyperparams(self, params):
        pass

    def series(self, key):
        return [(row["step"], row[key]) for row in self.rows if key in row]


class Averager(lightning.LightningModule):
    """Its loss is the mean of the batch, so every right figure is known."""

    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(()))
        self.register_buffer("broadcast_in_forward", torch.ones(()))

    def training_step(self, batch):
        self.tally.loss("loss", batch.mean(), weight=len(batch))
        return self.weight * batch.float().mean()

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        self.tally.mean("loss", batch.mean(), weight=len(batch))
        self.tally.sum("rows", len(batch))
        self.log("stock", batch.mean(), on_step=True, sync_dist=True)  # hangs if ranks fall apart

    test_step = validation_step

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


def trainer(folder, *callbacks, tally=None, **options):
    if dist.is_initialized():
        rank, size = str(dist.get_rank()), str(dist.get_world_size())
        os.environ.update(RANK=rank, LOCAL_RANK=rank, WORLD_SIZE=size, GROUP_RANK="0")
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="0")
        strategy = DDPStrategy(cluster_environment=TorchElasticEnvironment())
        options |= {"strategy": strategy, "devices": int(size)}
    defaults = {
        "accelerator": "cpu",
        "logger": Rows(),
        "max_epochs": 1,
        "log_every_n_steps": 1,
        "enable_progress_bar": False,
        "enable_model_summary": False,
        "enable_checkpointing": any(isinstance(c, ModelCheckpoint) for c in callbacks),
    }
    callbacks = [*callbacks, tally or TallyCallback(folder)]
    return lightning.Trainer(default_root_dir=folder, callbacks=callbacks, **defaults | options)


def loader(values=VALUES, batch_size=2, **options):
    return DataLoader(torch.tensor(values), batch_size, **options)


def unequal_batches(folder):
    class OneRankKnows(Averager):
        def training_step(self, batch):
            if self.global_rank == 1:
                self.tally.mean("aux", 5.0)
            return super().training_step(batch)

    run = trainer(folder, use_distributed_sampler=False)
    run.fit(OneRankKnows(), loader([2.0] * (2 if dist.get_rank() == 0 else 1)))
    yield "unequal", ({k: v.item() for k, v in run.callback_metrics.items()}, run.logger.rows)


def validation(folder):
    for size in (1, 2, 3, 10):
        results = trainer(folder).validate(Averager(), loader(VALUES, size), verbose=False)
        yield ("validate", size), results
    yield "one sample", trainer(folder).test(Averager(), loader([3.0]), verbose=False)
    own = loader(sampler=DistributedSampler(VALUES), batch_size=5)
    run = trainer(folder, max_epochs=2)
    run.fit(Averager(), loader(), [own, loader(VALUES[:5], 1)])
    yield "fit", (run.logger.rows, sum(map(len, own)))


def custom_batches(folder):
    class Reversed(BatchSampler):
        def __iter__(self):
            return reversed(list(super().__iter__()))

    batches = Reversed(DistributedSampler(VALUES), 2, False)
    data = DataLoader(torch.tensor(VALUES), batch_sampler=batches)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", tt.TallyWarning)
        trainer(folder, use_distributed_sampler=False).validate(Averager(), data, verbose=False)
    yield "told", [str(w.message) for w in caught if w.category is tt.TallyWarning]


def resume(folder):
    options = {"max_epochs": 3, "log_every_n_steps": 5}
    data = loader([float(n * n) for n in range(12)], 1)
    for name, checkpoint in [("straight", None), ("resumed", f"{folder}/epoch=0.ckpt")]:
        saver = ModelCheckpoint(folder, "{epoch}", save_top_k=-1, enable_version_counter=False)
        run, module = trainer(folder, saver, **options), Averager()
        run.fit(module, data, loader(), ckpt_path=checkpoint)
        logged = tt.read(folder).total() if run.is_global_zero else None
        yield name, (module.tally.total(), run.logger.series("loss"), logged)


def every_case(rank, folder):
    results = {}
    for cases in (unequal_batches, validation, custom_batches, resume):
        results.update(cases(f"{folder}/{cases.__name__}"))
    return results


@pytest.fixture(scope="module", params=[2, 3], ids="{} ranks".format)
def ranks(request, tmp_path_factory):
    return on_ranks(request.param, every_case, str(tmp_path_factory.mktemp("runs")), timeout=300)


def test_a_constant_over_unequal_batches_is_logged_as_itself(ranks):
    for monitored, rows in (rank["unequal"] for rank in ranks):
        assert monitored["loss"] == rows[0]["loss"] == 2.0


def test_a_key_of_one_rank_reaches_all(ranks):
    assert [rank["unequal"][0]["aux"] for rank in ranks] == [5.0] * len(ranks)


@pytest.mark.parametrize("size", [1, 2, 3, 10])
def test_validation_counts_each_sample_once(ranks, size):
    for rank in ranks:
        (results,) = rank["validate", size]
        assert results["val/rows"] == len(VALUES)
        assert results["val/loss"] == pytest.approx(MEAN)


def test_fewer_samples_than_ranks(ranks):
    (results,) = ranks[0]["one sample"]
    assert (results["test/loss"], results["test/rows"]) == (3.0, 1)


def test_each_loader_is_counted_apart_in_each_epoch_and_the_sanity_check_in_none(ranks):
    rows, own_samples = ranks[-1]["fit"]
    counts = [(row["val/0/rows"], row["val/1/rows"]) for row in rows if "val/0/rows" in row]
    assert counts == [(7, 5), (7, 5)]
    assert own_samples == math.ceil(7 / len(ranks))  # the user's loader is as it was


def test_repeats_that_cannot_be_found_are_told_of_once(ranks):
    (message,) = [message for rank in ranks for message in rank["told"]]
    assert "ExactSampler" in message


def test_a_resume_in_mid_window_changes_no_figure(ranks):
    straight, straight_series, straight_log = ranks[0]["straight"]
    resumed, resumed_series, resumed_log = ranks[0]["resumed"]
    for key in ("loss", "loss/weight", "steps", "val/rows"):
        assert resumed[key] == straight[key] == straight_log[key] == resumed_log[key]
    assert resumed_series and resumed_series == straight_series[-len(resumed_series) :]


def test_loggers_get_windows_at_the_steps_of_self_log_and_whole_epochs(tmp_path):
    class Both(Averager):
        def training_step(self, batch):
            self.log("stock_loss", batch.mean())
            return super().training_step(batch)

    run = trainer(tmp_path, log_every_n_steps=2, accumulate_grad_batches=2, val_check_interval=1)
    run.fit(Both(), loader(batch_size=1), loader())
    assert run.logger.series("loss") == [(1, 15 / 4), (3, 112 / 3)]
    assert [step for step, _ in run.logger.series("stock_loss")] == [1, 3]
    assert run.logger.series("epoch/loss") == [(3, MEAN)]
    assert run.logger.series("epoch/steps") == [(3, 4)]


def test_the_progress_bar_shows_the_losses(tmp_path, capsys):
    trainer(tmp_path, TQDMProgressBar(), enable_progress_bar=True).fit(
        Averager(), loader(), loader()
    )
    assert "val/loss=18.1" in capsys.readouterr().out


def test_checkpoints_and_early_stopping_follow_what_the_epochs_own_hook_records(tmp_path):
    class Scripted(Averager):
        def on_validation_epoch_end(self):
            self.tally.last("score", [0.5, 0.3, 0.4, 0.6, 0.1][self.current_epoch])

    best = ModelCheckpoint(monitor="val/score")
    stop = EarlyStopping("val/score", patience=2, check_on_train_epoch_end=False)
    run = trainer(tmp_path, stop, best, max_epochs=5)
    run.fit(Scripted(), loader(), loader())
    assert best.best_model_score == 0.3 and "epoch=1" in best.best_model_path
    assert stop.stopped_epoch == 3

    run.test(dataloaders=loader(), ckpt_path="best", verbose=False)
    whole = tt.read(tmp_path).total()
    assert (whole["steps"], whole["test/rows"]) == (16, 7)  # loading the best rewound nothing


def test_a_checkpoint_in_mid_epoch_carries_the_open_window(tmp_path):
    saver = ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=3, save_top_k=-1)
    trainer(tmp_path, saver, log_every_n_steps=50).fit(Averager(), loader([2.0] * 8))
    run = trainer(tmp_path, log_every_n_steps=50)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)  # the loader starts again, which is alike
        run.fit(Averager(), loader([2.0] * 8), ckpt_path=tmp_path / "step=3.ckpt")
    assert run.logger.series("epoch/steps") == [(3, run.global_step)]
    assert tt.read(tmp_path).total()["loss/weight"] == 2 * run.global_step


def test_a_loader_with_workers_loses_its_repeat_too(tmp_path):
    data = loader(sampler=DistributedSampler(VALUES, 2, 1, shuffle=False), num_workers=1)
    (results,) = trainer(tmp_path).validate(Averager(), data, verbose=False)
    assert results["val/loss"] == (2 + 8 + 32) / 3


def test_an_undefined_figure_is_nan_to_monitors_and_absent_from_loggers(tmp_path):
    class NoLabels(Averager):
        def validation_step(self, batch):
            self.tally.loss("loss", math.nan, weight=0)

    run = trainer(tmp_path)
    run.validate(NoLabels(), loader())
    assert run.callback_metrics["val/loss"].isnan() and not run.logger.series("val/loss")


def test_steps_that_the_loss_scaler_skips_are_counted(tmp_path):
    scaler = torch.amp.GradScaler("cpu", init_scale=8.0)
    run = trainer(tmp_path, plugins=[MixedPrecision("16-mixed", "cpu", scaler)])
    run.fit(Averager(), loader([1.0, math.inf, 1.0, math.inf], 1))
    assert run.logger.series("skipped") == [(0, 0), (1, 1), (2, 0), (3, 1)]
    assert run.callback_metrics["epoch/loss_scale"] == scaler.get_scale() == 2


def test_an_exception_in_validation_leaves_no_block_open_and_no_sample_behind(tmp_path):
    class Failing(Averager):
        def on_validation_batch_end(self, *_):
            raise KeyError

    run = trainer(tmp_path)
    with pytest.raises(KeyError):
        run.validate(Failing(), loader(), verbose=False)
    assert run.validate(Averager(), loader(), verbose=False)[0]["val/rows"] == 7


def test_the_callback_and_the_module_survive_copying_as_spawn_and_averaging_need(tmp_path):
    callback, module = TallyCallback(), Averager()
    trainer(tmp_path, tally=callback, logger=False).fit(module, loader())
    assert copy.deepcopy(module).tally is callback.tally
    pickle.dumps(module.tally)
    trainer(tmp_path, tally=pickle.loads(pickle.dumps(callback)), logger=False).fit(
        module, loader()
    )
    assert module.tally.total()["steps"] == tt.read(tmp_path).total()["steps"] == 4

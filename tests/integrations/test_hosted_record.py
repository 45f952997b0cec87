"""Under a trainer, the run log has its settings and its own figures, and a fault stops it."""

import os

import pytest
import torch
import transformers
from integrations.tiny_lightning import built_on
from ranks import on_ranks
from torch.utils.data import DataLoader

import truetally as tt
from truetally.analysis import check
from truetally.integrations._hosted import to_spare
from truetally.integrations.lightning import TallyCallback
from truetally.integrations.transformers import attach

TURN = 40


def curve(step, turn):
    return (0.2 + 2 * 0.8**step) * (1.4 ** max(0, step - turn) if turn else 1)


def fit(rank, folder, turn, **options):
    """The module records nothing, as one does that has just adopted the callback."""
    lightning = built_on("lightning.pytorch")

    class Module(lightning.Averager):
        def __init__(self, width=3):
            super().__init__()
            self.save_hyperparameters("width")

        def training_step(self, batch, batch_idx):
            loss = curve(self.global_step + 1, turn) * (1 + (rank or 0)) + 0 * self.weight
            self.log("train_loss", loss, on_step=True, on_epoch=True, batch_size=1)
            return loss

        def validation_step(self, batch, batch_idx):
            self.log("val_accuracy", self.global_step / 100, batch_size=1)

    saver = lightning.ModelCheckpoint(folder / "saved", "{step}", every_n_train_steps=5)
    callbacks = saver, TallyCallback(folder, stop=True, config={"data": "v2"})
    trainer = lightning.trainer(folder, *callbacks, tally=False, max_epochs=4, **options)
    try:
        trainer.fit(Module(), DataLoader(range(20 if rank is None else 40)), DataLoader(range(2)))
    except tt.GuardError:
        return trainer.global_step
    return None


def test_lightnings_own_figures_are_judged_and_a_good_checkpoint_survives(tmp_path):
    first, second = on_ranks(2, fit, tmp_path, TURN)
    assert TURN < first == second <= TURN + 30
    run = tt.read(tmp_path)
    assert run.ending == "failed" and ("divergence", "host/train_loss_step") in [
        (finding.kind, finding.key) for finding in check(run)
    ]
    steps = [int(name[5:-5]) for name in os.listdir(tmp_path / "saved")]
    assert len(steps) == 3 and TURN - 10 <= min(steps) <= TURN


def test_a_sound_lightning_run_leaves_its_record_and_no_extra_checkpoint(tmp_path):
    assert fit(None, tmp_path, None, logger=False) is None
    run = tt.read(tmp_path)
    assert (run.ending, run.planned_steps, check(run)) == ("finished", 80, [])
    assert {"width": 3, "data": "v2", "trainer.max_epochs": 4}.items() <= run.config.items()
    assert os.listdir(tmp_path / "saved") == ["step=80.ckpt"]

    def series(key):
        return {window.step: window[key] for window in run if key in window}

    losses = {step: curve(step, None) for step in range(1, 81)}
    assert series("host/train_loss_step") == pytest.approx(losses) == series("loss/worst")
    assert series("host/val_accuracy") == pytest.approx({n: n / 100 for n in (20, 40, 60, 80)})
    assert run.total().states["loss/worst"].top[0][1] == 1


def test_the_spared_checkpoint_moves_on_though_the_loss_is_known_only_after_the_next_save():
    kept = {}
    for step in range(10, 101, 10):
        kept[step] = step
        kept = {s: s for s in to_spare(kept, calm=step - 10) | {step}}
    assert sorted(kept) == [80, 90, 100]


def trainer_for(folder, turn, junk=None, **options):
    class Model(torch.nn.Linear):
        def forward(self, x, labels=None):
            step = trainer.state.global_step + 1
            loss = 7.45 if step == junk else curve(step, turn)
            return {"loss": loss + (self.weight - self.weight.detach()).sum(), "logits": x}

    class Own(transformers.Trainer):
        def log(self, logs, *args):
            super().log(logs | {"own": self.state.global_step}, *args)

    arguments = transformers.TrainingArguments(
        folder,
        use_cpu=True,
        report_to="none",
        disable_tqdm=True,
        max_steps=100,
        **{"logging_steps": 1, "save_steps": 5, "save_total_limit": 1} | options,
        hub_token="hf_abcdefgh12345678",
    )
    data = [{"x": torch.ones(1), "labels": torch.ones(1)}] * 16
    scores = {"compute_metrics": lambda _: {"accuracy": 0.5}, "eval_dataset": data}
    trainer = Own(Model(1, 1), arguments, train_dataset=data, **scores)
    return trainer


@pytest.mark.filterwarnings("ignore:the loss cannot be weighted")
def test_the_trainers_inexact_loss_is_judged_and_a_good_checkpoint_survives(tmp_path):
    trainer = attach(trainer_for(tmp_path, TURN), stop=True)
    with pytest.raises(tt.GuardError, match="divergence: host/loss"):
        trainer.train()
    assert TURN < trainer.state.global_step <= TURN + 30
    steps = [int(path.name[11:]) for path in tmp_path.glob("checkpoint-*")]
    assert len(steps) == 3 and TURN - 10 <= min(steps) <= TURN
    assert {finding.kind for finding in check(tt.read(tmp_path))} == {"divergence", "died"}


def test_a_sound_trainer_leaves_its_record_and_names_a_junk_batch(tmp_path):
    options = {"logging_steps": 5, "eval_strategy": "steps", "eval_steps": 50, "save_steps": 20}
    trainer = trainer_for(tmp_path, None, junk=73, **options)
    attach(trainer, stop=True, loss_weight=lambda batch: 1, config={"seed": 5}).train()
    run = tt.read(tmp_path)
    assert (run.ending, run.planned_steps, run.config["seed"]) == ("finished", 100, 5)
    assert run.config["learning_rate"] == 5e-5 and "hf_abc" not in str(run.config)
    assert [path.name for path in tmp_path.glob("*checkpoint-*")] == ["checkpoint-100"]
    assert [(f.kind, f.step) for f in check(run) if f.is_alarm] == [("spike", 73)]
    assert all(window["host/own"] == window.step for window in run if "loss" in window)
    assert [window.step for window in run if window["host/eval_accuracy"] == 0.5] == [50, 100]
    assert not {"host/loss", "host/eval_loss", "host/learning_rate"} & set(run.roles)
    assert not any("worst" in key for row in trainer.state.log_history for key in row)

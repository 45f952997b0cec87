"""Under a trainer, a function of `collect` gets each sample once, whatever the sampler repeats."""

import warnings

import pytest
import torch
import transformers
from integrations.tiny_lightning import PACKAGES, built_on
from integrations.tiny_models import arguments
from integrations.trainer_ranks import in_world
from scipy.stats import spearmanr
from torch.utils.data import DataLoader
from torchmetrics import SpearmanCorrCoef

import truetally as tt
from truetally.integrations.transformers import attach

VALUES = [float(3 * n % 17) for n in range(1, 14)]
SIZES = 2, 4, 13  # fewer samples than ranks, one batch, and several


def record(tally, rows):
    tally.collect("rows", lambda found: {"n": len(found), "sum": found.sum()}, rows)
    tally.collect("spearman", SpearmanCorrCoef(), rows, rows % 4)


class Echo(torch.nn.Linear):
    def forward(self, labels):
        record(self.tally, labels)
        return {"loss": (self.weight * labels).mean(), "logits": labels}


def evaluations(rank, folder):
    warnings.filterwarnings("ignore", "the loss cannot be weighted")
    lit, found = built_on(PACKAGES[0]), {}

    class Module(lit.Averager):
        def validation_step(self, batch, batch_idx):
            record(self.tally, batch)

    for size in SIZES:
        args = arguments(folder / f"trainer{size}", per_device_eval_batch_size=2)
        trainer = attach(transformers.Trainer(Echo(1, 1), args))
        figures = trainer.evaluate([{"labels": value} for value in VALUES[:size]])
        found["trainer", size] = [figures[f"eval_{k}"] for k in ("rows_n", "rows_sum", "spearman")]

    for size in SIZES:
        data = DataLoader(torch.tensor(VALUES[:size]), 2)
        run = lit.trainer(folder / f"lightning{size}")
        (figures,) = run.validate(Module(), data, verbose=False)
        found["lightning", size] = [figures[f"val/{k}"] for k in ("rows/n", "rows/sum", "spearman")]

    best = lit.ModelCheckpoint(folder / "best", monitor="val/rows/sum")
    lit.trainer(folder / "fit", best, max_epochs=2, num_sanity_val_steps=1).fit(
        Module(), data, data
    )
    return found, best.best_model_score.item()


def test_each_sample_is_collected_once(tmp_path):
    for found, best in in_world(3, evaluations, tmp_path):
        assert best == sum(VALUES)
        for (host, size), figures in found.items():
            rows = VALUES[:size]
            rho = spearmanr(rows, [value % 4 for value in rows]).statistic
            assert figures == pytest.approx([size, sum(rows), rho], abs=1e-4), (host, size)
    logged = [
        window["val/rows/n"] for window in tt.read(tmp_path / "fit") if "val/rows/n" in window
    ]
    assert logged == [len(VALUES)] * 2

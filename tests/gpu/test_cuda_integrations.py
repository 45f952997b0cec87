"""torchmetrics and Lightning on CUDA: no wait for the device, and mixed precision."""

import importlib.util

import pytest
import torch
from devices import HAS_A_GPU, never_waiting, on_stand_in

import truetally as tt

pytestmark = pytest.mark.gpu


def test_a_torchmetrics_metric_is_recorded_without_waiting():
    regression = pytest.importorskip("torchmetrics.regression")
    from truetally.integrations.torchmetrics import Summed

    tally, error = tt.Tally(sinks=[]), Summed(regression.MeanSquaredError())
    values = torch.arange(4.0, device="cuda")
    with never_waiting():
        tally.add("mse", error(values, 0 * values))
        tally.add("mse", error(values, values))
    assert tally.flush(1)["mse"] == 14 / 8


def fit_in_fp16(folder):
    from integrations import test_lightning as cases

    run = cases.trainer(folder, accelerator="cuda", devices=1, precision="16-mixed")
    run.fit(cases.Averager(), cases.loader([1.0, torch.inf, 1.0], 1), cases.loader())
    assert run.logger.series("skipped") == [(0, 0), (1, 1), (2, 0)]
    assert run.callback_metrics["val/loss"].item() == pytest.approx(cases.MEAN)


def test_lightning_in_fp16(tmp_path):
    if not importlib.util.find_spec("lightning"):
        pytest.skip("needs Lightning")
    fit_in_fp16(tmp_path) if HAS_A_GPU else on_stand_in(fit_in_fp16, tmp_path)

"""The integrations on a real GPU: mixed precision, compiled models, and no wait for the device."""

from contextlib import contextmanager

import pytest
import torch

import truetally as tt

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device"),
]


@contextmanager
def no_waiting():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def test_a_torchmetrics_metric_is_recorded_without_waiting():
    regression = pytest.importorskip("torchmetrics.regression")
    from truetally.integrations.torchmetrics import Summed

    tally, error = tt.Tally(sinks=[]), Summed(regression.MeanSquaredError())
    values = torch.arange(4.0, device="cuda")
    tally.add("mse", error(values, 0 * values))  # moves the metric
    with no_waiting():
        tally.add("mse", error(values, values))
    assert tally.flush(1)["mse"] == 14 / 8


def test_lightning_in_fp16(tmp_path):
    cases = pytest.importorskip("integrations.test_lightning")
    run = cases.trainer(tmp_path, accelerator="cuda", devices=1, precision="16-mixed")
    run.fit(cases.Averager(), cases.loader([1.0, torch.inf, 1.0], 1), cases.loader())
    assert run.logger.series("skipped") == [(0, 0), (1, 1), (2, 0)]
    assert run.callback_metrics["val/loss"].item() == pytest.approx(cases.MEAN)

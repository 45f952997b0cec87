"""A wrapped metric gives what torchmetrics gives on all the data at once."""

import pytest
import torch
import torchmetrics
from devices import on_cuda, transfers
from ranks import on_ranks
from torchmetrics import classification, regression, text

import truetally as tt
from truetally.integrations.torchmetrics import Summed

GENERATOR = torch.Generator().manual_seed(0)
SCORES = torch.rand(40, 3, generator=GENERATOR).softmax(1)
CLASSES = torch.randint(3, (40,), generator=GENERATOR)
NUMBERS = torch.randn(2, 40, generator=GENERATOR, dtype=torch.float64)
SENTENCES = ["a b c", "d e", "f", "a b"] * 10, ["a c", "d e", "g h", "a b"] * 10

CASES = {
    "f1": (lambda: classification.MulticlassF1Score(3), (SCORES, CLASSES)),
    "top 2": (lambda: classification.MulticlassAccuracy(3, top_k=2), (SCORES, CLASSES)),
    "recall": (lambda: classification.MulticlassRecall(3, average=None), (SCORES, CLASSES)),
    "confusion": (lambda: classification.MulticlassConfusionMatrix(3), (SCORES, CLASSES)),
    "auroc": (lambda: classification.MulticlassAUROC(3, thresholds=20), (SCORES, CLASSES)),
    "rmse": (lambda: regression.MeanSquaredError(squared=False), tuple(NUMBERS)),
    "r2": (regression.R2Score, tuple(NUMBERS)),
    "wer": (text.WordErrorRate, SENTENCES),
}


def record(tally, spans):
    for name, (make, data) in CASES.items():
        metric = Summed(make())
        for start, stop in spans:
            tally.add(name, metric(*(part[start:stop] for part in data)))


def assert_as_torchmetrics(report):
    for name, (make, data) in CASES.items():
        expected = make()(*data)
        keys = [key for key in report if key == name or key.startswith(f"{name}/")]
        assert [report[key] for key in keys] == pytest.approx(expected.flatten().tolist(), 1e-6)


def unequal_shares(rank):
    tally = tt.Tally(sinks=[])
    record(tally, [[(0, 3), (3, 30), (30, 31)], [(31, 40)], []][rank])
    return tally.flush(1).to_dict()


def test_ranks_with_unequal_shares_or_none():
    for report in on_ranks(3, unequal_shares):
        assert_as_torchmetrics(report)


def test_windows_merge_across_a_restart_and_from_the_log(tmp_path):
    tally = tt.Tally(tmp_path, sinks=[])
    record(tally, [(0, 7)])
    tally.flush(1)
    record(tally, [(7, 9)])
    restarted = tt.Tally(tmp_path, sinks=[])
    restarted.load_state_dict(tally.state_dict())
    record(restarted, [(9, 40)])
    restarted.flush(2)
    assert_as_torchmetrics(restarted.total())
    assert_as_torchmetrics(tt.read(tmp_path).total())
    assert "confusion/2/1" in restarted.total()


def test_sums_do_not_stall_as_float32_would():
    tally, total = tt.Tally(sinks=[]), Summed(torchmetrics.SumMetric())
    for value in (2.0**24, 1.0):
        tally.add("total", total(torch.tensor(value)))
    assert tally.flush(1)["total"] == 2**24 + 1


def test_recording_reads_no_device_and_keeps_no_graph():
    tally, error = tt.Tally(sinks=[]), Summed(regression.MeanSquaredError())
    before = transfers()
    state = error(on_cuda([1.0, 3.0]).requires_grad_(), on_cuda([0.0, 0.0]))
    tally.add("mse", state)
    assert transfers() == before and not any(t.requires_grad for t in state.tensors())
    assert tally.flush(1)["mse"] == 5


def test_metrics_with_different_options_do_not_merge():
    tally = tt.Tally(sinks=[])
    for threshold in (0.3, 0.5):
        metric = Summed(classification.BinaryF1Score(threshold))
        tally.add("f1", metric(SCORES[:, 0], CLASSES == 0))
    with pytest.warns(tt.TallyWarning, match="cannot merge"):
        assert isinstance(tally.flush(1)["f1"], tt.Undefined)


@pytest.mark.parametrize(
    ("metric", "message"),
    [
        (classification.BinaryAUROC(), "thresholds="),
        (regression.PearsonCorrCoef(), "not a sum"),
        (torchmetrics.MetricCollection([classification.BinaryRecall()]), "one torchmetrics Metric"),
        (torchmetrics.MaxMetric(), "not a sum"),
        (torchmetrics.image.StructuralSimilarityIndexMeasure(), "data_range="),
        (classification.BinaryRecall() + 1, "in other metrics"),
    ],
)
def test_a_metric_that_is_no_sum_is_refused(metric, message):
    with pytest.raises(TypeError, match=message) as refusal:
        Summed(metric)
    assert "tally.collect(" in str(refusal.value)

"""A wrapped metric is exact at any precision and in any batches, where on its own it is not."""

import math
import pickle
from fractions import Fraction

import numpy as np
import pytest
import torch
import torchmetrics
from devices import never_waiting, on_cuda
from sklearn import metrics
from torchmetrics import classification, image, regression, segmentation, text

import truetally as tt
from truetally.integrations.torchmetrics import Summed, updates
from truetally.integrations.torchmetrics.states import MetricSums
from truetally.testing import check_laws

RANDOM = np.random.default_rng(0)
N = 12


def in_batches(metric, data, size, *, flushing=False):
    tally, summed = tt.Tally(sinks=[]), Summed(metric)
    for start in range(0, len(data[0]), size):
        tally.add("m", summed(*(torch.as_tensor(part[start : start + size]) for part in data)))
        if flushing:
            tally.flush(start)
    tally.flush(len(data[0]))
    return tally.total()


def assert_in_any_batches(metric, data, truth, rel=1e-12):
    for size, flushing in [(1, False), (2, False), (5, True), (len(data[0]), False)]:
        found = list(in_batches(metric, data, size, flushing=flushing).values())
        assert found == pytest.approx(np.ravel(truth).tolist(), rel=rel, abs=0), size


def variance(values):
    mean = sum(values) / len(values)
    return sum((value - mean) ** 2 for value in values) / len(values)


@pytest.mark.parametrize(
    ("offset", "unit", "dtype"),
    [(1e4, 1, "float32"), (1e7, 2, "float32"), (1e15, 1, "float64"), (0, 2**-30, "float32")],
)
def test_variances_do_not_cancel_and_small_ones_are_not_zero(offset, unit, dtype):
    target = (offset + unit * np.arange(1, N + 1)).astype(dtype)
    preds = (target + unit * RANDOM.integers(-2, 5, N) / 2).astype(dtype)
    exact = [Fraction(float(value)) for value in target]
    errors = [value - Fraction(float(pred)) for value, pred in zip(exact, preds, strict=True)]
    relative = sum(error**2 for error in errors) / N / variance(exact)
    for metric, truth in [
        (regression.R2Score(), 1 - relative),
        (regression.RelativeSquaredError(), relative),
        (regression.ExplainedVariance(), 1 - variance(errors) / variance(exact)),
    ]:
        assert_in_any_batches(metric, (preds, target), float(truth))


def test_r2_of_several_outputs_and_of_constant_targets():
    target = RANDOM.normal([0, 1e6, 0.1], [1, 1, 0], (N, 3))
    target[:, 2] = 0.25
    preds = target + RANDOM.normal(0, 0.3, (N, 3))
    for way in ("raw_values", "variance_weighted"):
        truth = metrics.r2_score(target, preds, multioutput=way)
        assert_in_any_batches(regression.R2Score(multioutput=way), (preds, target), truth, 1e-9)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.uint8, torch.int32])
@pytest.mark.parametrize(
    ("metric", "reference"),
    [
        (regression.MeanSquaredError(), metrics.mean_squared_error),
        (regression.MeanAbsoluteError(), metrics.mean_absolute_error),
        (regression.MeanSquaredLogError(), metrics.mean_squared_log_error),
        (regression.MeanAbsolutePercentageError(), metrics.mean_absolute_percentage_error),
        (regression.TweedieDevianceScore(1), metrics.mean_poisson_deviance),
    ],
    ids=lambda item: type(item).__name__,
)
def test_narrow_inputs_neither_overflow_nor_round(metric, reference, dtype):
    most = {torch.uint8: 255, torch.int32: 2**31 - 1}.get(dtype, 60_000)
    preds, target = torch.tensor(RANDOM.integers(1, most, (2, N))).to(dtype)
    truth = reference(target.double().numpy(), preds.double().numpy())
    assert_in_any_batches(metric, (preds, target), truth)


def test_a_metrics_own_casts_to_float32_lose_nothing():
    assert_in_any_batches(
        torchmetrics.SumMetric(), [np.array([2**24, 1, 2**40])], 2**40 + 2**24 + 1
    )
    tally, mean = tt.Tally(sinks=[]), Summed(torchmetrics.MeanMetric())
    tally.add("mean", mean(0.1, weight=2**24 + 1))
    assert tally.flush(1)["mean"] == pytest.approx(0.1, rel=1e-15)


def test_counts_of_any_size_are_read_in_float64():
    preds, target = RANDOM.integers(3, size=(2, 50))
    for metric, reference in [
        (classification.MulticlassMatthewsCorrCoef(3), metrics.matthews_corrcoef),
        (classification.MulticlassCohenKappa(3), metrics.cohen_kappa_score),
        (classification.MulticlassAccuracy(3), metrics.balanced_accuracy_score),
    ]:
        state = in_batches(metric, (preds, target), 7).states["m"]
        for _ in range(40):
            state += state
        assert state.read()["value"] == pytest.approx(reference(target, preds), rel=1e-12)


def test_a_long_window_does_not_drift_and_keeps_few_tensors():
    batch = Summed(torchmetrics.SumMetric())(0.1)
    pending = batch
    for _ in range(9_999):
        pending = pending.then(batch)
    state = pending.settle([tensor.numpy() for tensor in pending.tensors()])
    assert state.read()["value"] == pytest.approx(math.fsum([0.1] * 10_000), rel=1e-15)
    assert len(pending.tensors()) <= math.log2(10_000)


def logits(*shape):
    """Only the first two samples show that these are no probabilities."""
    values = RANDOM.random((N, *shape))
    values[:2] = 8 * values[:2] - 9 * np.array([1, 0]).reshape(2, *[1] * len(shape)) + 1
    return values


def sigmoid(values):
    return 1 / (1 + np.exp(-values))


@pytest.mark.parametrize("are_logits", [True, False])
def test_all_the_data_decides_whether_scores_are_logits(are_logits):
    one, many, target = logits(), logits(3), RANDOM.permutation(N)
    binary, classes, labels = target % 2, target % 3, target[:, None] >> np.arange(3) & 1
    p, ps, softmax = sigmoid(one), sigmoid(many), np.exp(many) / np.exp(many).sum(1, keepdims=True)
    binned = np.floor(softmax * 8)
    for metric, scores, probabilities, truths, truth in [
        (classification.BinaryAccuracy(), one, p, binary, metrics.accuracy_score(binary, p > 0.5)),
        (
            classification.BinaryConfusionMatrix(threshold=0.6),
            *(one, p, binary, metrics.confusion_matrix(binary, p > 0.6)),
        ),
        (
            classification.BinaryAUROC(thresholds=9),
            *(one, p, binary, metrics.roc_auc_score(binary, np.floor(p * 8))),
        ),
        (classification.BinaryHingeLoss(), one, p, binary, metrics.hinge_loss(binary, p)),
        (
            classification.MultilabelF1Score(3),
            *(many, ps, labels, metrics.f1_score(labels, ps > 0.5, average="macro")),
        ),
        (
            classification.MultilabelRankingLoss(3),
            *(many, ps, labels, metrics.label_ranking_loss(labels, ps)),
        ),
        (
            classification.MulticlassAUROC(3, thresholds=9),
            *(many, softmax, classes, metrics.roc_auc_score(np.eye(3)[classes], binned)),
        ),
        (
            classification.MulticlassHingeLoss(3),
            *(many, softmax, classes, metrics.hinge_loss(classes, softmax)),
        ),
    ]:
        assert_in_any_batches(metric, (scores if are_logits else probabilities, truths), truth)


def test_logits_near_zero_ignored_scores_and_nan():
    small = torch.tensor([-3, 2, 1e-3, -1e-3], dtype=torch.bfloat16), [0, 1, 1, 0]
    assert_in_any_batches(classification.BinaryAccuracy(), small, 1)
    padded = [0.2, 0.9, -100.0, math.nan, 0.1], [0, 1, -1, -1, 0]
    assert_in_any_batches(classification.BinaryAccuracy(ignore_index=-1), padded, 1)
    with_nan = [0.2, 0.9, math.nan, 0.1], [0, 1, 1, 0]
    report = in_batches(classification.BinaryAccuracy(), with_nan, 2)
    assert report.to_dict() == {"m": 0.75, "m/nonfinite": 1}
    assert math.isnan(in_batches(classification.BinaryHingeLoss(), with_nan, 2)["m"])


def test_a_batch_may_lack_a_group_or_a_class_or_be_empty():
    preds, target, groups = np.array([[1, 0, 1, 1, 0, 0], [1, 0, 0, 1, 1, 1], [0, 0, 1, 1, 1, 1]])
    truth = [[1 / 2, 0, 1 / 2, 0], [1 / 4, 1 / 4, 0, 2 / 4]]  # tp, fp, tn and fn of each group
    assert_in_any_batches(classification.BinaryGroupStatRates(2), (preds, target, groups), truth)

    preds, target = np.eye(2, dtype=int)[[[[0, 0, 1], [0, 1, 1]], [[0, 0, 0], [0, 1, 0]]]]
    data = preds.transpose(0, 2, 1), target.transpose(0, 2, 1)
    by_sample = [2 * 2 / 5, 2 * (1 / 4 + 1) / (3 / 4 + 3)]  # a class that is absent has no weight
    assert_in_any_batches(segmentation.GeneralizedDiceScore(2), data, np.mean(by_sample))

    tally = tt.Tally(sinks=[])
    tally.add("r2", Summed(regression.R2Score())(torch.zeros(0), torch.zeros(0)))
    assert isinstance(tally.flush(1)["r2"], tt.Undefined)


def test_images_of_bytes():
    target = RANDOM.integers(10, 200, (3, 1, 12, 12), dtype="uint8")
    metric = image.RootMeanSquaredErrorUsingSlidingWindow(4)
    assert_in_any_batches(metric, (target + 20, target), 20)


def test_perplexity_widens_a_part_of_the_logits_at_a_time(monkeypatch):
    monkeypatch.setattr(updates, "_LOGITS_AT_ONCE", 40)
    scores = torch.tensor(RANDOM.normal(0, 60, (4, 6, 5))).half()
    target = torch.tensor(RANDOM.integers(5, size=(4, 6)))
    loss = torch.nn.functional.cross_entropy(scores.double().transpose(1, 2), target)
    assert_in_any_batches(text.Perplexity(), (scores, target), loss.exp())


class Projected(torchmetrics.Metric):
    """Works in float32 only."""

    def __init__(self):
        super().__init__()
        self.add_state("total", torch.tensor(0.0), "sum")
        self.register_buffer("direction", torch.tensor([1.0, 2.0]))

    def update(self, points):
        self.total += (points @ self.direction).sum()

    def compute(self):
        return self.total


class MeanTarget(regression.R2Score):
    def compute(self):
        return self.sum_error / self.total


def test_a_users_own_metric_keeps_its_meaning_and_bad_input_its_error():
    assert_in_any_batches(Projected(), [torch.ones(3, 2)], 9)
    assert_in_any_batches(MeanTarget(), ([0.0, 0.0], [5.0, 7.0]), 6)
    for metric in (regression.R2Score(), classification.BinaryAccuracy(ignore_index=-1)):
        with pytest.raises(RuntimeError, match="same shape"):
            Summed(metric)(torch.ones(3, 1), torch.ones(3))


def test_the_states_obey_the_laws_and_merge_with_sums_about_zero():
    r2 = regression.R2Score()
    preds, target = RANDOM.normal(3, 1, (2, 3, 4))
    states = [in_batches(r2, part, 3).states["m"] for part in zip(preds, target, strict=True)]
    check_laws(states)
    sums = target[0].sum(), (target[0] ** 2).sum(), ((target - preds)[0] ** 2).sum(), 4
    names = "sum_error", "sum_squared_error", "residual", "total"
    stored = MetricSums(states[0].metric, dict(zip(names, map(float, sums), strict=True)))
    truth = metrics.r2_score(target[:2].ravel(), preds[:2].ravel())
    for merged in (stored + states[1], states[1] + stored):
        assert merged.read()["value"] == pytest.approx(truth, rel=1e-12)


def test_it_pickles_and_runs_inside_a_compiled_step():
    error = pickle.loads(pickle.dumps(Summed(regression.MeanSquaredError())))
    tally = tt.Tally(sinks=[])

    @torch.compile(backend="eager")
    def step(values):
        tally.add("mse", error(2 * values, 0 * values))

    for _ in range(3):
        step(torch.full((2,), 200.0, dtype=torch.float16))
    assert tally.flush(1)["mse"] == 160_000


def test_none_of_this_waits_for_a_device():
    tally = tt.Tally(sinks=[])
    r2, accuracy = regression.R2Score(), classification.BinaryAccuracy(validate_args=False)
    r2, accuracy = Summed(r2), Summed(accuracy)
    for scores, labels, values in [([-3, 2.0], [0, 1], [1.0, 2]), ([0.2, 0.4], [1, 1], [3.0, 4])]:
        scores, labels, values = map(on_cuda, (scores, labels, values))
        with never_waiting():
            tally.add("accuracy", accuracy(scores, labels))
            tally.add("r2", r2(values + 10_000.5, values + 10_000))
    assert tally.flush(1).to_dict() == {"accuracy": 1, "r2": pytest.approx(0.8, rel=1e-15)}

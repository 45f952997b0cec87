"""What `auroc` loses by counting scores in bins, against scikit-learn's exact figures."""

import math
from functools import reduce

import numpy as np
import pytest
import torch
from devices import waiting
from sklearn import metrics

import truetally as tt
from truetally.states import auroc
from truetally.testing import check_laws


def assert_within_its_error(report, targets, scores):
    assert abs(report["a"] - metrics.roc_auc_score(targets, scores)) <= report["a/error"] + 1e-14
    gap = report["a/average_precision"] - metrics.average_precision_score(targets, scores)
    assert abs(gap) <= report["a/average_precision_error"] + 1e-14


@pytest.mark.parametrize(
    "scores",
    [
        lambda noise: noise,
        lambda noise: noise * 3 - 8,
        lambda noise: (1 / (1 + np.exp(-noise))).astype(np.float32),
        lambda noise: (1 / (1 + np.exp(-8 * noise))).astype(np.float32),
        lambda noise: 0.5 + noise / 100,
    ],
    ids=["logits", "rare", "probabilities", "saturated", "untrained"],
)
def test_a_million_ordinary_scores_have_an_error_under_a_thousandth(tally, scores):
    rng = np.random.default_rng(0)
    targets = rng.integers(2, size=1_000_000)
    values = scores(rng.normal(size=len(targets)) + targets / 2)
    tally.auroc("a", values, targets)
    report = tally.flush(1)
    assert abs(report["a"] - metrics.roc_auc_score(targets, values)) <= report["a/error"] < 1e-3


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.int32])
def test_scores_of_few_bits_give_the_exact_area(tally, tensor, dtype):
    rng = np.random.default_rng(0)
    targets = rng.integers(2, size=3000)
    scores = torch.tensor(rng.normal(size=3000) * 4 + targets).to(dtype)
    tally.auroc("a", tensor(scores), tensor(targets.astype(np.float32)))
    report = tally.flush(1)
    assert report["a/error"] == report["a/average_precision_error"] == 0
    assert_within_its_error(report, targets, scores.double())


def test_no_two_scores_are_ever_put_in_the_wrong_order(tensor):
    edges = np.array([0, 5e-324, 2**-24, 0.25, 0.5, 0.75, 1, 2, 2**16, 2**16 + 1, 1e308, math.inf])
    near = [edges, np.nextafter(edges, 0), np.nextafter(edges, math.inf), edges + 2**-24]
    scores = np.unique([near, np.negative(near)])
    bins = auroc._bins(scores)
    found = auroc._bins(tensor(scores))
    with waiting():
        assert torch.equal(found.cpu(), torch.from_numpy(bins))
    steps = np.diff(bins)
    assert (steps >= 0).all() and (bins[1:][steps == 0] % 2 == 1).all()
    assert 0 <= bins[0] < bins[-1] < auroc._BINS


def test_a_coarsened_curve_is_the_same_for_any_split_and_within_its_error(tally, monkeypatch):
    monkeypatch.setattr(auroc, "BINS_KEPT", 200)
    rng = np.random.default_rng(0)
    targets = rng.integers(2, size=3000)
    scores = (rng.normal(size=3000) + targets).round(2)
    parts = []
    for part in [*np.split(np.arange(3000), [5, 150, 900]), slice(None)]:
        tally.auroc("a", scores[part], targets[part])
        parts.append(tally.flush(1))
    whole = parts.pop()
    assert reduce(tt.Report.then, parts) == whole and whole.states["a"].halvings > 3
    assert_within_its_error(whole, targets, scores)
    check_laws([part.states["a"] for part in parts])

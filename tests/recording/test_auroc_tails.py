"""Scores far smaller or larger than usual keep their order, and a large error is never hidden."""

import io
import json
import math
from pathlib import Path

import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

import truetally as tt
from truetally.cli import main
from truetally.sinks.series import Series
from truetally.states import auroc
from truetally.testing import check_laws

FIRST_RELEASE = Path(__file__).parents[1] / "compatibility" / "format1" / "auroc.json"


def sigmoid(logits):
    return 1 / (1 + np.exp(-logits))


@pytest.mark.parametrize("scale", [1, 1e-25, 1e-290, 1e20, 1e300])
def test_four_scores_of_any_size_are_told_apart(tally, tensor, scale):
    tally.auroc("a", tensor(np.array([1e-12, 1e-11, 1e-9, 1e-8]) * scale), tensor([0, 0, 1, 1]))
    report = tally.flush(1)
    assert (report["a"], report["a/error"]) == (1, 0)


@pytest.mark.parametrize(
    "scores",
    [
        lambda noise: sigmoid(noise - 20).astype(np.float32),
        lambda noise: sigmoid(noise - 70).astype(np.float32),
        lambda noise: sigmoid(noise + 20),
        lambda noise: np.log(sigmoid(noise + 20)),
        lambda noise: sigmoid(noise * 1e-10),
        lambda noise: noise * 1e7,
    ],
    ids=["rare", "rarer", "certain", "log-probabilities", "untrained", "large"],
)
def test_scores_in_the_tails_have_an_error_under_a_thousandth(tally, tensor, scores):
    rng = np.random.default_rng(0)
    targets = rng.integers(2, size=20_000)
    values = scores(rng.normal(size=len(targets)) + 1.5 * targets)
    tally.auroc("a", tensor(values), tensor(targets))
    report = tally.flush(1)
    assert abs(report["a"] - roc_auc_score(targets, values)) <= report["a/error"] < 1e-3


def test_every_float_has_a_bin_in_order_and_only_equal_ones_share_a_point():
    powers = np.ldexp(1.0, np.arange(-1074, 1024))
    distances = np.concatenate([powers, powers[:-1] * 1.3, [0, 1.7e308, math.inf]])
    scores = np.array([anchor + sign * distances for anchor in (0, 0.5, 1) for sign in (1, -1)])
    scores = np.unique([scores, np.nextafter(scores, 0), np.nextafter(scores, math.inf)])
    bins = auroc._bins(scores)
    steps = np.diff(bins)
    assert (steps >= 0).all() and (bins[1:][steps == 0] % 2 == 1).all()
    assert 0 <= bins[0] < bins[-1] < auroc._BINS


@pytest.mark.parametrize("bins_kept", [auroc.BINS_KEPT, 60])
def test_the_first_releases_states_load_and_merge(tally, monkeypatch, bins_kept):
    """They hold the data below. `halved` was kept to 60 bins."""
    monkeypatch.setattr(auroc, "BINS_KEPT", bins_kept)
    n = np.arange(100)
    y = (n % 3 == 0) * 1
    data = {
        "fine": ((n[:40] - 10) / 16 + y[:40] / 2, y[:40]),
        "halved": ((n - 30) / 1000 + y / 50, y),
        "tiny": (np.array([1e-12, 1e-11, 1e-9, 1e-8]), np.array([0, 0, 1, 1])),
    }
    tally.load_state_dict(json.loads(FIRST_RELEASE.read_text()))
    stored = tally.total()
    assert (stored["fine/error"], stored["tiny"], stored["tiny/error"]) == (0, 0.5, 0.5)
    assert stored["fine"] == pytest.approx(roc_auc_score(*data["fine"][::-1]))

    for name, (scores, targets) in data.items():
        tally.auroc(name, scores, targets)
    window, total = tally.flush(2), tally.total()
    assert window["tiny"] == 1
    for name in data:  # the same samples again fall in the very same bins
        assert total.states[name] == stored.states[name] + stored.states[name]

    for name, (scores, targets) in data.items():
        more = np.array([-1e30, -1e-30, 1e-30, 0.5 + 1e-12, 1 - 1e-12, 1 + 1e-12, 1e30])
        tally.auroc(name, more, n[:7] % 2)
        later = tally.flush(3).states[name]
        truth = roc_auc_score([*targets, *targets, *n[:7] % 2], [*scores, *scores, *more])
        assert abs(tally.total()[name] - truth) <= tally.total()[f"{name}/error"] + 1e-15
        if bins_kept > 60:
            check_laws([stored.states[name], window.states[name], later])


def test_a_large_error_is_shown_wherever_its_figure_is(tmp_path, capsys):
    streams = io.StringIO(), io.StringIO(), io.StringIO()
    sinks = [
        tt.sinks.Console(stream=streams[0]),
        tt.sinks.Console(keys=["crowded", "spread"], stream=streams[1]),
        tt.sinks.Console(stream=streams[2], style="simple"),
    ]
    with tt.Tally(tmp_path, sinks=sinks) as tally:
        tally.auroc("crowded", [0.3, 0.3 + 1e-9], [0, 1])
        tally.auroc("spread", [0.3, 0.4], [0, 1])
        report = tally.flush(1)
    texts = [stream.getvalue().replace("_", "/") for stream in streams]
    texts.append(" ".join(Series(["crowded", "spread"], str).scalars(report)))
    for options in ([], ["--keys", "crowded", "spread"]):
        assert main(["show", str(tmp_path), *options]) == 0
        texts.append(capsys.readouterr().out)
    for text in texts:
        assert "crowded/error" in text and "spread" in text and "spread/error" not in text

"""The one estimate of noise, and rules that give an answer for any curve."""

import statistics

import numpy as np
import pytest

import truetally as tt
from truetally.analysis import check
from truetally.analysis.noise import noise, running_median, wander


@pytest.mark.parametrize("count", [200, 50_000])
def test_the_noise_is_the_standard_deviation_whatever_the_trend_and_the_spikes(count):
    values = np.random.default_rng(0).normal(0, 0.05, count) + 9 / np.linspace(1, 30, count)
    values[count // 2] += 100
    assert noise(values) == pytest.approx(0.05, rel=0.2)


def test_smoothing_hides_noise_from_one_value_to_the_next_but_not_over_many():
    raw = np.random.default_rng(0).normal(size=5000)
    smoothed = np.convolve(raw, np.full(8, 1 / 8), "valid")
    assert 2 * noise(smoothed) < smoothed.std() == pytest.approx(wander(smoothed), rel=0.2)


@pytest.mark.parametrize("width", [3, 5, 9, 41])
@pytest.mark.parametrize("count", [2, 9000])
def test_a_running_median_is_each_stretchs_median(width, count):
    values = np.random.default_rng(width).normal(size=count)
    padded = [values[0]] * width + values.tolist() + [values[-1]] * width
    for trailing, offset in {True: 0, False: width // 2 + 1}.items():
        direct = [statistics.median(padded[i + offset : i + offset + width]) for i in range(count)]
        assert running_median(values, width, trailing=trailing).tolist() == direct


def test_no_curve_breaks_a_rule_and_no_nan_passes():
    rng = np.random.default_rng(0)
    odd = [0, 1, -1, 1e308, -1e308, 1e-320, np.log(2), np.inf, np.nan]
    others = ["lr", "acc", "valid/loss", "valid/acc", "grad_norm", "reward", "d_loss", "loss_scale"]
    for _ in range(400):
        count, columns = rng.choice([1, 2, 3, 5, 9, 21, 60]), {}
        for key in ["loss", *rng.choice(others, 3).tolist()]:
            usual = (
                rng.choice(odd[:7]) * rng.lognormal(0, rng.choice([0, 0.001, 0.2]), count) ** 0.5
            )
            is_odd = rng.random(count) < rng.choice([0, 0.05, 0.5])
            columns[key] = np.where(is_odd, rng.choice(odd, count), usual).tolist()
        rows = ({key: values[n] for key, values in columns.items()} for n in range(count))
        findings = check(tt.Run(tt.Report(values=row, step=9 * n) for n, row in enumerate(rows)))
        is_spoiled = not np.isfinite(columns["loss"]).all()
        assert is_spoiled == any((f.kind, f.key) == ("nonfinite", "loss") for f in findings)

"""The verdicts on a sweep's settings, in simulation and against SciPy."""

from collections import Counter

import numpy as np
import pytest

from truetally.analysis.seeds import f_tail, verdicts

stats = pytest.importorskip("scipy.stats")


def by_seed(figures, paired=True):
    rows = enumerate(np.asarray(figures).tolist())
    return [{s if paired else (i, s): x for s, x in enumerate(row)} for i, row in rows]


@pytest.mark.parametrize("paired", [True, False])
def test_equal_settings_are_seldom_called_worse(paired):
    rng, wrong = np.random.default_rng(0), Counter()
    shapes = [(settings, seeds) for settings in (2, 5, 20) for seeds in (2, 3, 5)]
    for shape in shapes * 120:
        wrong[shape[0]] += "worse" in verdicts(by_seed(rng.normal(size=shape), paired))
    assert 0 < wrong.total() <= 0.05 * 120 * len(shapes) and wrong[20] <= 0.05 * 360


def test_a_real_difference_is_found_beside_a_seed_that_diverged():
    rng, found = np.random.default_rng(0), Counter()
    for _ in range(100):
        figures = rng.normal(size=(8, 3))
        figures[1] += 6
        figures[2, 0] += 500
        figures[3] = 200 + 40 * figures[3]
        found.update(enumerate(verdicts(by_seed(figures))))
    assert found[1, "worse"] >= 95 and found[3, "worse"] >= 95 and found[2, "worse"] <= 5


@pytest.mark.parametrize("seeds", [2, 3, 5])
def test_two_paired_settings_get_the_verdict_of_the_paired_t_test(seeds):
    rng = np.random.default_rng(seeds)
    for gap in np.linspace(0, 12, 60):
        a, b = rng.normal(size=(2, seeds)) + 100 * rng.normal(size=seeds) + [[0], [gap]]
        assert ("worse" in verdicts(by_seed([a, b]))) == (stats.ttest_rel(a, b).pvalue < 0.04)


def test_scores_that_agree_only_by_their_coarseness_prove_nothing():
    assert verdicts(by_seed([[0.1, 0.2], [0.15, 0.25]]), grain=0.05) == ["best", "tied"]
    assert verdicts(by_seed([[0.1, 0.2], [0.15, 0.25]])) == ["best", "worse"]
    assert verdicts(by_seed([[1.0, 1.0], [1.0, 1.0]])) == ["best", "tied"]


@pytest.mark.parametrize(("m", "n"), [(1, 1), (1, 2), (1, 40), (1, 3000), (4, 3), (99, 900)])
def test_tails_are_scipys(m, n):
    for chance in (0.5, 0.04, 1e-4, 1e-7):
        assert f_tail(stats.f.isf(chance, m, n), 1, m, n) == pytest.approx(chance, rel=0.02)

"""Which printed figures are held against a script. An honest one never is."""

import math
import random

import pytest

from truetally.launcher.audit import Audit
from truetally.launcher.inside.printed import figures_in
from truetally.launcher.sets import Sets
from truetally.launcher.spool import Evaluation, Pass

FLOAT32 = 2.0**-23
BATCHES = [(40.0, 20), (9.0, 3)]  # 2.1304 in truth, and 2.5 as a mean of means


def kinds(*evaluations):
    """Each evaluation has each rank's batches, and what that rank printed."""
    audit, sets, found = Audit(), Sets(), []
    for step, ranks in enumerate(evaluations):
        told, printed = [], []
        for rank, (batches, text) in enumerate(ranks):
            one = Pass("valid", "", 0, "", "loss", None, True, True, FLOAT32, [], batches)
            told.append((rank, Evaluation(step, [one], [])))
            printed += [(rank, figure) for figure in figures_in([text])]
        found += audit.take(step, list(sets.measured(told)), printed)
    return [finding.kind for finding in found]


@pytest.mark.parametrize(
    "text",
    [
        "epoch 3 | valid loss  2.500 | lr 0.001",
        "{'eval_loss': '2.500', 'epoch': '1'}",
        "Test set: Average loss: 2.5000, Accuracy: 98/100 (98.00%)",
        "\x1b[32mvalLoss\x1b[0m=tensor(2.5000)",
        f"val_ppl {math.exp(2.5):.3f}",
        "│ test_loss │ 2.500000238 │",
    ],
)
def test_a_wrong_figure_is_found_however_it_is_printed(text):
    assert kinds([(BATCHES, text)]) == ["misreported"]


@pytest.mark.parametrize(
    "text",
    [
        "val loss 2.1304",
        "val loss 2.3000",
        "train loss 2.5000, val loss 2.1304",
        "val loss 2.5000\rval loss 2.1304",
        "val accuracy 2.5000, took 2.5000 s",
    ],
    ids=["true", "no known recipe", "training's", "a running figure", "no loss"],
)
def test_other_figures_are_spared(text):
    assert kinds(*[[(BATCHES, text)]] * 3) == []


def test_a_figure_of_few_digits_must_fit_twice_and_every_time():
    fits, misses = [(BATCHES, "val loss 2.50")], [(BATCHES, "val loss 2.80")]
    assert (kinds(fits), kinds(fits, fits)) == ([], ["misreported"])
    assert kinds(fits, misses, fits, fits) == []


def test_ranks_may_each_print_their_own_under_their_number():
    lines = [([BATCHES[0]], "[rank 0] val loss 2.0000"), ([BATCHES[1]], "[rank 1] val loss 3.0000")]
    assert kinds(lines) == []
    assert kinds([lines[0], (lines[1][0], "")]) == ["misreported"]


@pytest.mark.parametrize("decimals", [1, 2, 3, 4, 6])
def test_honest_scripts_are_never_accused(decimals):
    for seed in range(60):
        draw, evaluations = random.Random(seed), []
        world_size = draw.randint(1, 3)
        for _ in range(8):
            weights = [[draw.randint(1, 30) for _ in range(4)] for _ in range(world_size)]
            ranks = [[(w * draw.gauss(2, 0.1), w) for w in own] for own in weights]
            truth = sum(total for own in ranks for total, _ in own) / sum(map(sum, weights))
            text = f"loss {draw.gauss(2, 0.1):.{decimals}f} val loss {truth:.{decimals}f}"
            evaluations.append([(own, text * (not rank)) for rank, own in enumerate(ranks)])
        assert kinds(*evaluations) == [], seed

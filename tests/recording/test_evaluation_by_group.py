"""Each group of `classify` and `score` has the figures of its own samples."""

import numpy as np
import pytest
import torch
from devices import never_waiting, on_cpu, on_cuda
from ranks import on_ranks
from scipy.stats import sem
from sklearn import metrics

import truetally as tt
from truetally.recording import samples

NAMES = np.array(["en", "de", "sw", "yo"])
RNG = np.random.default_rng(0)
LOGITS, TARGETS = RNG.normal(size=(400, 3)), RNG.choice([0, 1, 2, -100], 400)
LANGUAGES, KEPT, RIGHT = RNG.integers(0, 3, 400), RNG.random(400) < 0.9, RNG.integers(0, 2, 400)


def in_pieces(rank):
    """The first rank has nothing. Each call has its own order of names, and its own device."""
    samples.REDUCE_AT = 500
    tally, rng = tt.Tally(sinks=[]), np.random.default_rng(rank)
    for number, rows in enumerate(np.array_split(np.arange(400), 80)):
        if 1 + number % 2 == rank:
            order, put = rng.permutation(4), rng.choice([on_cpu, on_cuda])
            names, ids = NAMES[order].tolist(), np.argsort(order)[LANGUAGES[rows]]
            given = {"by": rng.choice([put, list])(ids), "mask": put(KEPT[rows])}
            logits, targets, right = (put(column[rows]) for column in (LOGITS, TARGETS, RIGHT))
            with never_waiting():
                tally.classify("x", logits, targets, top_k=2, groups=names, **given)
                tally.score("plain", right, labels=names, **given)
                tally.score("named", right, ids=rows // 40, k=1, labels=names, **given)
        if number == 50:
            tally.flush(1)
    tally.flush(2)
    return tally.total()


def test_each_group_has_the_figures_of_its_own_samples():
    report, *others = on_ranks(3, in_pieces, cuda=True)
    assert others == [report] * 2
    for index, group in [(LANGUAGES, ""), (0, "/en"), (1, "/de"), (2, "/sw")]:
        own = KEPT & (index == LANGUAGES)
        logits, true = LOGITS[own & (TARGETS >= 0)], TARGETS[own & (TARGETS >= 0)]
        problems = np.flatnonzero(own) // 40
        expected = {
            f"x{group}": metrics.accuracy_score(true, logits.argmax(1)),
            f"x{group}/macro_f1": metrics.f1_score(true, logits.argmax(1), average="macro"),
            f"x{group}/top2": metrics.top_k_accuracy_score(true, logits, k=2),
            f"plain{group}": RIGHT[own].mean(),
            f"plain{group}/stderr": sem(RIGHT[own]),
            f"named{group}/pass@1": np.mean([RIGHT[own][problems == p].mean() for p in range(10)]),
        }
        assert {key: report[key] for key in expected} == pytest.approx(expected, rel=1e-12)
    assert isinstance(report["x/yo"], tt.Undefined) and report["plain/yo/count"] == 0


def test_a_row_of_tokens_has_one_group_and_a_discarded_step_has_none(tally, tensor):
    for discarded in (False, True):
        with tally.phase("valid"), tally.step() as step:
            ids = tensor([[0, 1], [1, 1]]), tensor([[0, 1], [0, 1]])
            tally.classify("x", *ids, labels=["a", "b"], by=tensor([[0], [1]]), groups=["en", "de"])
            step.discard("overflow", when=tensor(discarded))
    report = tally.flush(1)
    keys = "en", "de", "de/count", "de/b/precision"
    assert [report[f"valid/x/{key}"] for key in keys] == [1, 0.5, 2, 0.5]


@pytest.mark.parametrize("stray", [-5, 1])
def test_an_id_of_no_group_is_never_counted_in_one(tally, stray):
    with pytest.raises(ValueError, match="a group id is outside 0 to 0"):
        tally.score("x", [1], by=[stray], labels=["a"])
    tally.score("x", on_cuda([1]), by=on_cuda([stray]), labels=["a"])
    tally.score("x", on_cuda([0]), by=on_cuda([0]), labels=["b"])
    with pytest.warns(tt.TallyWarning, match="a group id is outside"):
        report = tally.flush(1)
    assert report["x"] == 0.5 and isinstance(report["x/b"], tt.Undefined)


def test_the_classes_labels_do_not_name_groups(tally):
    with pytest.raises(TypeError, match="by= and groups= go together"):
        tally.classify("x", [0], [0], labels=["a", "b"], by=[0])


def test_compiled_code_takes_groups(tally, tensor):
    torch.compiler.reset()

    @torch.compile(fullgraph=True, backend="aot_eager")
    def forward(ids, by):
        tally.classify("x", ids, ids * 0, classes=2, by=by, groups=["a", "b"])
        tally.score("y", ids, by=by, labels=["a", "b"])

    forward(tensor([0, 1, 0]), tensor([0, 1, 1]))
    report = tally.flush(1)
    assert [report[key] for key in ("x/a", "x/b", "y/a", "y/b")] == [1, 0.5, 0, 0.5]

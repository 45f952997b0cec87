"""`classify` with the classes along another axis than the last, and with another ignored target."""

import numpy as np
import pytest
import torch
from sklearn import metrics

import truetally as tt

TARGETS = torch.tensor([[[0, 0], [1, 1]]])
CHANNELS_FIRST = torch.nn.functional.one_hot(TARGETS).movedim(-1, 1).float()


def test_shapes_that_fit_two_axes_are_refused_until_one_is_named(tally, tensor):
    for convert in (tensor, torch.Tensor.tolist):
        with pytest.raises(ValueError, match=r"which axis.*axis=1"):
            tally.classify("pixels", convert(CHANNELS_FIRST), convert(TARGETS))
    tally.classify("pixels", tensor(CHANNELS_FIRST), tensor(TARGETS), axis=1)
    tally.classify("last", tensor(CHANNELS_FIRST), tensor(TARGETS), axis=-1)
    tally.classify("square", tensor(torch.eye(3)), tensor([0, 1, 2]))
    report = tally.flush(1)
    assert (report["pixels"], report["pixels/count"]) == (1, 4)
    assert (report["last"], report["square"]) == (0.5, 1)


def test_a_sequence_may_come_to_be_as_long_as_there_are_classes(tally):
    for length in (4, 3):
        targets = torch.arange(2 * length).view(2, length) // 2 % 3
        tally.classify("tags", torch.nn.functional.one_hot(targets, 3), targets)
    assert tally.flush(1)["tags"] == 1


@pytest.mark.parametrize(("axis", "ignored"), [(1, 255), (0, 0), (-2, -1), (3, None)])
def test_any_axis_and_ignored_target_give_scikit_learns_figures(tally, tensor, axis, ignored):
    rng = np.random.default_rng(0)
    scores, targets = rng.normal(size=(3, 4, 6, 5)), rng.integers(5, size=(3, 4, 6))
    mask = rng.random(targets.shape) < 0.9
    if ignored is not None:
        targets[rng.random(targets.shape) < 0.2] = ignored
    given = np.moveaxis(scores, -1, axis), targets.astype(np.uint8 if ignored == 255 else int)
    options = {"top_k": 2, "axis": axis, "ignore_index": ignored}
    tally.classify("a", *map(tensor, given), mask=tensor(mask), **options)
    tally.classify("a", [], [], **options)
    report, kept = tally.flush(1), mask & (targets != ignored)
    scores, targets = scores[kept], targets[kept]
    expected = {
        "a": metrics.accuracy_score(targets, scores.argmax(-1)),
        "a/count": len(targets),
        "a/macro_f1": metrics.f1_score(targets, scores.argmax(-1), average="macro"),
        "a/top2": metrics.top_k_accuracy_score(targets, scores, labels=range(5)),
    }
    assert {key: report[key] for key in expected} == pytest.approx(expected)


@pytest.mark.parametrize(
    ("predictions", "targets", "options", "message"),
    [
        (np.ones((2, 3, 4, 5)), np.zeros((2, 4, 5)), {}, "axis=1"),
        (np.ones((2, 3, 4)), np.zeros((2, 4)), {"axis": 2}, "along axis 2"),
        (np.ones((2, 3)), [0, 0], {"axis": 2}, "no axis 2"),
        ([0, 1], [0, 1], {"axis": 0, "classes": 2}, "ids take no axis"),
        (np.ones((2, 3)), [0, 0], {"axis": 1.0}, "whole numbers"),
        (np.ones((2, 3)), [0, -100], {"ignore_index": 255}, "outside the classes"),
        (np.ones((2, 3)), [0, 0.5], {"ignore_index": -1}, "outside the classes"),
    ],
)
def test_misuse_is_named(tally, predictions, targets, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        tally.classify("a", predictions, targets, **options)


def test_the_axis_is_the_same_in_a_compiled_graph():
    tally = tt.Tally(sinks=[])

    @torch.compile(fullgraph=True, backend="aot_eager")
    def evaluate(scores, targets, axis):
        tally.classify("pixels", scores, targets, axis=axis, ignore_index=0)

    with pytest.raises(ValueError, match="which axis"):
        evaluate(CHANNELS_FIRST, TARGETS, None)
    evaluate(CHANNELS_FIRST, TARGETS, 1)
    report = tally.flush(1)
    assert (report["pixels"], report["pixels/count"]) == (1, 2)

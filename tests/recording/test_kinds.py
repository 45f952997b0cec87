"""A user's own kind, declared over the reductions, and labels that are many or that change."""

import random
from collections import Counter

import numpy as np
import pytest
import torch
from devices import device_bytes, on_cuda, transfers

import truetally as tt
from truetally.states.reductions import EXTREMA, HISTOGRAM, SUMS, Batch


class Hits(tt.Kind, kind="test.hits"):
    settings = ("threshold",)

    hits: int = 0
    seen: int = 0
    threshold: float = 0.5

    @classmethod
    def observe(cls, scores, targets, threshold=0.5):
        return [Batch(SUMS, (scores > threshold) == (targets == 1), mask=targets != -100)]

    @classmethod
    def from_cells(cls, cells, threshold=0.5):
        return cls(cells.total, cells.count, threshold)

    def read(self):
        return {"value": self.hits / self.seen, "seen": self.seen}


class Classes(tt.Kind, kind="test.classes"):
    counts: dict = None
    totals: tuple = ()
    widest: float = 0

    @classmethod
    def observe(cls, ids, scores):
        by_class = Batch(SUMS, scores, by=ids, groups=3)
        return [Batch(HISTOGRAM, ids, bins=3), by_class, Batch(EXTREMA, abs(scores))]

    @classmethod
    def from_cells(cls, ids, by_class, magnitudes):
        return cls(ids.histogram, tuple(cells.total for cells in by_class), magnitudes.max)

    def read(self):
        return {"value": self.widest}


def test_a_kind_of_ones_own_records_without_waiting_and_takes_every_option(tally, tensor):
    scores, targets = tensor([0.9, 0.6, 0.1, 0.8, 0.3]), tensor([1, 0, 0, -100, 1])
    before = transfers()
    for discarded in (False, True, False):
        with tally.step() as step:
            groups = {"by": tensor([0, 0, 1, 1, 1]), "labels": ["a", "b"]}
            tally.record("x", Hits, scores.requires_grad_(), targets, threshold=0.7, **groups)
            tally.record("masked", Hits, scores, targets, mask=scores > 0.2)
            step.discard("overflow", when=tensor(discarded))
    assert transfers() == before
    report = tally.flush(1)
    assert report.states["x"] == Hits(6, 8, 0.7) and report.states["masked"] == Hits(2, 6)
    assert (report["x/a"], report["x/b"]) == (1.0, 0.5)


def test_a_kind_may_ask_for_several_reductions(tally, tensor):
    tally.record("x", Classes, tensor([2, 0, 2]), tensor([1.0, -4.0, 2.0]))
    assert tally.flush(1).states["x"] == Classes({0: 1, 2: 2}, (-4.0, 0, 3.0), 4.0)


def test_an_id_out_of_range_raises_on_the_host_and_is_undefined_from_a_device(tally):
    with pytest.raises(ValueError, match=r"test\.classes\('x'\): a value is outside 0 to 2"):
        tally.record("x", Classes, [3], [1.0])
    tally.record("x", Classes, on_cuda([-1]), on_cuda([1.0]))
    with pytest.warns(tt.TallyWarning, match="outside 0 to 2"):
        assert isinstance(tally.flush(1)["x"], tt.Undefined)


def test_a_kind_of_ones_own_records_inside_a_compiled_graph(tally):
    @torch.compile(fullgraph=True, backend="aot_eager")
    def forward(scores, targets):
        tally.record("x", Hits, scores, targets, threshold=0.25)

    forward(torch.tensor([0.3, 0.2]), torch.tensor([1, 1]))
    assert tally.flush(1).states["x"] == Hits(1, 2, 0.25)


@pytest.mark.parametrize("kind", [tt.states.Timer, Hits(), tt.Kind, "mean"])
def test_only_a_named_kind_can_be_recorded(tally, kind):
    with pytest.raises(TypeError, match=r"tt\.Kind"):
        tally.record("x", kind, 1.0)


def test_a_set_of_labels_is_refused(tally):
    with pytest.raises(TypeError, match="a set has no order"):
        tally.sum("x", [1], by=[0], labels={"a", "b"})


def test_labels_that_differ_on_each_call_are_right_and_take_bounded_memory(tally, tensor):
    rng, expected, before = random.Random(0), Counter(), device_bytes()
    for call in range(400):
        labels = rng.sample(range(40), rng.randint(1, 6))
        ids = [rng.randrange(len(labels)) for _ in range(5)]
        tally.sum("x", tensor([call] * 5), by=tensor(ids), labels=labels)
        expected.update({f"x/{label}": call * ids.count(i) for i, label in enumerate(labels)})
    assert device_bytes() - before < 200_000 and len(tally._scopes.observations.window.pending) < 2
    assert tally.flush(1).to_dict() == {"x": expected.total(), **expected}
    tally.sum("x", tensor([3]), by=tensor([0]), labels=[7, 8])
    assert tally.flush(2).to_dict() == {"x": 3, "x/7": 3, "x/8": 0}


def test_a_thousand_labels_get_their_own_figures(tally, tensor):
    rng = np.random.default_rng(0)
    values, ids = rng.random(20_000), rng.integers(1000, size=20_000)
    tally.loss("x", tensor(values), by=tensor(ids), labels=range(1000))
    report = tally.flush(1)
    expected = [values[ids == label].mean() for label in range(1000)]
    assert [report[f"x/{label}"] for label in range(1000)] == pytest.approx(expected, rel=1e-12)


def test_a_distribution_in_steps_that_a_device_judges_takes_bounded_memory(tally):
    def train(steps):
        for index in range(steps):
            with tally.step() as step:
                tally.distribution("x", on_cuda([1.0, 2.0 + 100 * (index % 2)]))
                step.discard("overflow", when=on_cuda(index % 2 == 1))
        return device_bytes()

    assert -train(2) + train(40) < 1000
    report = tally.flush(1)
    assert (report["x/count"], report["x/p99"], report["steps/discarded"]) == (42, 2.0, 21)

"""Calls that hold no observation change no figure, and a state that raises harms no other key."""

import dataclasses
import math
import random
import warnings

import numpy as np
import pytest
import torch
from ranks import on_ranks

import truetally as tt
from truetally.recording.deferred import Deferred
from truetally.sinks.histograms import histogram_of
from truetally.states import Distribution, Mean
from truetally.testing import check_laws

# Each takes the values, their class ids, the weights and the mask.
CALLS = {
    "mean": lambda t, v, c, w, m: t.mean("mean", v, w, mask=m),
    "total": lambda t, v, c, w, m: t.mean("total", total=v, weight=w, mask=m),
    "loss": lambda t, v, c, w, m: t.loss("loss", v, w, mask=m, by=c, labels=["a", "b"]),
    "sum": lambda t, v, c, w, m: t.sum("sum", v, mask=m),
    "min": lambda t, v, c, w, m: t.min("min", v, mask=m),
    "max": lambda t, v, c, w, m: t.max("max", v, mask=m),
    "rate": lambda t, v, c, w, m: t.rate("rate", v, mask=m),
    "flops": lambda t, v, c, w, m: t.flops(v if m is None else v[:0], peak=8.0),
    "distribution": lambda t, v, c, w, m: t.distribution("distribution", v, mask=m),
    "classify": lambda t, v, c, w, m: t.classify("classify", c * (v > 2), c, classes=2, mask=m),
    "auroc": lambda t, v, c, w, m: t.auroc("auroc", v, c, mask=m),
    "worst": lambda t, v, c, w, m: t.worst("worst", v, ids=c, k=2, mask=m),
    "score": lambda t, v, c, w, m: t.score("score", v, mask=m),
    "problems": lambda t, v, c, w, m: t.score("problems", v, ids=c, k=1, mask=m),
}
WEIGHTED = ("mean", "total", "loss")


def record_nothing(tally, rng, convert):
    for name, call in CALLS.items():
        how = rng.choice(["empty", "masked", *["weightless"] * (name in WEIGHTED)])
        size = 0 if how == "empty" else rng.randint(1, 3)
        values = np.array(rng.choices([1.0, math.nan, math.inf], k=size))
        weights = np.full(size, how != "weightless", rng.choice([float, int]))
        mask = convert(np.zeros(size, bool)) if how == "masked" else None
        call(tally, convert(values), convert(np.ones(size, int)), convert(weights), mask)


def record_something(tally, rng, convert):
    values = np.array([rng.randint(0, 20) / 4 for _ in range(4)])
    for call in CALLS.values():
        call(tally, *map(convert, (values, np.array([0, 1, 1, 0]), np.array([1, 2, 3, 4]))), None)


def run(seed, convert, folder=None, *, rank=0, world_size=1, padded=True):
    """Record the seed's data, if it has any, among calls that hold none."""
    data, rng = random.Random(seed), random.Random(seed)
    tally = tt.Tally(folder, sinks=[], clock=lambda: 0.0, distributed=padded)
    for step in range(6):
        if padded:
            record_nothing(tally, random.Random(seed + 100 * step + rank), convert)
        if step % 3 == seed % 4:
            own = random.Random(data.random())
            if step % world_size == rank:
                record_something(tally, own, convert)
        match rng.randrange(3):
            case 0:
                tally.flush(step)
            case 1:
                tally.share()
                tally.load_state_dict(tally.state_dict())
    tally.flush(6)
    tally.close()
    return tally.total()


def assert_only_the_data_counts(total, seed):
    if seed % 4 == 3:
        for name in CALLS:
            counts = name in ("sum", "rate", "flops")
            assert total[name] == 0 if counts else isinstance(total[name], tt.Undefined), name
        assert not any(isinstance(state, tt.states.Invalid) for state in total.states.values())
    else:
        assert total.to_dict() == pytest.approx(run(seed, np.asarray, padded=False).to_dict())


@pytest.mark.parametrize("seed", range(8))
def test_calls_that_hold_nothing_change_nothing(tensor, tmp_path, seed):
    total = run(seed, tensor, tmp_path)
    assert_only_the_data_counts(total, seed)
    assert tt.read(tmp_path).total().to_dict() == pytest.approx(total.to_dict())


def test_ranks_that_hold_nothing_change_nothing():
    def every_seed(rank):
        return [run(seed, torch.tensor, rank=rank, world_size=2) for seed in range(8)]

    for seed, (first, second) in enumerate(zip(*on_ranks(2, every_seed), strict=True)):
        assert first == second
        assert_only_the_data_counts(first, seed)


def test_the_states_of_nothing_obey_the_laws(tally, tensor):
    rng, reports = random.Random(0), []
    for record in (record_nothing, record_nothing, record_something):
        record(tally, rng, tensor)
        tally.norm("norm", tensor([3.0] if record is record_something else []))
        reports.append(tally.flush(1))
    for name in reports[0].states:
        check_laws([report.states[name] for report in reports])


def test_a_kind_built_on_mean_keeps_its_own_fields_when_merged():
    class Tagged(Mean, kind="test.tagged"):
        tags: dict = dataclasses.field(default_factory=dict)

    assert (Tagged(1.0, 1) + Tagged(2.0, 1)) == Tagged(3.0, 2)


class Faulty(tt.Kind, kind="test.faulty"):
    where: str = ""

    @classmethod
    def observe(cls, values, where):
        return Mean.observe(values)

    @classmethod
    def from_cells(cls, cells, where):
        return cls(where)

    def fail(self, where):
        if self.where == where:
            raise KeyError(where)
        return self

    def merge(self, other):
        return None if self.where == "merge's result" else self.fail("merge")

    def read(self):
        return None if self.where == "read's result" else {"value": len(self.fail("read").where)}

    def read_timed(self, elapsed):
        return {"timed": len(self.fail("read_timed").where)}

    def discarded(self):
        return self.fail("discarded")

    def empty(self):
        return self.fail("empty")


class Unsettled(Deferred):
    kind = "test.faulty"

    def tensors(self):
        return []

    def then(self, later):
        return self

    def settle(self, arrays):
        raise KeyError("settle")


FAULTS = ["merge", "merge's result", "read", "read's result", "read_timed", "discarded", "empty"]


def spoil(tally, convert=np.asarray):
    for discard in (False, True, False):
        with tally.step() as step:
            for where in FAULTS:
                if where.startswith("merge"):  # a device would merge the cells, not the states
                    tally.add(where, Faulty(where))
                else:
                    tally.record(where, Faulty, convert([1.0]), where=where)
            tally.add("settle", Unsettled())
            tally.add("fields", Distribution(1.0, 1, low=1.0, high="high", histogram=3))
            tally.sum("sound", 1)
            step.discard("overflow", when=convert(discard))


def assert_only_those_are_spoiled(report, sound):
    for key in (*FAULTS, "settle", "fields"):
        assert isinstance(report[key], tt.Undefined), key
    assert (report["sound"], report["steps/discarded"]) == (sound, sound // 2)


@pytest.mark.filterwarnings("ignore::truetally.TallyWarning")
def test_a_state_that_raises_spoils_only_its_own_key(tensor, tmp_path, capsys):
    with tt.Tally(tmp_path) as tally:
        for step in (1, 2):
            spoil(tally, tensor)
            assert_only_those_are_spoiled(tally.peek(), 2)
            tally.load_state_dict(tally.state_dict())
            assert_only_those_are_spoiled(tally.flush(step), 2)
        spoil(tally, tensor)
    for total in (tally.total(), tt.read(tmp_path).total()):
        assert_only_those_are_spoiled(total, 6)
    assert capsys.readouterr().out.count("sound       2") == 3


def test_a_state_that_raises_on_one_rank_spoils_only_its_own_key():
    def one_rank(rank):
        warnings.simplefilter("ignore", tt.TallyWarning)
        tally = tt.Tally(sinks=[])
        if rank:
            spoil(tally)
        return tally.flush(1)

    for report in on_ranks(2, one_rank):
        assert_only_those_are_spoiled(report, 2)


def test_a_damaged_histogram_holds_up_no_service():
    assert histogram_of("d", Distribution(1.0, 1, low=1.0, high="high", histogram=3)) is None

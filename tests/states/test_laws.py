"""Every built-in kind obeys the laws, and the check catches kinds that do not."""

import math

import pytest

import truetally as tt
from truetally.states import Elapsed, Steps, Timer
from truetally.testing import check_laws

WINDOWS = [[1.5, -2.0], [7, 2**70], [0.1, math.nan], [math.inf], [3.0]]


@pytest.mark.parametrize(
    "call", ["mean", "loss", "sum", "rate", "min", "max", "last", "norm", "distribution", "flops"]
)
def test_recorded_kinds(call):
    tally, states = tt.Tally(sinks=[]), []
    for values in WINDOWS:
        for value in values:
            if call == "flops":
                tally.flops(value, peak=10.0)
            else:
                getattr(tally, call)(call, value, *([2] if call == "loss" else []))
        states.append(tally.flush(1).states[call])
    check_laws(states, commutative=call != "last")


def test_worst():
    tally, states = tt.Tally(sinks=[]), []
    for values in [*WINDOWS, [math.nan, 7]]:
        for value, name in zip(values, [len(states), "a"], strict=False):
            tally.worst("worst", value, ids=name, k=3)
        states.append(tally.flush(1).states["worst"])
    check_laws(states)


def test_kinds_tied_to_time():
    check_laws([Steps(3, {"a": ((0, 2),)}), Steps(5, {"a": ((1, 3),), "b": ((4, 5),)}), Steps(1)])
    check_laws([Timer({0: (1.0, 2)}), Timer({0: (2.0, 1), 1: (0.5, 1)}), Timer({2: (9.0, 3)})])
    check_laws([Elapsed(2.0, {"": 2.0}), Elapsed(3.0, {"": 1.0, "valid": 2.0})])


class MeanOfMeans(tt.State, kind="test.mean_of_means"):
    mean: float | None = None

    def merge(self, other):
        means = [state.mean for state in (self, other) if state.mean is not None]
        return MeanOfMeans(sum(means) / len(means) if means else None)

    def read(self):
        return {"value": self.mean or 0.0}


class Largest(tt.State, kind="test.largest"):
    value: float = 0

    def merge(self, other):
        return Largest(max(self.value, other.value))

    def read(self):
        return {"value": self.value}


@pytest.mark.parametrize(
    ("examples", "law"),
    [
        ([MeanOfMeans(1.0), MeanOfMeans(2.0)], "associative"),
        ([Largest(-1), Largest(2)], "empty state"),
        ([tt.states.Last(1, 1), tt.states.Last(2, 2)], "commutative"),
    ],
)
def test_a_broken_law_is_named(examples, law):
    with pytest.raises(AssertionError, match=law):
        check_laws(examples)

"""A user's own kind goes wherever the built-in ones go."""

import json
from dataclasses import dataclass, field

import numpy as np
import pytest
import torch
from ranks import on_ranks

import truetally as tt
from truetally.states import codec


class Confusion(tt.State, kind="test.confusion"):
    settings = ("threshold",)

    right: int = 0
    seen: int = 0
    by_class: dict = field(default_factory=dict)
    threshold: float = 0.5

    def read(self):
        return {"value": self.right / self.seen, "classes": np.int64(len(self.by_class))}


def test_fields_add_and_settings_must_agree():
    merged = sum([Confusion(1, 2, {"a": (1, 2)}), Confusion(0, 3, {"a": (1, 1), "b": (0, 1)})])
    assert merged == Confusion(1, 5, {"a": (2, 3), "b": (0, 1)}) == merged + merged.empty()
    with pytest.raises(ValueError, match=r"threshold=0\.5 and threshold=0\.9"):
        merged + Confusion(threshold=0.9)
    with pytest.raises(TypeError, match="Confusion with Bleu"):
        merged + tt.text.bleu([], [])


def test_it_may_be_written_as_a_plain_dataclass():
    @dataclass(frozen=True)
    class Longest(tt.State):
        kind = "test.longest"
        length: int = 0

        def __add__(self, other):
            return Longest(max(self.length, other.length))

        def read(self):
            return {"value": self.length}

    tally = tt.Tally(sinks=[])
    for length in (3, 9, 4):
        tally.add("longest", Longest(length))
    assert tally.flush(1)["longest"] == 9


def test_it_crosses_ranks(tmp_path):
    def record(rank):
        empty = field(default_factory=dict)

        class Votes(tt.State, kind="test.votes"):
            votes: dict = empty

            def read(self):
                return dict(self.votes)

        tally = tt.Tally(tmp_path, sinks=[])
        tally.add("poll", Votes({"yes": np.int64(1), f"only{rank}": 2**80}))
        return tally.flush(1).to_dict()

    expected = {"poll/yes": 2, "poll/only0": 2**80, "poll/only1": 2**80}
    assert on_ranks(2, record) == [expected] * 2
    # This process lacks the class: the logged figures are there, and a merge says what it needs.
    run = tt.read(tmp_path)
    assert run[0].to_dict() == expected
    assert "import the module" in run.total()["poll"].reason


def test_awkward_fields_survive_strict_json():
    state = Confusion(10**5000, 0.0, {(1, "a"): (float("nan"), -float("inf"), None)})
    text = json.dumps(codec.encode(state), allow_nan=False)
    decoded = codec.decode(json.loads(text))
    assert (decoded == state) is True and type(decoded.seen) is float


@pytest.mark.parametrize(("pick", "value"), [(np.maximum, 9), (lambda a, b: {a, b}, None)])
@pytest.mark.filterwarnings("ignore:.*holds a set")
def test_whatever_a_merge_returns_the_log_goes_on(tmp_path, pick, value):
    class Peak(tt.State, kind="test.peak"):
        high: int = 0

        def merge(self, other):
            return Peak(pick(self.high, other.high))

        def read(self):
            return {"value": self.high}

    tally = tt.Tally(tmp_path, sinks=[])
    for step in (1, 2):
        tally.add("peak", Peak(3))
        tally.add("peak", Peak(9))
        tally.sum("n", 1)
        tally.flush(step)
    tally.load_state_dict(tally.state_dict())
    assert tally.total().to_dict() == tt.read(tmp_path).total().to_dict() == {"peak": value, "n": 2}


def test_a_read_that_raises_is_undefined():
    tally = tt.Tally(sinks=[])
    tally.add("accuracy", Confusion())
    assert "ZeroDivisionError" in tally.flush(1)["accuracy"].reason


def test_fields_that_cannot_travel_are_refused_at_the_call():
    with pytest.raises(TypeError, match=r"Confusion\.right holds a Tensor"):
        tt.Tally(sinks=[]).add("accuracy", Confusion(torch.tensor(1)))


def test_a_kind_needs_a_name_of_its_own():
    with pytest.raises(ValueError, match="'mean' belongs to"):

        class Impostor(tt.State, kind="mean"):
            pass

    with pytest.raises(TypeError, match="give the field another"):

        class Shadows(tt.State, kind="test.shadows"):
            settings: int = 0

    class Nameless(Confusion):
        pass

    with pytest.raises(TypeError, match="name the kind"):
        tt.Tally(sinks=[]).add("x", Nameless())

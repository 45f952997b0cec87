"""Ten times the data takes about ten times the work, which is counted and not timed."""

import difflib
import math
import sys

import pytest

import truetally as tt
from truetally.recording.groups import Groups
from truetally.states import Loss, Score, Steps


@pytest.fixture
def work(monkeypatch):
    """Returns how many entries the merges of a function's Tally have gone through."""
    entries = []

    def count(cls, method, size):
        original = getattr(cls, method)

        def counted(self, other, *args, **options):
            entries.append(size(self) + size(other))
            return original(self, other, *args, **options)

        monkeypatch.setattr(cls, method, counted)

    count(Steps, "_join", lambda steps: 1 + sum(map(len, steps.discards.values())))
    count(Score, "merge", lambda score: 1 + len(score.problems))
    count(Groups, "_over", lambda part: len(getattr(part, "labels", part)))

    def of(function, *args):
        entries.clear()
        function(*args)
        return sum(entries)

    return of


@pytest.mark.parametrize("flush_every", [10**9, 20])
def test_discarded_steps(work, flush_every):
    def train(steps):
        tally = tt.Tally(sinks=[])
        for index in range(steps):
            with tally.step() as step:
                tally.sum("n", 1)
                step.discard("overflow", when=index % 4 == 0)
            if index % flush_every == 0:
                tally.flush(index)
        tally.flush(steps)
        spans = tuple((index, index + 1) for index in range(0, steps, 4))
        assert tally.total().states["steps"] == Steps(steps, {"overflow": spans})
        assert tally.total()["n"] == steps * 3 // 4

    assert work(train, 10_000) < 15 * work(train, 1000)


def test_new_problems_in_every_window(work, tmp_path):
    def evaluate(windows):
        with tt.Tally(tmp_path / str(windows), sinks=[]) as tally:
            for step in range(windows):
                ids = [-1, *range(40 * step, 40 * step + 40)]
                tally.score("s", [n % 2 for n in ids], ids=ids)
                tally.flush(step)
                if step == 7:
                    tally.load_state_dict(tally.state_dict())
        expected = {-1: (windows, windows)} | {n: (1, n % 2) for n in range(40 * windows)}
        for total in (tally.total(), tt.read(tmp_path / str(windows)).total()):
            assert total.states["s"].problems == expected and total["s/count"] == 41 * windows

    assert work(evaluate, 300) < 20 * work(evaluate, 30)


def test_new_labels_in_every_call(work, tensor):
    def record(calls):
        tally = tt.Tally(sinks=[])
        for call in range(calls):
            tally.sum("n", tensor([call, 1]), by=tensor([0, 1]), labels=[f"l{call}", "all"])
        report = tally.flush(1)
        assert [report[f"n/l{call}"] for call in range(calls)] == list(range(calls))
        assert (report["n/all"], report["n"]) == (calls, math.comb(calls + 1, 2))

    assert work(record, 400) <= 20 * work(record, 40)


def test_a_step_does_not_pass_over_the_keys_of_earlier_ones(tally):
    def lines_of_a_step():
        lines = []
        sys.settrace(lambda *_: (trace := lambda *_: lines.append(1) or trace))
        try:
            with tally.step():
                tally.sum("key0", 1)
        finally:
            sys.settrace(None)
        return len(lines)

    usual = lines_of_a_step()
    for _ in range(2):
        with tally.step():
            for index in range(2000):
                tally.sum(f"key{index}", 1)
        lines_of_a_step()
        assert lines_of_a_step() < 2 * usual
    report = tally.flush(1)
    assert (report["key0"], report["key1999"], report["steps"]) == (7, 2, 7)


def test_an_absent_key_is_compared_with_few_others(monkeypatch):
    compared, original = [], difflib.SequenceMatcher.set_seq1
    monkeypatch.setattr(
        difflib.SequenceMatcher, "set_seq1", lambda *args: compared.append(1) or original(*args)
    )
    report = tt.Report({f"domain{index}/loss": Loss(6.0, 3) for index in range(2000)})
    assert "did you mean 'domain1234/loss'" in report["domain1234/los"].reason
    assert 0 < len(compared) < 200

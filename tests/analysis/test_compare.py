"""`truetally compare`, on runs whose differences are known."""

import itertools
import json
import math
import random
import statistics

import pytest

import truetally as tt
from truetally.cli import main


@pytest.fixture
def logged(tmp_path):
    """Log a run whose loss passes through `change(step, loss)`."""
    numbers = itertools.count()

    def logged(change=lambda _, loss: loss, *, steps=range(1, 41), seed=0, seconds=1, key="loss"):
        folder, rng, now = tmp_path / str(next(numbers)), random.Random(seed), [0.0]
        with tt.Tally(folder, sinks=[], clock=lambda: now[0]) as tally:
            for step in steps:
                with tally.timer("forward"):
                    now[0] += seconds
                tally.loss(key, change(step, 2 + 4 / step + rng.gauss(0, 0.02)), weight=10)
                tally.rate("tokens", 10)
                tally.flush(step)
        return folder

    return logged


@pytest.fixture
def compare(capsys):
    def compare(*words, status=0):
        assert main(["compare", *map(str, words)]) == status
        output, errors = capsys.readouterr()
        if "--json" in words:
            return json.loads(output, parse_constant=pytest.fail)
        return errors if status == 2 else output

    return compare


def test_a_faster_run_of_the_same_training_is_the_same(logged, compare):
    a, b = logged(seconds=2), logged(seconds=0.5)
    output = compare(a, b, "--tolerance=0")
    assert "do not part" in output and "B is 4.00 times as fast as A" in output
    assert compare(a, b, "--json")["speed"] == {"key": "tokens/per_s", "a": 5, "b": 20, "ratio": 4}


def test_the_first_step_and_the_last_and_best_differences(logged, compare):
    a, b = logged(), logged(lambda step, loss: loss + 0.25 * (step >= 17))
    losses = [[report["loss"] for report in tt.read(folder)] for folder in (a, b)]
    found = compare(a, b, "--json")
    assert (found["parts"]["key"], found["parts"]["step"]) == ("loss", 17)
    loss = found["keys"]["loss"]
    assert (loss["last"]["step"], loss["last"]["difference"]) == (40, pytest.approx(0.25))
    assert loss["best"]["difference"] == min(losses[1]) - min(losses[0])
    assert loss["best"]["b_step"] == 1 + losses[1].index(min(losses[1]))
    assert loss["beyond_noise"] is None and found["keys"]["tokens"]["parts_at"] is None


def test_another_seed_parts_at_once_and_stays_within_noise(logged, compare):
    a = logged()
    found = [compare(a, logged(seed=seed), "--json")["keys"]["loss"] for seed in range(1, 6)]
    assert [(loss["parts_at"], loss["beyond_noise"]) for loss in found] == [(1, False)] * 5


def test_the_settings_that_differ_are_shown_and_no_winner_is_named(compare, tmp_path):
    configs = {"a": {"lr": 0.1, "width": 8}, "b": {"lr": 0.2, "width": 8.0, "decay": 1}}
    for name, config in configs.items():
        with tt.Tally(tmp_path / name, sinks=[], config=config) as tally:
            for step in range(1, 41):
                tally.mean("loss", config["lr"] + 1 / step)
                tally.flush(step)
    output = compare(tmp_path / "a", tmp_path / "b")
    rows = [line.split() for line in output.splitlines()[4:7]]
    assert rows == [["lr", "0.1", "0.2"], ["decay", "-", "1"], []]
    assert "noise" not in output and "One run of each cannot show" in output
    settings = tt.analysis.compare(tmp_path / "a", str(tmp_path / "b")).settings
    assert settings == {"lr": (0.1, 0.2), "decay": (None, 1)}


def test_the_gate_holds_at_every_step_and_not_only_the_last(logged, compare):
    a, b = logged(), logged(lambda step, loss: loss * (1.000002 if step == 9 else 1))
    compare(a, b)
    compare(a, b, "--tolerance=1e-4")
    output = compare(a, b, "--tolerance=1e-6", status=1)
    first, second = (word for word in output.splitlines()[3].split() if word.startswith("2."))
    assert "at step 9" in output and first != second
    compare(a, b, "--tolerance=1e-6", "--keys", "tokens")
    compare(a, b, "--tolerance=1e-6", "--to=8")


def test_the_gate_fails_where_there_is_too_little_to_compare(logged, compare):
    a, short = logged(), logged(steps=range(1, 11))
    assert "B at step 10" in compare(a, short, "--tolerance=0.1", status=1)
    compare(a, short, "--tolerance=0.1", "--to=10")
    assert "only A has loss" in compare(a, logged(key="xent"), "--tolerance=0.1", status=1)
    assert "in common" in compare(a, logged(steps=range(50, 60)), "--tolerance=9", status=1)
    assert "in common" in compare(a, logged(steps=()), "--tolerance=9", status=1)


def test_nan_equals_only_nan_and_brings_a_finding_that_one_run_has(logged, compare):
    a, b = logged(), logged(lambda step, loss: math.nan if step >= 30 else loss)
    compare(b, b, "--tolerance=0")
    found = compare(a, b, "--json", "--tolerance=1e9", status=1)
    assert (found["parts"]["step"], found["parts"]["b"]) == (30, {"float": "nan"})
    assert found["only_findings"]["a"] == []
    assert [f["kind"] for f in found["only_findings"]["b"]] == ["nonfinite"]
    assert "Only in B, error: nonfinite at step 30" in compare(a, b)


def test_different_logging_intervals_are_pointed_out(logged, compare):
    output = compare(logged(steps=range(10, 101, 10)), logged(steps=range(25, 101, 25)))
    assert "at step 50" in output and "A logs every 10 and B every 25 steps" in output


def test_two_runs_of_one_log(compare, tmp_path):
    for loss in (1.0, 3.0):
        with tt.Tally(tmp_path, sinks=[]) as tally:
            tally.mean("loss", loss)
            tally.flush(1)
    assert compare(tmp_path, tmp_path, "--run=0", "--run=1", "--json")["parts"]["difference"] == 2


@pytest.mark.parametrize(
    ("flag", "message"),
    [("--tolerance=nan", "tolerance"), ("--keys=los", "matches los"), ("--run=x", "no run named")],
)
def test_bad_flags_are_refused(logged, compare, flag, message):
    a = logged()
    assert message in compare(a, a, flag, status=2)


def test_scores_are_paired_on_the_problems_that_both_runs_have(compare, tmp_path):
    rng = random.Random(0)
    a = {n: rng.random() for n in range(60)}
    b = {n: a.get(n, 0) + rng.gauss(0.02, 0.01) for n in range(20, 70)}
    for name, scores in {"a": a, "b": b}.items():
        with tt.Tally(tmp_path / name, sinks=[]) as tally:
            tally.score("valid/math", list(scores.values()), ids=list(scores))
            tally.flush(5)
    gaps = [b[n] - a[n] for n in range(20, 60)]
    assert compare(tmp_path / "a", tmp_path / "b", "--json")["paired"]["valid/math"] == {
        "a_step": 5,
        "b_step": 5,
        "difference": pytest.approx(statistics.mean(gaps)),
        "stderr": pytest.approx(statistics.stdev(gaps) / math.sqrt(40)),
        "problems": 40,
        "beyond_noise": True,
    }
    assert f"+{statistics.mean(gaps):#.4g}" in compare(tmp_path / "a", tmp_path / "b")

"""Time, phases, totals and derived values, on one rank."""

import math

import pytest

import truetally as tt


def test_a_clock_that_stands_still_gives_a_count_and_no_speed(tally):
    tally.rate("tokens", 10)
    report = tally.flush(1)
    assert report["tokens"] == 10
    assert isinstance(report["tokens/per_s"], tt.Undefined)


def test_validation_time_is_left_out_of_training_speed(tally, clock):
    tally.rate("tokens", 1000)
    clock.now = 10
    with tally.phase("valid"):
        tally.rate("tokens", 60)
        clock.now = 40
    report = tally.flush(1)
    assert (report["tokens/per_s"], report["tokens/per_wall_s"], report.seconds) == (100, 25, 40)
    assert report["valid/tokens/per_s"] == 2
    assert (report["wall_share"], report["wall_share/valid"]) == (0.25, 0.75)


def test_a_flush_inside_a_phase_splits_its_time(tally, clock):
    with tally.phase("valid"):
        with tally.phase("wiki"):
            tally.rate("n", 6)
            clock.now = 2
            assert tally.flush(1)["valid/wiki/n/per_s"] == 3
            tally.rate("n", 6)
            clock.now = 6
        clock.now = 100
    assert tally.flush(2)["valid/wiki/n/per_s"] == 1.5
    assert tally.total()["valid/wiki/n/per_s"] == 2


def test_an_exception_leaves_the_phase(tally):
    with pytest.raises(KeyError), tally.phase("valid"):
        raise KeyError
    tally.sum("n", 1)
    assert "n" in tally.flush(1)


def test_peek_consumes_nothing(tally, clock, tensor):
    tally.rate("n", tensor(4))
    clock.now = 1
    assert tally.peek()["n/per_s"] == tally.peek()["n/per_s"] == 4
    tally.rate("n", 2)
    clock.now = 2
    assert tally.flush(1)["n/per_s"] == 3
    assert len(tally.peek()) == 0


def test_named_totals_start_at_their_reset(tally):
    for step in (1, 2, 3):
        if step == 2:
            tally.reset("epoch")
        tally.sum("n", step)
        tally.last("lr", 1 / step)
        tally.flush(step)
    tally.sum("n", 100)
    assert tally.total().to_dict() == {"n": 6, "lr": 1 / 3}
    assert (tally.total("epoch")["n"], tally.total("epoch").step) == (5, 3)


def test_derived_values_are_computed_for_every_report(tally):
    tally.derive("share", lambda report: report["hits"] / report["tries"])
    tally.derive("percent", lambda report: 100 * report["share"])
    for step, (hits, tries) in enumerate([(1, 1), (0, 3)]):
        tally.sum("hits", hits)
        tally.sum("tries", tries)
        assert tally.peek()["share"] == tally.flush(step)["share"] == hits / tries
    assert tally.total()["percent"] == 25


@pytest.mark.parametrize(
    ("formula", "reason"),
    [
        (lambda r: 1 / r["zero"], "ZeroDivisionError"),
        (lambda r: max(0.0, r["empty"]), "weight above 0"),
        (lambda r: r["absent"] + 1, "no key 'absent'"),
        (lambda r: "text", "expected a number"),
    ],
)
def test_a_derived_value_that_fails_is_undefined(tally, formula, reason):
    tally.derive("x", formula)
    tally.sum("zero", 0)
    tally.mean("empty", math.nan, 0)
    assert reason in tally.flush(1)["x"].reason


def test_formulas_may_ask_for_the_total(tally):
    for name in "ab":
        tally.derive(name, lambda _: tally.total()["n"])
    for step in (1, 2):
        tally.sum("n", 1)
        assert tally.flush(step)["b"] == step


def test_closing_one_process_logs_what_is_pending(tmp_path):
    with pytest.raises(KeyboardInterrupt), tt.Tally(tmp_path, sinks=[]) as tally:
        tally.sum("n", 1)
        tally.flush(5)
        tally.sum("n", 2)
        raise KeyboardInterrupt
    assert [(report.step, report["n"]) for report in tt.read(tmp_path)] == [(5, 1), (5, 2)]


def test_a_failing_sink_warns_once_and_harms_nothing(tmp_path):
    class Broken:
        def write(self, report):
            raise OSError("the service is down")

    class Collects(list):
        write = list.append

    collected = Collects()
    tally = tt.Tally(tmp_path, sinks=[Broken(), collected])
    with pytest.warns(tt.TallyWarning, match="Broken failed.*service is down"):
        tally.flush(1)
    tally.flush(2)
    assert [r.step for r in collected] == [r.step for r in tt.read(tmp_path)] == [1, 2]

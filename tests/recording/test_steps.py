"""Discarded steps and paused blocks."""

import math

import pytest

import truetally as tt


def record(tally, value):
    tally.loss("loss", value, weight=2)
    tally.sum("sum", value)
    tally.max("max", value)
    tally.norm("norm", [value])
    tally.distribution("distribution", value)
    tally.add("bleu", tt.text.bleu(["a"], ["a"]))
    tally.rate("tokens", 10)
    tally.last("last", value)
    with tally.timer("forward"):
        pass


@pytest.mark.parametrize("on_device", ["value", "condition", "both"])
def test_a_discarded_step_keeps_only_work_done_and_non_finite_counts(tally, tensor, on_device):
    for value in (3.0, math.inf, 100.0):
        with tally.step() as step:
            record(tally, value if on_device == "condition" else tensor(value))
            step.discard("overflow", when=value > 3 if on_device == "value" else tensor(value > 3))
    report = tally.flush(3)
    for key in ("loss", "sum", "max", "norm", "distribution"):
        assert (report[key], report[f"{key}/nonfinite"]) == (3.0, 1)
    assert (report["bleu/sys_len"], report["tokens"], report["last"]) == (1, 30, 100.0)
    assert report.states["forward"].ranks[0][1] == 3
    assert (report["steps"], report["steps/discarded"]) == (3, 2)


def test_an_exception_discards_the_step_and_goes_on_its_way(tally):
    with pytest.raises(MemoryError), tally.step():
        tally.sum("n", 1)
        raise MemoryError
    with tally.step():
        tally.sum("n", 10)
    report = tally.flush(2)
    assert (report["n"], report["steps/discarded/exception"]) == (10, 1)


def test_discards_add_up_over_a_long_window_and_over_windows(tally, tensor):
    for index in range(2500):
        with tally.step() as step:
            tally.sum("n", 1)
            step.discard("overflow", when=tensor(index % 10 == 0))
            step.discard("too long", when=index % 4 == 0)
        if index in (5, 6):
            tally.flush(index)
    tally.flush(2500)
    total = tally.total()
    assert (total["steps/discarded/overflow"], total["steps/discarded/too long"]) == (250, 625)
    assert (total["steps/discarded"], total["n"]) == (750, 1750)


def test_a_paused_block_records_nothing(tally):
    with tally.step():
        record(tally, 1.0)
    expected = tally.flush(1)
    with tally.step():
        with tally.paused(), tally.phase("dummy"), tally.paused(False):
            record(tally, math.nan)
        with tally.paused():
            record(tally, math.nan)
        with tally.paused(False):
            record(tally, 1.0)
    assert tally.flush(2) == expected


@pytest.mark.parametrize("call", [lambda t: t.flush(1), tt.Tally.share, tt.Tally.state_dict])
def test_flushing_or_saving_inside_a_step_warns_and_loses_nothing(tally, call):
    with tally.step():
        tally.sum("n", 1)
        with pytest.warns(tt.TallyWarning, match="still open"):
            call(tally)
    assert tally.flush(2)["n"] == 1


def test_steps_neither_nest_nor_reopen(tally):
    with tally.step() as step, pytest.raises(RuntimeError, match="do not nest"):
        tally.step().__enter__()
    with pytest.raises(RuntimeError, match="has ended"):
        step.discard("late")

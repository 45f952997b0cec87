"""A signal's handler may run after any call that a flush makes, and save the Tally or raise."""

import contextlib
import itertools
import sys

import pytest
from devices import on_cuda

import truetally as tt


class Interrupted(BaseException):
    pass


def filled():
    tally = tt.Tally(sinks=[])
    tally.sum("numbers", 1)
    tally.sum("array", [1])
    tally.sum("host", [1], by=[0], labels=["a"])
    with tally.step() as step:
        tally.sum("undecided", 1)
        step.discard("overflow", when=on_cuda(False))
    tally.sum("device", on_cuda(1))
    return tally


@pytest.mark.parametrize("raises", [True, False])
@pytest.mark.parametrize("read", [tt.Tally.peek, lambda tally: tally.flush_async(1).result()])
def test_no_observation_is_lost_or_counted_twice(read, raises):
    def is_ours(frame):
        file = frame.f_code.co_filename
        return any(f"truetally/{part}" in file for part in OURS)

    for moment in itertools.count():
        tally, seen = filled(), itertools.count()

        def handler(frame, event, _, moment=moment, tally=tally, seen=seen):
            if event in ("call", "c_return") and is_ours(frame) and next(seen) == moment:
                if raises:
                    raise Interrupted
                tally.state_dict()

        sys.setprofile(handler)
        try:
            read(tally)
        except Interrupted:
            pass
        finally:
            sys.setprofile(None)
        tally.flush(2)
        total = tally.total()
        keys = ["numbers", "array", "host", "host/a", "undecided", "steps", "device"]
        assert [total[key] for key in keys] == [1] * len(keys), moment
        if next(seen) <= moment:
            break
    assert moment > 50


@pytest.mark.parametrize(
    "record",
    [
        lambda tally: tally.sum("x", [1], by=[0], labels=["a"]),
        lambda tally: tally.score("x", [1], ids=["a"]),
    ],
    ids=["groups", "pile"],
)
def test_a_save_in_the_middle_of_a_recording_counts_nothing_twice(record):
    for moment in itertools.count():
        tally, seen = tt.Tally(sinks=[]), itertools.count()
        record(tally)

        def handler(frame, event, _, moment=moment, tally=tally, seen=seen):
            if (
                event in ("call", "c_return")
                and "recording/" in frame.f_code.co_filename
                and next(seen) == moment
            ):
                tally.state_dict()

        sys.setprofile(handler)
        try:
            record(tally)
        finally:
            sys.setprofile(None)
        assert tally.flush(1).states["x"].total == 2, moment
        if next(seen) <= moment:
            break
    assert moment > 20


@pytest.mark.parametrize("raises", [True, False])
def test_collected_rows_count_once(raises):
    for moment in itertools.count():
        tally, seen = tt.Tally(sinks=[]), itertools.count()
        tally.collect("x", len, [1])
        tally.share()
        tally.collect("x", len, [2])

        def handler(frame, event, _, moment=moment, tally=tally, seen=seen):
            is_ours = "collecting/" in frame.f_code.co_filename
            if event in ("call", "c_return") and is_ours and next(seen) == moment:
                if raises:
                    raise Interrupted
                tally.state_dict()

        sys.setprofile(handler)
        try:
            with contextlib.suppress(Interrupted):
                tally.flush(1)
        finally:
            sys.setprofile(None)
        tally.flush(1)
        assert tally.total()["x"] == 2, moment
        if next(seen) <= moment:
            break
    assert moment > 20


OURS = ["reduce/", "recording/observations", "recording/window", "recording/devices"]

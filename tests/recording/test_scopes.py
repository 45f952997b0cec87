"""Blocks that end out of order, or that a signal cuts short."""

import contextlib
import itertools
import sys
import threading
import warnings

import pytest

import truetally as tt


def test_threads_may_leave_their_phases_in_the_order_that_they_entered(tally):
    entered, may_leave = threading.Event(), threading.Event()

    def validate():
        with tally.phase("valid"):
            entered.set()
            may_leave.wait()

    thread = threading.Thread(target=validate)
    with tally.phase("data"):
        thread.start()
        entered.wait()
    tally.sum("n", 1)
    may_leave.set()
    thread.join()
    tally.sum("n", 2)
    assert {key: state.total for key, state in tally.flush(1).states.items()} == {
        "valid/n": 1,
        "n": 2,
    }


@pytest.mark.parametrize("order", list(itertools.permutations(range(4))))
def test_generators_may_leave_their_blocks_in_any_order(tally, clock, order):
    def inside(block):
        with block:
            yield

    blocks = tally.step(), tally.phase("a"), tally.phase("b"), tally.paused()
    generators = [inside(block) for block in blocks]
    for generator in generators:
        next(generator)
    expected, still_open = {"steps": 1}, set(order)
    for index in order:
        next(generators[index], None)
        still_open.remove(index)
        tally.sum("n", 1)
        if 3 not in still_open:
            key = "a/" * (1 in still_open) + "b/" * (2 in still_open) + "n"
            expected[key] = expected.get(key, 0) + 1
    clock.now = 5.0
    report = tally.flush(1)
    assert {key: report[key] for key in report.states} == expected
    assert report["wall_share"] == 1


def test_a_thread_that_keeps_entering_a_phase_leaves_no_key_in_it(tally):
    def load():
        for _ in range(3000):
            with tally.phase("data"):
                pass

    interval, thread, count = sys.getswitchinterval(), threading.Thread(target=load), 0
    sys.setswitchinterval(1e-6)
    try:
        thread.start()
        while thread.is_alive() and count < 3000:
            tally.sum(f"n{count}", 1)
            count += 1
        thread.join()
    finally:
        sys.setswitchinterval(interval)
    tally.flush(1)
    for index in range(count):
        tally.sum(f"n{index}", 1)
    assert set(tally.flush(2).states) == {f"n{index}" for index in range(count)}


KEYS = ["number", "array", "groups/a", "pile/count", "inner/tensor", "tensor"]


def one_step(tally, tensor, discard):
    with tally.step() as step:
        tally.sum("number", 1)
        tally.sum("array", [1])
        tally.sum("groups", [1], by=[0], labels=["a"])
        tally.score("pile", [1], ids=["a"])
        with tally.phase("inner"):
            tally.sum("tensor", tensor)
        tally.sum("tensor", tensor)
        if discard is not None:
            step.discard("overflow", when=discard)


@pytest.mark.parametrize("undecided", [False, True])
@pytest.mark.parametrize("raises", [True, False], ids=["Ctrl-C", "save"])
def test_a_signal_anywhere_in_a_steps_blocks_finds_all_of_it_or_none(tensor, raises, undecided):
    value, discard = tensor(1), tensor(False) if undecided else None
    tally, outcomes = tt.Tally(sinks=[]), set()
    one_step(tally, value, discard)
    tally.flush(0)

    def in_a_block(frame):
        if not frame.f_code.co_filename.endswith(FILES):
            return False
        while frame and frame.f_code.co_name not in ("__enter__", "__exit__"):
            frame = frame.f_back
        return frame is not None

    for moment in itertools.count():
        seen, saved = itertools.count(), []

        def handler(frame, event, _, moment=moment, seen=seen, saved=saved):
            if event in ("call", "c_return") and in_a_block(frame) and next(seen) == moment:
                if raises:
                    raise KeyboardInterrupt
                saved.append(tally.peek())

        with contextlib.suppress(KeyboardInterrupt):
            sys.setprofile(handler)
            try:
                one_step(tally, value, discard)
            finally:
                sys.setprofile(None)
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            report = tally.flush(1)
        for each in (report, *saved):
            kept = each.get("steps", 0) - each.get("steps/discarded", 0)
            assert [each.get(key, 0) for key in KEYS] == [kept] * len(KEYS), moment
            outcomes.add(kept)
        assert raises or report["steps"] == 1
        if next(seen) <= moment:
            break
    assert outcomes == {0, 1} and moment > 50


FILES = "scopes.py", "observations.py", "window.py", "slab.py", "clock.py", "contextlib.py"

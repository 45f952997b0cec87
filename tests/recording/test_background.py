import threading

import pytest
import torch
import torch.distributed as dist
from devices import needs_stand_in, never_waiting, on_cuda
from ranks import on_ranks

import truetally as tt
from truetally.distributed import topology
from truetally.recording.background import QUEUE_AT_MOST


class Gate:
    """A sink that holds the flushing thread up until it is opened."""

    def __init__(self):
        self.opened, self.reached = threading.Event(), threading.Event()

    def write(self, report):
        self.reached.set()
        assert self.opened.wait(60)


@pytest.mark.parametrize("in_two_levels", [False, True])
@needs_stand_in
def test_it_runs_beside_the_trainings_own_collectives(tmp_path, in_two_levels):
    def train(rank):
        if in_two_levels:
            topology.FLAT_AT_MOST = 1
        futures = []
        with tt.Tally(tmp_path, sinks=[]) as tally:
            for step in range(1, 31):
                gradient = torch.tensor(float(step))
                dist.all_reduce(gradient)
                assert gradient == 4 * step
                with tally.step() as this:
                    tally.sum("n", on_cuda(step * rank))
                    this.discard("overflow", when=on_cuda(step == 7))
                if step % 10:
                    futures.append(tally.flush_async(step))
                else:
                    tally.flush(step)
            return [future.result().get("n") for future in futures], tally.total()["n"]

    expected = [6 * step if step != 7 else None for step in range(1, 31) if step % 10]
    assert on_ranks(4, train) == [(expected, 6 * (465 - 7))] * 4
    assert [report.step for report in tt.read(tmp_path)] == list(range(1, 31))


def test_one_ranks_background_flush_pairs_with_anothers_plain_one():
    def flush(rank):
        tally = tt.Tally(sinks=[])
        tally.sum("n", 1)
        return (tally.flush_async(1).result() if rank else tally.flush(1))["n"]

    assert on_ranks(2, flush) == [2, 2]


@needs_stand_in
def test_the_caller_reads_no_device_and_waits_only_when_the_queue_is_full():
    gate = Gate()
    tally = tt.Tally(sinks=[gate])
    futures = [tally.flush_async(0)]
    assert gate.reached.wait(60)
    with never_waiting():
        for step in range(1, QUEUE_AT_MOST):
            tally.sum("n", on_cuda(step))
            futures.append(tally.flush_async(step))
    assert not futures[-1].cancel()

    one_too_many = threading.Thread(target=tally.flush_async, args=(9,))
    one_too_many.start()
    one_too_many.join(0.2)
    assert one_too_many.is_alive()
    gate.opened.set()
    one_too_many.join()
    assert [future.result()["n"] for future in futures[1:]] == [1, 2, 3]


@pytest.mark.parametrize("call", [lambda t: t.flush(2), lambda t: t.flush_async(2), tt.Tally.close])
def test_an_error_surfaces_though_nobody_asks_the_future(call):
    tally = tt.Tally(sinks=[])
    tally.sum("n", 1)
    future = tally.flush_async("one")
    assert tally.peek()["n"] == 1 and isinstance(future.exception(), TypeError)
    with pytest.raises(TypeError, match="takes an integer"):
        call(tally)


def test_a_step_counter_is_read_at_the_call():
    gate, step = Gate(), torch.tensor(0)
    tally = tt.Tally(sinks=[gate])
    futures = [tally.flush_async(step.add_(1)) for _ in range(3)]
    gate.opened.set()
    assert [future.result().step for future in futures] == [1, 2, 3]


def test_a_sink_may_ask_for_the_total():
    class Totals(list):
        def write(self, report):
            self.append(tally.total()["n"])

    sink = Totals()
    with tt.Tally(sinks=[sink]) as tally:
        for step in range(3):
            tally.sum("n", 1)
            tally.flush_async(step)
    assert sink == [1, 2, 3]

"""Ranks that make different calls, or none."""

import os
import signal
import threading
import time
import warnings

import pytest
import torch.distributed as dist
from ranks import on_ranks

import truetally as tt
from truetally.distributed import topology
from truetally.distributed.schedule import Schedule


@pytest.mark.parametrize("flat_at_most", [32, 1], ids=["flat", "in two levels"])
def test_a_share_that_meets_a_flush_is_refused_and_loses_nothing(flat_at_most):
    def mispair(rank):
        topology.FLAT_AT_MOST = flat_at_most
        tally = tt.Tally(sinks=[])
        tally.sum("n", 1)
        with pytest.raises(
            tt.ExchangeError, match=r"rank 0 called share\(\) where rank 1 .* flush"
        ):
            tally.flush(1) if rank else tally.share()
        return tally.flush(1)["n"]

    assert on_ranks(4, mispair) == [4] * 4


def test_a_skipped_flush_is_warned_of_and_then_the_absent_rank_is_named():
    def skip(rank):
        tally = tt.Tally(sinks=[], timeout=2)
        tally.flush(10)
        with pytest.warns(tt.TallyWarning, match="rank 0 flushed at step 20 and rank 1 at step 30"):
            tally.flush(30 if rank else 20)
        if rank == 0:
            with pytest.raises(tt.ExchangeError, match=r"from rank 1 \(last flushed at step 30\)"):
                tally.flush(30)
        dist.barrier()

    on_ranks(2, skip)


def warnings_of(rank, steps, skipped, offset=0):
    tally = tt.Tally(sinks=[])
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for step in [*steps][: len(steps) - (len(skipped) if rank != 1 else 0)]:
            tally.loss("loss", 1.0, weight=10 * rank + 10 + step % 3)
            if rank != 1 or step not in skipped:
                tally.flush(step + offset * (rank == 1))
    return [str(warning.message).partition(", so")[0] for warning in caught]


@pytest.mark.parametrize("flat_at_most", [32, 1], ids=["flat", "in two levels"])
def test_a_skipped_first_flush_is_told_from_steps_that_are_counted_differently(flat_at_most):
    def train(rank):
        topology.FLAT_AT_MOST = flat_at_most
        return [
            warnings_of(rank, range(10, 60, 10), skipped=[10]),
            warnings_of(rank, range(1, 6), skipped=[1]),
            warnings_of(rank, range(10, 70, 10), skipped=[10, 20]),
            warnings_of(rank, range(1, 6), skipped=[], offset=1),
            warnings_of(rank, range(10, 60, 10), skipped=[], offset=20),
        ]

    said = "rank 0 flushed at step {} and rank 1 at step {}".format
    assert on_ranks(4, train) == [[[said(10, 20)], [said(1, 2)], [said(10, 30)], [], []]] * 4


@pytest.mark.parametrize(
    ("ours", "theirs", "warned_at"),
    [
        ([10, 20, 30], [10, 30, 40], [20]),
        ([10, 15, 20, 30], [10, 20, 30, 40], [20]),  # one flush too many
        ([10, 20, 30, 40], [20, 30, 40, 50], [20]),  # the first is skipped
        ([0, 10, 20], [10, 20, 30], [10]),
        ([1010, 1020, 1030], [1020, 1030, 1040], [1020]),  # or the first after a resume
        ([1010, 1020, 1030], [1010, 1030, 1040], [1030]),  # or the second
        ([0, 1, 2], [0, 2, 3], [2]),
        ([1, 2, 5, 10, 20], [2, 5, 10, 20, 50], [5]),  # on an uneven schedule
        ([1, 2, 5, 10, 20], [1, 2, 10, 20, 50], [10]),
        ([10, 20, 30, 40, 50], [7, 14, 20, 30, 40], []),  # a rank had less data for a while
        ([10, 20, 30], [11, 21, 31], []),
        ([10, 20, 30], [110, 120, 130], []),
        ([10, 20, 25], [10, 20, 23], []),  # the data ends unevenly
        ([10, 20, 30], [10, 20, 20], []),  # a rank has run out
        ([1, 2, 3], [2, 3, 4], []),  # ranks count from different numbers
        ([10, 20, 30], [20, 40, 60], []),  # or at different speeds
        ([10, 20, 30], [0, 0, 0], []),
    ],
)
def test_steps_that_differ_are_suspect_only_if_they_leave_a_common_schedule(
    ours, theirs, warned_at
):
    schedule, warned = Schedule(), []
    for own, other in zip(ours, theirs, strict=True):
        calls = (0, "flush", own), (1, "flush", other)
        warned += [own] * len(schedule.note(calls[: 1 + (own != other)]))
    assert warned == warned_at


@pytest.mark.parametrize(
    ("world_size", "absent", "flushes"), [(3, 1, 1), (3, 1, 0), (3, 0, 0), (5, 2, 1)]
)
def test_a_rank_that_never_comes_is_named_by_all_the_others(world_size, absent, flushes):
    def wait_in_vain(rank):
        topology.FLAT_AT_MOST = 4
        tally = tt.Tally(sinks=[], timeout=1.5)
        dist.barrier()
        for _ in range(flushes):
            tally.flush(10 + rank)
        tally.sum("n", 1)
        if rank == absent:
            dist.barrier()
        with pytest.raises(tt.ExchangeError) as caught:
            time.sleep(0.1 * rank)
            tally.flush(20)
        if rank != absent:
            dist.barrier()
        return str(caught.value), tally.peek()["n"]

    last = f"last flushed at step {10 + absent}" if flushes else "has yet to flush"
    for rank, (message, kept) in enumerate(on_ranks(world_size, wait_in_vain)):
        assert kept == 1 and (rank == absent or f"from rank {absent} ({last})." in message)


def test_a_dead_rank_is_named_and_a_slow_one_is_not():
    def lose_a_rank(rank):
        tally = tt.Tally(sinks=[])
        tally.flush(7)
        if rank == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        time.sleep(0.5 + 0.2 * rank)
        with pytest.raises(tt.ExchangeError, match=r"from rank 1 \(last flushed at step 7\)\."):
            tally.flush(8)
        time.sleep(1)

    on_ranks(3, lose_a_rank, dying=[1])


@pytest.mark.parametrize("flushes", [0, 1], ids=["while connecting", "in the collective"])
def test_ctrl_c_ends_the_wait_and_the_tally_closes(flushes):
    def interrupt(rank):
        signal.signal(signal.SIGINT, signal.default_int_handler)
        tally = tt.Tally(sinks=[], timeout=3600)
        for step in range(flushes):
            tally.flush(step)
        if rank != 1:
            tally.sum("n", 5)
            threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT)).start()
            with pytest.raises(KeyboardInterrupt):
                tally.flush(9)
            assert tally.peek()["n"] == 5
            time.sleep(0.5)
            with pytest.warns(tt.TallyWarning, match="closed without logging n"):
                tally.close()
        dist.barrier()

    on_ranks(3, interrupt, timeout=60)

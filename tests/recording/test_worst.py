"""The highest observations keep their ids, wherever they lie."""

import math

import numpy as np
import pytest
import torch
from devices import device_bytes, never_waiting, on_cuda, operators
from ranks import on_ranks

import truetally as tt
from truetally.keys import Role
from truetally.recording import observations


def top(tally):
    return tally.flush(1).states["x"].top


def test_nan_is_highest_and_the_lower_id_wins_a_tie(tally, tensor):
    tally.worst("x", tensor([2.0, math.nan, 2.0, 1.0]), ids=["b", "z", "a", "c"], k=6)
    tally.worst("x", tensor([[2.0, math.inf]]), ids=tensor([[8]]), k=6)
    tally.worst("x", 2, ids=np.int8(3), k=6)
    report = tally.flush(1)
    assert [name for _, name in report.states["x"].top] == ["z", 8, 3, 8, "a", "b"]
    assert math.isnan(report["x"]) and (report["x/nonfinite"], report["x/finite"]) == (2, 2)


def test_integers_stay_exact(tally, tensor):
    tally.worst("x", tensor([2**62 + 1, 2**62, 0]), ids=[2**70, 2**63 + 1, 1], k=3)
    tally.worst("x", tensor(2**62 + 2), ids=2**63 + 3, k=3)
    assert top(tally) == ((2**62 + 2, 2**63 + 3), (2**62 + 1, 2**70), (2**62, 2**63 + 1))


def test_a_discarded_or_paused_step_leaves_no_id(tally, tensor):
    for step, loss in enumerate([1.0, math.nan, 3.0, 9.0]):
        with tally.paused(step == 3), tally.step() as this:
            tally.worst("x", tensor(loss, torch.bfloat16), ids=step, k=3)
            this.discard("overflow", when=tensor(step == 1))
    report = tally.flush(1)
    assert (report.states["x"].top, report["x"], report["x/nonfinite"]) == (((3, 2), (1, 0)), 3, 1)


def test_a_batchs_loss_costs_one_copy_and_no_wait(tally):
    losses = on_cuda(np.arange(100.0) % 40)

    def train():
        for step, loss in enumerate(losses):
            tally.worst("x", loss, ids=step, k=3)

    with never_waiting():
        assert len(operators(train)) < 110
    assert top(tally) == ((39, 39), (39, 79), (38, 38))


def test_a_devices_memory_is_bounded(tally, monkeypatch):
    monkeypatch.setattr(observations, "SEND_AT", 1 << 16)
    values = on_cuda(np.arange(1000.0))
    before = device_bytes()
    for step in range(200):
        tally.worst("x", values + step, ids=step, k=1)
    assert device_bytes() - before < 1 << 18
    assert top(tally) == ((1198, 199),)


def test_one_key_never_waits_for_anothers_transfer(tally, monkeypatch):
    monkeypatch.setattr(observations, "SEND_AT", 20_000)
    values = on_cuda(np.arange(1000.0))
    with never_waiting():
        for step in range(2):
            tally.worst("x", values, ids=step, k=1)
            tally.worst("y", values, ids=step, k=1)
    assert top(tally) == ((999, 0),)


def test_compiled_code_takes_each_steps_id(tally, tensor):
    torch.compiler.reset()

    @torch.compile(fullgraph=True, dynamic=True, backend="aot_eager")
    def forward(x, step):
        tally.worst("x", x.sum(), ids=step, k=2)

    for step, value in enumerate([1.0, 4.0, 2.0, 0.0], start=2):
        forward(tensor([value, value]), step)
    assert top(tally) == ((8, 3), (4, 4))


def replicas(rank):
    tally = tt.Tally(sinks=[])
    tally.worst("x", [1.0, 2.0], ids=[0, 1], replicated=True)
    return top(tally)


def test_replicas_count_once():
    assert on_ranks(2, replicas) == [((2, 1), (1, 0))] * 2


@pytest.mark.parametrize(
    ("value", "options", "message"),
    [
        (9, {"ids": 1, "k": 2}, "already recorded with k=5"),
        (9, {"ids": 1, "k": 0}, "from 1 up"),
        (9, {"ids": None}, "names each value"),
        (9, {"ids": 0.5}, "integers or strings"),
        ([8, 9], {"ids": [1, 2, 3]}, "does not fit"),
    ],
)
def test_misuse_raises_and_loses_nothing(tally, value, options, message):
    tally.worst("x", 1, ids=0)
    with pytest.raises((TypeError, ValueError), match=message):
        tally.worst("x", value, **options)
    assert top(tally) == ((1, 0),)


@pytest.mark.parametrize("name", ["loss", "loss/worst", "valid/loss"])
def test_it_is_never_taken_for_a_loss(tmp_path, name):
    with tt.Tally(tmp_path, sinks=[]) as tally:
        tally.worst(name, 7.45, ids=3)
    roles = tt.read(tmp_path).roles
    assert roles[name] is Role.WORST and not roles.training_losses + roles.validation_losses

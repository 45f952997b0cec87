"""The averager on real ranks, against the update rule written in NumPy."""

import io
import itertools

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from ranks import on_ranks
from torch import nn
from torch.distributed.algorithms.model_averaging.averagers import ModelAverager

import truetally as tt
from truetally.bmuf import BlockMomentumAverager

RANKS, ITERATIONS, PERIOD = 3, 14, 3
SETTINGS = list(itertools.product([0, 4, 6], [(0.875, 1.0), (0.0, 0.5)], [False, True]))
DRIFT = np.random.default_rng(0).normal(size=(ITERATIONS + 1, RANKS, 7))


def by_numpy(warmup, momentum, lr, nesterov):
    local, momenta, history = DRIFT[0].copy(), np.zeros(7), []
    shared = None
    for iteration in range(1, ITERATIONS + 1):
        local += DRIFT[iteration]
        if iteration == max(warmup, 1):
            local[:] = shared = local[0].copy()
        elif iteration > warmup and iteration % PERIOD == 0:
            momenta = momentum * momenta + lr * (shared - local).mean(axis=0)
            local[:] = shared = shared - momenta - (momentum * momenta if nesterov else 0)
        history.append(local.copy())
    return np.array(history)


def by_averager(rank, restart):
    histories = []
    for warmup, (momentum, lr), nesterov in SETTINGS:
        options = {"block_momentum": momentum, "block_lr": lr, "nesterov": nesterov}
        weights = torch.tensor(DRIFT[0, rank])
        parameters = [weights[:4].view(2, 2), weights[4:6], weights[6]]
        averager, history = BlockMomentumAverager(PERIOD, warmup, bucket_bytes=40, **options), []
        for iteration in range(1, ITERATIONS + 1):
            weights += torch.tensor(DRIFT[iteration, rank])
            averager.average_parameters([{"params": parameters}] if rank else iter(parameters))
            history.append(weights.numpy().copy())
            if restart:
                file = io.BytesIO()
                torch.save(averager.state_dict(), file)
                averager = BlockMomentumAverager(PERIOD, warmup, **options)
                averager.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
        histories.append(history)
    return histories


@pytest.mark.parametrize("restart", [False, True], ids=["straight", "restarted every iteration"])
def test_it_follows_the_update_rule(restart):
    histories = np.array(on_ranks(RANKS, by_averager, restart)).transpose(1, 2, 0, 3)
    for history, (warmup, block, nesterov) in zip(histories, SETTINGS, strict=True):
        np.testing.assert_allclose(history, by_numpy(warmup, *block, nesterov), atol=1e-12)


def test_moments_and_buffers_are_evened_out_though_a_replica_never_stepped():
    def train(rank):
        torch.manual_seed(rank)
        model = nn.Sequential(*(nn.Linear(3, 3) for _ in range(20)), nn.BatchNorm1d(3))
        optimizer = torch.optim.Adam(model.parameters())
        averager = BlockMomentumAverager(1, 0, optimizer=optimizer, buffers=model)
        averager.start(model.parameters())
        for _ in range(rank + 1):
            model(torch.randn(4, 3)).pow(3).sum().backward()
        if rank > 0:  # the first replica's loss scaler skipped the update
            optimizer.step()

        def observe():
            moment = optimizer.state.get(model[-1].weight, {}).get("exp_avg", torch.zeros(3))
            return [t.detach().numpy().copy() for t in (moment, *model[-1].buffers())]

        before, start = observe(), dist.group.WORLD._get_sequence_number_for_group()
        assert averager.average_parameters(optimizer.param_groups)
        return before, observe(), dist.group.WORLD._get_sequence_number_for_group() - start

    before, after, collectives = zip(*on_ranks(3, train), strict=True)
    assert max(collectives) <= 6  # for 42 parameters, 84 moments and 3 buffers
    for rank, (moment, running_mean, _, batches) in enumerate(after):
        np.testing.assert_allclose(
            moment, bool(rank) * (before[1][0] + before[2][0]) / 2, atol=1e-7
        )
        np.testing.assert_allclose(running_mean, np.mean([b[1] for b in before], 0), atol=1e-7)
        assert batches == 1


def test_a_fresh_averager_loads_through_distributed_checkpoint(tmp_path):
    def restart(rank):
        weights = [torch.ones(3), torch.ones(2, dtype=torch.bfloat16)]
        saved, fresh = BlockMomentumAverager(1, 1), BlockMomentumAverager(1, 1)
        for _ in range(2):
            weights[0] += rank
            saved.average_parameters(weights)
        dcp.save({"bmuf": saved}, checkpoint_id=tmp_path)
        dcp.load({"bmuf": fresh}, checkpoint_id=tmp_path)
        torch.testing.assert_close(fresh.state_dict(), saved.state_dict())
        return fresh.step, fresh.state_dict()["blocks"][0][1].tolist()

    assert on_ranks(2, restart) == [(2, [-0.5] * 3)] * 2


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_rounding_to_half_precision_is_not_taken_for_an_update(dtype):
    weights, averager = torch.ones(1, dtype=dtype), BlockMomentumAverager(1, 0)
    averager.start([weights])
    weights += 2**-7
    for _ in range(300):
        averager.average_parameters([weights])
    assert weights.item() == pytest.approx(1 + 2**-7 / (1 - 0.875), rel=1e-6)


def test_a_constant_buffer_stays_constant():
    def sync(rank):
        model = nn.Linear(1, 1)
        model.register_buffer("mask", torch.tensor([torch.finfo().min, 0.1]))
        before, averager = model.mask.clone(), BlockMomentumAverager(1, 1, buffers=model)
        for _ in range(2):
            averager.average_parameters(model.parameters())
        return torch.equal(model.mask, before)

    assert on_ranks(3, sync) == [True] * 3


def test_misuse_is_named():
    averager = BlockMomentumAverager(1, 0)
    assert isinstance(averager, ModelAverager)
    averager.start([torch.ones(2)])
    with pytest.raises(ValueError, match="not the parameters"):
        averager.average_parameters([torch.ones(3)])
    with pytest.raises(tt.InputError, match="upgrade"):
        averager.load_state_dict(averager.state_dict() | {"format": 2})
    with pytest.raises(ValueError, match="block_momentum"):
        BlockMomentumAverager(block_momentum=1.0)

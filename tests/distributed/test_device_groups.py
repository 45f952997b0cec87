"""Groups that send only from a device, as NCCL's do. Here gloo takes that part."""

import os
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from ranks import on_ranks

import truetally as tt
from truetally.bmuf import BlockMomentumAverager
from truetally.distributed import c10d
from truetally.distributed.channel import Channel


def test_lockstep_leaves_such_a_group_alone_and_connects_once():
    def iterate(rank):
        group, connections = dist.new_group(backend="cuda:gloo"), []
        connect = dist.ProcessGroupGloo
        dist.ProcessGroupGloo = lambda *given: connections.append(1) or connect(*given)
        # A Tally that meets between the epochs pairs with none of lockstep's meetings.
        tally, flags = tt.Tally(sinks=[]), []
        for epoch in range(2):
            for batch, is_dummy in tt.lockstep(range(1, 2 + 2 * rank), group=group):
                flags.append(is_dummy)
                tally.sum("n", 0 if is_dummy else batch)
            assert tally.flush(epoch)["n"] == 7
        return flags, len(connections)

    assert on_ranks(2, iterate) == [([False, True, True] * 2, 2), ([False] * 6, 2)]


def test_bmuf_sends_only_its_tensors_on_such_a_group_and_without_gloo_it_warns():
    def train(rank):
        c10d.device_of = lambda group: torch.device("cuda")
        weight = torch.nn.Parameter(torch.zeros(2))
        optimizer = torch.optim.SGD([weight], lr=0, momentum=0.5)
        averager = BlockMomentumAverager(1, 0, optimizer=optimizer)
        averager.start([weight])
        weight.grad = torch.full((2,), 1.0 + 2 * rank)
        optimizer.step()
        before = c10d.collectives(dist.group.WORLD)
        averager.average_parameters([weight])  # the drifts, and the momenta
        made = c10d.collectives(dist.group.WORLD) - before

        devices = iter(["cuda"])
        c10d.device_of = lambda group: torch.device(next(devices, "cpu"))
        os.environ["GLOO_SOCKET_IFNAME"] = "nonesuch"
        with pytest.warns(tt.TallyWarning, match="could not connect .* lockstep waits"):
            steps = len(list(tt.lockstep(range(1 + rank))))
        return optimizer.state[weight]["momentum_buffer"].tolist(), made, steps

    assert on_ranks(2, train) == [([2, 2], 2, 2)] * 2


@pytest.mark.parametrize("bound_in", ["the group", "the default group"])
def test_bytes_leave_from_the_groups_own_device(monkeypatch, bound_in):
    # The meta device stands for a GPU other than the current one.
    group = SimpleNamespace(size=lambda: 2, allgather=None, bound_device_id=None)
    world = SimpleNamespace(bound_device_id=None)
    (group if bound_in == "the group" else world).bound_device_id = torch.device("meta")
    stand_in = SimpleNamespace(
        get_backend_config=lambda _: "cuda:nccl", group=SimpleNamespace(WORLD=world)
    )
    monkeypatch.setattr(c10d, "dist", stand_in)
    _, [rows], [own] = Channel(group)._load(b"")
    assert own.is_meta and all(row.is_meta for row in rows)

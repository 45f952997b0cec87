"""The exchange beside NCCL, on a real GPU."""

import pytest
import torch
import torch.distributed as dist
from devices import needs_a_gpu

import truetally as tt
from truetally.distributed import c10d
from truetally.distributed.channel import Channel
from truetally.distributed.host import host_channel
from truetally.testing import collectives

pytestmark = [pytest.mark.gpu, needs_a_gpu]


@pytest.mark.filterwarnings("ignore:gloo could not connect")
@pytest.mark.parametrize("gloo_works", [True, False])
def test_a_flush_beside_nccl_is_one_collective(tmp_path, monkeypatch, gloo_works):
    def made():
        return collectives(tally) if gloo_works else c10d.collectives(dist.group.WORLD)

    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo" if gloo_works else "nonesuch")
    dist.init_process_group("nccl", init_method=f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        tally, counts = tt.Tally(sinks=[], timeout=60), []
        for step in range(3):
            for key in range(500):
                tally.mean(f"key{key}", torch.full((), key, device="cuda"))
            before = made()
            assert tally.flush(step)["key499"] == 499
            counts.append(made() - before)
        assert counts == [2, 1, 1]
        assert c10d.collectives(dist.group.WORLD) == (0 if gloo_works else 4)
    finally:
        dist.destroy_process_group()


def test_a_background_flush_beside_nccl_and_on_a_side_stream(tmp_path):
    dist.init_process_group("nccl", init_method=f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        with tt.Tally(sinks=[]) as tally, torch.cuda.stream(torch.cuda.Stream()):
            futures = []
            for step in range(10):
                torch.cuda._sleep(50_000_000)  # so that the value below is not there yet
                tally.sum("n", torch.full((), step, device="cuda"))
                futures.append(tally.flush_async(step))
        assert [future.result()["n"] for future in futures] == list(range(10))
    finally:
        dist.destroy_process_group()


def test_the_hosts_of_an_nccl_group_talk_without_waiting_for_the_device(tmp_path):
    device = torch.device("cuda", torch.cuda.device_count() - 1)
    address = f"file://{tmp_path}/store"
    dist.init_process_group("nccl", init_method=address, rank=0, world_size=1, device_id=device)
    try:
        assert c10d.device_of(dist.group.WORLD) == device
        assert Channel().gather(b"through the device") == [b"through the device"]
        torch.cuda.set_sync_debug_mode("error")
        assert host_channel(None, "lockstep").gather(b"beside it") == [b"beside it"]
    finally:
        torch.cuda.set_sync_debug_mode("default")
        dist.destroy_process_group()

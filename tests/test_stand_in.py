"""The stand-in for CUDA has the rules for which other tests rely on it."""

import contextlib
import copy
import io
import re
import shutil
import sys
import threading
from pathlib import Path

import pytest
import stand_in
import torch
import torch.distributed as dist
from devices import never_waiting, on_cuda, on_stand_in, transfers, waiting
from ranks import on_ranks
from torch import nn
from torch.nn import functional


@pytest.fixture
def x():
    stand_in.switch_on()
    return torch.arange(4.0, device="cuda")


def test_it_builds_for_the_pinned_torch():
    """Elsewhere a failed build is a skip, which nobody would notice."""
    pins = (Path(__file__).parents[1] / "constraints.txt").read_text()
    pinned = re.search(r"^torch==(.+)$", pins, re.MULTILINE)[1]
    if torch.__version__ != f"{pinned}+cpu" or sys.platform != "linux" or not shutil.which("g++"):
        pytest.skip("needs g++, and the CPU build of the pinned torch on Linux")
    assert isinstance(stand_in.load(), stand_in.State)


def test_torch_sees_it_only_while_it_is_on(x):
    assert torch.cuda.is_available() and torch.accelerator.is_available()
    stand_in.switch_off()
    assert not (torch.cuda.is_available() or torch.accelerator.is_available())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast_has_cudas_policy(x, dtype):
    logits = torch.randn(4, 50, generator=torch.Generator().manual_seed(0)).to(dtype)
    with torch.autocast("cuda", dtype):
        assert (x[None] @ x[:, None]).dtype is dtype
        assert x.to(dtype).sum().dtype is x.to(dtype).softmax(0).dtype is torch.float32
        loss = functional.cross_entropy(logits.cuda(), x.long())
    # CUDA's `cross_entropy` rounds `log_softmax` to 16 bits, and takes the mean in float32.
    rounded = logits.double().log_softmax(1).to(dtype).double()
    assert loss.dtype is torch.float32
    assert loss.item() == pytest.approx(-rounded.diagonal().mean().item(), rel=1e-6)


def test_training_gives_the_cpus_weights_and_runs_backward_on_another_thread(x):
    host, threads = nn.Sequential(nn.Linear(4, 3), nn.Softmax(0)), set()
    device = copy.deepcopy(host).cuda()
    device[0].bias.register_hook(lambda _: threads.add(threading.get_ident()))
    for model, inputs in ((host, x.cpu()), (device, x)):
        model(inputs)[0].backward()
        torch.optim.SGD(model.parameters(), 0.1).step()
    assert torch.equal(device[0].weight.cpu(), host[0].weight)
    assert threads and threading.get_ident() not in threads


def test_views_resizes_copies_and_files_keep_the_values(x):
    x[1:3].mul_(10)
    grown, file = torch.add(x, 1, out=x.new_empty(0)), io.BytesIO()
    torch.save(copy.deepcopy(grown), file)
    file.seek(0)
    loaded = torch.load(file)
    assert loaded.is_cuda and loaded.tolist() == [1, 11, 21, 4]


@pytest.mark.parametrize(
    "wait",
    [
        lambda x: x[0].item(),
        lambda x: bool(x[0]),
        lambda x: x.tolist(),
        lambda x: x.cpu(),
        lambda x: x.nonzero(),
        lambda x: x.unique(),
        lambda x: x.long().bincount(),
        lambda x: x.masked_select(x > 1),
        lambda x: x.repeat_interleave(x.long()),
        lambda x: x[x > 1],
        lambda x: x[[0, 2]],
        lambda x: torch.equal(x, x),
        lambda x: torch.tensor(1.0, device="cuda"),
        lambda x: torch.cuda.synchronize(),
        lambda x: torch.cuda.current_stream().record_event().synchronize(),
    ],
)
def test_each_wait_is_refused_even_if_the_error_is_caught(x, wait):
    wait(x)
    with (
        pytest.raises(AssertionError, match="caught"),
        never_waiting(),
        contextlib.suppress(RuntimeError),
    ):
        wait(x)


def test_what_does_not_wait_is_allowed(x):
    with never_waiting():
        x[x > 2] = 0
        y = x[x.long()] * torch.tensor(2.0) + torch.ones(4).to("cuda", non_blocking=True)
    assert y.tolist() == [1, 3, 5, 1]


def test_on_cuda_refuses_waits_until_they_are_allowed():
    x = on_cuda([1, 2])
    with pytest.raises(RuntimeError, match="would wait"):
        x.tolist()
    with waiting():
        assert x.tolist() == [1, 2]


@pytest.mark.parametrize(
    "mix",
    [
        lambda x: x + torch.ones(4),
        lambda x: torch.stack([x[0], torch.tensor(1.0)]),
        lambda x: torch.tensor(1.0).add_(x[0]),
    ],
)
def test_devices_do_not_mix(x, mix):
    with pytest.raises(RuntimeError, match="same device"):
        mix(x)


def test_a_copy_to_the_host_holds_junk_until_it_is_waited_for(x):
    before = transfers()
    first, event = x.to("cpu", non_blocking=True), torch.cuda.current_stream().record_event()
    second = x.to("cpu", non_blocking=True)
    x.zero_()
    assert first.isnan().all() and not event.query()
    event.synchronize()
    assert first.tolist() == [0, 1, 2, 3] and second.isnan().all()
    torch.cuda.synchronize()
    assert second.tolist() == [0, 1, 2, 3] and transfers() == before + 2


def test_an_event_is_done_once_the_host_is_far_ahead(x):
    copied, event = x.to("cpu", non_blocking=True), torch.cuda.current_stream().record_event()
    for _ in range(1024):
        x.add_(1)
    assert event.query() and copied.tolist() == [0, 1, 2, 3]


def test_a_process_of_its_own_runs_a_closure():
    size = 3

    def count(value):
        return torch.full((size,), value, device="cuda").sum().item(), dist.is_initialized()

    assert on_stand_in(count, 2) == (6, False)


def test_ranks_average_their_gradients():
    def train(rank):
        model = nn.parallel.DistributedDataParallel(nn.Linear(1, 1).cuda(), device_ids=[rank])
        for _ in range(2):
            model(torch.full((1, 1), 2.0 * rank, device="cuda")).backward()
        gathered = torch.empty(2, device="cuda")
        dist.all_gather_into_tensor(gathered, model.module.weight.grad[0] + rank)
        return gathered.tolist(), gathered.device.index

    assert on_ranks(2, train, cuda=True) == [([2, 3], 0), ([2, 3], 1)]

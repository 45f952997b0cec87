"""The device paths on CUDA: no sync while recording."""

import math

import pytest
import torch
from devices import needs_a_gpu, never_waiting, waiting
from reduce import exact

import truetally as tt
from truetally.reduce import bodies

pytestmark = pytest.mark.gpu


def record(tally, values, counts, mask):
    for index in range(2200):
        with tally.step() as step:
            tally.loss("loss", values[index].bfloat16(), weight=counts[index])
            tally.mean("host weight", values[index], weight=index % 3)
            tally.rate("tokens", counts[index])
            tally.max("max", values[index].half())
            tally.last("last", values[index])
            tally.distribution("scalars", values[index])
            step.discard("overflow", when=counts[index] == 0)
    for _ in range(2):
        tally.loss("masked", values, mask=mask, by=counts, labels=range(9))
        tally.mean("spoiled", values / counts, weight=torch.ones(len(values)))
        tally.sum("wide", counts << 59)
        tally.min("min", counts, mask=mask)
        tally.distribution("distribution", values, mask=mask)
        tally.norm("norm", [values, values.bfloat16() * 2.0**100])


def flushed(device):
    generator = torch.Generator().manual_seed(0)
    values = torch.randn(100_000, generator=generator)
    counts = torch.randint(0, 9, (100_000,), generator=generator)
    tensors = [tensor.to(device) for tensor in (values, counts, values < 1)]
    tally = tt.Tally(sinks=[], clock=lambda: 0.0, timeout=60)
    with never_waiting():
        record(tally, *tensors)
    return tally.flush(1)


def test_recording_never_waits_and_gives_the_hosts_figures():
    on_gpu, on_host = flushed("cuda"), flushed("cpu")
    assert dict(on_gpu) == pytest.approx(dict(on_host), rel=1e-12, nan_ok=True)
    assert on_gpu["wide"] == on_host["wide"] > 2**64 and on_gpu["steps/discarded"] > 0


@pytest.fixture(params=["plain", "triton"])
def body(request, monkeypatch):
    """Sets the device's body, which for the kernel means that it has to pass its probe."""
    monkeypatch.setattr(bodies, "_VERDICTS", {})
    monkeypatch.setenv("TRUETALLY_TRITON", "0" if request.param == "plain" else "")
    tally, one = tt.Tally(sinks=[]), torch.ones((), device="cuda")
    tally.sum("probe", one)
    tally.peek()
    assert bodies.takes_triton(one.device) == (request.param == "triton")
    return request.param


def to_gpu(data):
    return torch.as_tensor(data).cuda()


@needs_a_gpu  # `reduce/test_bodies.py` does the same on the stand-in
@pytest.mark.parametrize(("seed", "size"), list(enumerate([1, 7, 300, 2500, 20_000, 40_000] * 2)))
def test_each_body_gives_the_exact_figures(body, seed, size):
    exact.run(seed, size, exact.directly(to_gpu))


@needs_a_gpu
@pytest.mark.parametrize(("seed", "size"), list(enumerate([1, 300, 20_000, 300])))
def test_a_cuda_graphs_replays_give_the_exact_figures(body, seed, size):
    def make(tally, first):
        static, graph = [tensor.cuda() for tensor in first.values()], torch.cuda.CUDAGraph()
        with tally.paused():
            exact.record(tally, *static)
        with torch.cuda.graph(graph):
            exact.record(tally, *static)

        def once(call):
            for target, source in zip(static, call.values(), strict=True):
                target.copy_(source)
            graph.replay()

        return once, to_gpu

    exact.run(seed, size, make)


@needs_a_gpu
def test_a_host_number_raises_at_the_capture():
    tally, x = tt.Tally(sinks=[]), torch.ones(2, device="cuda")
    tally.sum("n", 1)
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        x.add_(1)
        with pytest.raises(RuntimeError, match="cannot replay"):
            tally.sum("n", 1)


@needs_a_gpu
def test_a_large_call_is_two_launches_and_a_rerun_gives_the_same_bits(body):
    values = torch.randn(2**22, device="cuda")
    tallies = [tt.Tally(sinks=[]) for _ in range(2)]
    for tally in tallies:
        tally.distribution("x", values)
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            tally.distribution("x", values)
            torch.cuda.synchronize()
    kernels = [e for e in profile.events() if e.device_type == torch.autograd.DeviceType.CUDA]
    assert len(kernels) == 2 if body == "triton" else len(kernels) > 2
    assert tallies[0].flush(1) == tallies[1].flush(1)


@pytest.mark.parametrize(
    "options",
    [
        {"backend": "aot_eager"},
        pytest.param({"mode": "default"}, marks=needs_a_gpu),
        pytest.param({"mode": "reduce-overhead"}, marks=needs_a_gpu),
    ],
    ids=str,
)
def test_a_compiled_step_with_a_loss_scaler_never_waits(options):
    model, tally = torch.nn.Linear(8, 1).cuda(), tt.Tally(sinks=[])
    optimizer = torch.optim.Adam(model.parameters(), fused=True)
    scaler, losses = torch.amp.GradScaler(), []

    @torch.compile(fullgraph=True, **options)
    def forward(x):
        loss = model(x).square().mean()
        tally.loss("loss", loss, weight=len(x))
        return loss

    for step, x in enumerate(torch.randn(6, 4, 8, device="cuda")):
        with never_waiting() if step > 2 else waiting():
            optimizer.zero_grad()
            loss = forward(x)
            losses.append(loss.detach().clone())
            scaler.scale(loss * (math.inf if step == 4 else 1e-3)).backward()
            scaler.step(optimizer)
            tt.health.record_step(tally, optimizer, scaler=scaler)
            tt.speed.record_memory(tally)
            scaler.update()
    report = tally.flush(6)
    assert report["loss"] == pytest.approx(torch.stack(losses).double().mean().item(), rel=1e-12)
    assert report["skipped"] == 1 and math.isfinite(report["grad_norm"])
    assert 0 < report["memory/allocated"] <= report["memory/reserved"]


def test_mfu_uses_this_cards_peak_or_says_that_it_has_none():
    torch.zeros(1, device="cuda")
    ticks = iter([0.0, 1.0])
    tally = tt.Tally(sinks=[], clock=lambda: next(ticks))
    tally.flops(494.75e12)
    mfu = tally.flush(1)["flops/mfu"]
    name = torch.cuda.get_device_name()
    if name in ("NVIDIA H100 80GB HBM3", "NVIDIA H200"):
        assert mfu == 0.5
    else:
        assert math.isfinite(mfu) or name in mfu.reason

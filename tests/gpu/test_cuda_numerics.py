"""Measuring and watching on CUDA: right, repeatable, and never waiting."""

import math

import pytest
import torch
from devices import HAS_A_GPU, needs_a_gpu, never_waiting
from numerics.samples import (
    TARGETS,
    assert_agree,
    assert_matches_reference,
    awkward,
    every_value,
    name_of,
)
from torch import nn

import truetally as tt
from truetally.numerics import FORMATS, NVFP4, compare, measure, quantize, reference, watch

pytestmark = pytest.mark.gpu

TENSORS = ("activation", "weight", "output", "gradient", "dgrad", "wgrad")


@pytest.mark.parametrize("target", ["e4m3", "mxfp8"])
def test_awkward_tensors_match_the_reference(target):
    for name, x in awkward(96 if HAS_A_GPU else 8, 1024).items():
        assert_matches_reference(x.cuda(), target, note=name)


@pytest.mark.parametrize("target", TARGETS, ids=name_of)
def test_each_target_matches_the_reference(target):
    shape = 256 if HAS_A_GPU else 32, 512  # on a GPU, enough for several programs
    for name, x in awkward(*shape).items():
        if x.dtype is torch.float32 and x.shape == shape:
            assert_matches_reference(x.cuda(), target, note=name)
            assert_matches_reference(x.cuda(), target, reference.scan, note=f"{name}, in torch")
            if target:
                ours, theirs = quantize(x.cuda(), target).cpu(), quantize(x, target)
                torch.testing.assert_close(ours, theirs, rtol=0, atol=0, equal_nan=True)


def test_ragged_squares_and_every_short_float_match_the_reference():
    assert_matches_reference(awkward(75, 500)["ragged"].cuda(), NVFP4(square=True))
    assert_matches_reference(torch.tensor(0.3).cuda(), "mxfp8")
    for dtype in (torch.bfloat16, torch.float16):
        for format in FORMATS:
            assert_matches_reference(every_value(dtype).cuda(), format, scale=0.3)


@needs_a_gpu
@pytest.mark.parametrize("target", ["e4m3", "mxfp8"])
def test_a_large_tensor_gives_the_same_bits_every_time(target):
    x = torch.randn(40_000, 1024, generator=torch.Generator().manual_seed(0))
    x[:9000] = x[:9000].relu() * 50
    x[-3000:] += 7
    on_device = x.cuda()
    states = {measure(on_device, target) for _ in range(200)}
    assert len(states) == 1
    assert_agree(states.pop(), measure(x, target))


@needs_a_gpu
def test_counts_are_exact_beyond_32_bits():
    x = torch.full((2**32 + 4096,), 1e-4, dtype=torch.bfloat16, device="cuda")
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    state = measure(x, "e4m3")
    assert state.underflows == state.exponents[-14] == len(x)
    assert torch.cuda.max_memory_allocated() - before < 8 << 20


def test_compare_reads_the_hardware_cast_as_measure_predicts():
    x = torch.randn(512, 512, device="cuda") * 0.1
    assert_agree(compare(x, x.to(torch.float8_e4m3fn)), measure(x, "e4m3"))


def train(device, steps, context=never_waiting, poisoned=None, **options):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(64, 128), nn.ReLU(inplace=True), nn.Linear(128, 64)).to(device)
    x, tally = torch.randn(32, 64).to(device), tt.Tally(sinks=[])
    scaler = torch.amp.GradScaler(device, init_scale=1024.0)
    scaler.scale(x)
    with watch(model, tally, scaler=scaler, **options) as watcher, context():
        for step in range(steps):
            if step == poisoned:
                model[2].bias.data.fill_(math.inf)
            scaler.scale(model(x).square().mean()).backward()
            watcher.step()
    return tally


def test_watching_never_waits_and_agrees_with_the_cpu():
    options = {"tensors": TENSORS, "target": ["e4m3", "fp8_delayed_scaling", "nvfp4"]}
    steps = 70 if HAS_A_GPU else 6
    ours, theirs = (train(device, steps, **options).flush(steps) for device in ("cuda", "cpu"))
    assert set(ours) == set(theirs)
    for key in ours:
        if key.endswith(("/count", "/amax", "/l2_norm", "/snr_db", "/scale_max")):
            assert ours[key] == pytest.approx(theirs[key], rel=1e-2), key


def test_the_first_nan_is_named_at_the_flush():
    tally = train("cuda", 90, poisoned=57)
    with pytest.warns(tt.TallyWarning, match="output of layer '2', at step 57"):
        assert tally.flush(90)["numerics/first_nonfinite/2/output"] == 57


def test_fake_quantisation_never_waits():
    quantised = {"quant_format": "MXFP8E4M3", "gemms": ["fprop", "dgrad", "wgrad"]}
    logged = {"tensors": ["activation"], "stats": ["underflows%", "mxfp8_mse_columnwise"]}
    section = {"layers": {"layer_numbers": "all"}, "FakeQuant": quantised}
    config = {"all": section | {"LogFp8TensorStats": logged}}
    ours, theirs = (train(device, 2, config=config).flush(2) for device in ("cuda", "cpu"))
    key = "numerics/2/activation/mxfp8_mse_columnwise"
    assert ours[key] == pytest.approx(theirs[key], rel=1e-2)

"""Rounding and scales against ml_dtypes and torchao."""

import math

import ml_dtypes
import numpy as np
import pytest
import torch
from numerics.samples import every_value, needs_torchao

from truetally.numerics import (
    FORMATS,
    MX,
    NVFP4,
    BlockScaling,
    CurrentScaling,
    DelayedScaling,
    Format,
    measure,
    quantize,
)

ORACLES = {
    "fp16": np.float16,
    "bf16": ml_dtypes.bfloat16,
    "e4m3": ml_dtypes.float8_e4m3fn,
    "e5m2": ml_dtypes.float8_e5m2,
    "e4m3fnuz": ml_dtypes.float8_e4m3fnuz,
    "e5m2fnuz": ml_dtypes.float8_e5m2fnuz,
    "e3m2": ml_dtypes.float6_e3m2fn,
    "e2m3": ml_dtypes.float6_e2m3fn,
    "e2m1": ml_dtypes.float4_e2m1fn,
}
OWN = Format("e3m4", 3, 4, 3, "ieee")


def inputs():
    generator = torch.Generator().manual_seed(0)
    bits = torch.randint(-(2**31), 2**31, (100_000,), generator=generator).int()
    usual = torch.randn(100_000, generator=generator) * torch.logspace(-9, 5, 100_000)
    # Every tie of every format but fp16 is a bf16 value. These are its two neighbours.
    ties = every_value(torch.bfloat16).float().view(torch.int32)
    near = torch.cat([ties - 1, ties + 1, ties + 0x8000, ties + 0x1000])
    floats = [bits.view(torch.float32), usual, near.view(torch.float32)]
    return [x[x.isfinite()] for x in (*map(every_value, (torch.bfloat16, torch.float16)), *floats)]


@pytest.mark.parametrize(
    ("format", "oracle"),
    [*((FORMATS[name], oracle) for name, oracle in ORACLES.items()), (OWN, ml_dtypes.float8_e3m4)],
    ids=lambda value: getattr(value, "name", ""),
)
def test_rounding_and_its_counts_equal_ml_dtypes(format, oracle):
    facts = ml_dtypes.finfo(oracle)
    assert (format.max, format.smallest_normal, format.smallest_subnormal, format.bits) == (
        float(facts.max),
        float(facts.smallest_normal),
        float(facts.smallest_subnormal),
        facts.bits,
    )
    for x in inputs():
        values = x.float().numpy()
        expected = values.clip(-format.max, format.max).astype(oracle).astype(np.float32)
        assert np.array_equal(quantize(x, format).numpy().view(np.int32), expected.view(np.int32))
        # Halving moves the top binade down one, where the format has room to round up.
        halved = (values / 2).clip(-format.max, format.max).astype(oracle).astype(np.float64)
        state = measure(x, format)
        assert state.overflows == np.sum(2 * abs(halved) > format.max)
        assert state.underflows == np.sum((expected == 0) & (values != 0))
        assert state.subnormals == np.sum(
            (expected != 0) & (abs(expected) < format.smallest_normal)
        )
        error = np.sum((expected.astype(np.float64) - values) ** 2)
        assert state.error == pytest.approx(error, rel=1e-6, abs=0)


def test_the_edges_of_e4m3():
    x = torch.tensor([2.0**-10, 1.001 * 2**-10, 464, 464.001, math.inf, -math.inf])
    assert quantize(x, "e4m3").tolist() == [0, 2**-9, 448, 448, math.inf, -math.inf]
    state = measure(x, "e4m3")
    assert (state.underflows, state.subnormals, state.clipped, state.overflows) == (1, 1, 2, 1)
    assert quantize(torch.tensor([math.nan]), "e2m1").isnan().all()


def test_float64_is_rounded_once():
    just_above_a_tie = torch.tensor([1.0625 + 2.0**-40], dtype=torch.float64)
    assert quantize(just_above_a_tie, "e4m3").item() == 1.125
    assert quantize(just_above_a_tie.float(), "e4m3").item() == 1.0


def test_a_scale_is_applied_in_float32_and_divided_out():
    x, scale = torch.randn(5000, generator=torch.Generator().manual_seed(0)), np.float32(37.3)
    expected = (x.numpy() * scale).astype(ml_dtypes.float8_e4m3fn).astype(np.float32) / scale
    for given in (37.3, torch.tensor([37.3])):
        assert np.array_equal(quantize(x, "e4m3", scale=given).numpy(), expected)


@pytest.fixture(params=[torch.float32, torch.bfloat16], ids=str)
def matrix(request):
    generator = torch.Generator().manual_seed(1)
    rows = torch.randn(256, 1, generator=generator).exp2()
    return (torch.randn(256, 384, generator=generator) * rows).to(request.param)


@pytest.mark.parametrize("rule", ["ceil", "floor"])
@pytest.mark.parametrize("format", ["e4m3", "e5m2", "e3m2", "e2m3", "e2m1"])
@needs_torchao
def test_mx_equals_torchao(matrix, format, rule):
    from torchao.prototype.mx_formats.mx_tensor import MXTensor, ScaleCalculationMode

    dtypes = {
        "e4m3": torch.float8_e4m3fn,
        "e5m2": torch.float8_e5m2,
        "e2m1": torch.float4_e2m1fn_x2,
    }
    mode = ScaleCalculationMode.RCEIL if rule == "ceil" else ScaleCalculationMode.FLOOR

    def theirs(x):
        cast = MXTensor.to_mx(x.contiguous(), dtypes.get(format, f"fp6_{format}"), 32, mode)
        return cast.dequantize(torch.float32)

    assert torch.equal(quantize(matrix, MX(format, rule)), theirs(matrix))
    assert torch.equal(quantize(matrix, MX(format, rule), axis=0), theirs(matrix.T).T)


def test_only_the_floor_rule_clips():
    x = torch.randn(1 << 18, generator=torch.Generator().manual_seed(0))
    assert measure(x, "mxfp8").clipped == 0
    assert measure(x, MX(rule="floor")).clipped / len(x) == pytest.approx(0.009, abs=0.001)


@needs_torchao
def test_nvfp4_equals_torchao(matrix):
    from torchao.prototype.mx_formats.nvfp4_tensor import NVFP4Tensor, per_tensor_amax_to_scale

    scale = per_tensor_amax_to_scale(matrix.abs().max())
    theirs = NVFP4Tensor.to_nvfp4(matrix, per_tensor_scale=scale).dequantize(torch.float32)
    assert torch.equal(quantize(matrix, "nvfp4"), theirs)


def test_an_nvfp4_block_whose_scale_underflows_is_lost():
    x = torch.cat([torch.ones(16), torch.full((16,), 1e-7)])
    assert measure(x, "nvfp4").underflows == 16
    assert quantize(x, "nvfp4")[16:].tolist() == [0] * 16


def in_e4m3(x, scale):
    return (x.float() * scale).clamp(-448, 448).to(torch.float8_e4m3fn).float() / scale


@needs_torchao
def test_current_scaling_equals_torchao(matrix):
    from torchao.float8.float8_utils import tensor_to_scale

    scale = tensor_to_scale(matrix, torch.float8_e4m3fn)
    assert torch.equal(quantize(matrix, "fp8_current_scaling"), in_e4m3(matrix, scale))


@pytest.mark.parametrize("values", [[0.0, 0.0], [3.0, math.inf], [3.0, math.nan]])
def test_current_scaling_without_a_usable_amax_is_one(values):
    assert measure(torch.tensor(values), CurrentScaling()).read()["scale_max"] == 1


@pytest.mark.parametrize("square", [False, True])
def test_block_scaling_equals_a_loop_over_ragged_blocks(matrix, square):
    x, height = matrix[:150, :300].float(), 128 if square else 1
    expected, widest = torch.empty_like(x), 0
    for row in range(0, 150, height):
        for column in range(0, 300, 128):
            block = x[row : row + height, column : column + 128]
            scale = 2.0 ** math.floor(math.log2(448 / block.abs().max().item()))
            expected[row : row + height, column : column + 128] = in_e4m3(block, scale)
            widest = max(widest, math.log2(block.abs().max() / block[block != 0].abs().min()))
    assert torch.equal(quantize(x, BlockScaling(square=square)), expected)
    readings = measure(x, BlockScaling(square=square)).read()
    assert readings["block_dynamic_range"] == pytest.approx(widest)
    assert readings["mse"] == pytest.approx((expected - x).double().square().mean().item())


def test_square_blocks_cast_a_matrix_and_its_transpose_alike(matrix):
    recipe = NVFP4(square=True)
    assert torch.equal(quantize(matrix, recipe), quantize(matrix.T, recipe).T)
    assert not torch.equal(quantize(matrix, "nvfp4"), quantize(matrix.T, "nvfp4").T)


@pytest.mark.parametrize(
    ("options", "amaxes", "scales"),
    [
        ({"history": 2}, [4, 8, 2, 1, 1], [1, 112, 56, 56, 224]),
        ({"algorithm": "most_recent"}, [4, 8, 2, 1], [1, 112, 56, 224]),
        ({"margin": 1}, [4, 4], [1, 56]),
        ({"history": 1}, [4, 0, math.inf, math.nan, 2, 2], [1, 112, 112, 112, 112, 224]),
    ],
)
def test_delayed_scaling_follows_its_history(options, amaxes, scales):
    recipe = DelayedScaling(**options)
    seen = [measure(torch.tensor([-float(amax)]), recipe).scale_high for amax in amaxes]
    assert seen == scales

"""A change in torchao or Numba costs a figure or some speed, and never gives a wrong figure."""

import math
import sys
import warnings
from dataclasses import replace

import numpy as np
import pytest
import torch
from numerics.samples import assert_agree, needs_torchao
from numerics.test_subclasses import normal, wrapped
from renames import renamed
from torch import nn

import truetally as tt
from truetally import kernels, reduce
from truetally.numerics import compare, measure, measurement, torchao, watch
from truetally.private import Private
from truetally.reduce import arrays


def names_of(library):
    return [name for name in Private.declared if name.owner.startswith(library)]


def with_warnings(function):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", tt.TallyWarning)
        result = function()
    return result, [str(w.message) for w in caught if w.category is tt.TallyWarning]


def states_from_torchao():
    from torchao.float8 import Float8LinearConfig, convert_to_float8_training
    from torchao.prototype.mx_formats.mx_tensor import MXTensor

    x, states = normal(32, 64), {}
    casts = {name: cast for name, (cast, _) in wrapped(x).items() if name not in ("master", "int8")}
    casts["swizzled"] = MXTensor.to_mx(x, torch.float8_e4m3fn, is_swizzled_scales=True)
    for name, cast in casts.items():
        states |= {f"compared {name}": compare(x, cast), f"measured {name}": measure(cast)}
    torch.manual_seed(0)
    config = replace(Float8LinearConfig.from_recipe_name("rowwise"), emulate=True)
    model = convert_to_float8_training(nn.Sequential(nn.Linear(64, 32)), config=config)
    with watch(model, tally := tt.Tally(sinks=[])):
        model(x).square().sum().backward()
    return states | dict(tally.flush(1).states)


def assert_only_loses(states, whole, warned, name):
    assert sum(str(name) in message for message in warned) == 1, name
    assert states != whole, name
    for key, state in states.items():
        readings = state.read()
        if readings["count"]:
            theirs = whole[key].read()
            same = {reading: theirs[reading] for reading in readings}
            assert readings == pytest.approx(same, rel=1e-6, nan_ok=True), (name, key)


@needs_torchao
def test_without_any_name_of_torchaos_each_figure_is_the_same_or_absent():
    whole = states_from_torchao()
    assert len(names_of("torchao")) > 20
    for name in names_of("torchao"):
        with renamed(name):
            states, warned = with_warnings(states_from_torchao)
            assert_only_loses(states, whole, warned, name)


@needs_torchao
def test_a_scale_function_with_other_parameters_is_not_called_in_training(monkeypatch):
    whole, name = states_from_torchao(), torchao._AMAX_TO_SCALE
    monkeypatch.setattr(name, "_found", lambda amax: amax)
    states, warned = with_warnings(states_from_torchao)
    assert_only_loses(states, whole, warned, name)
    name.forget()


def doubled(x):
    return 2 * x


@pytest.mark.parametrize("name", names_of("numba"), ids=str)
def test_without_any_name_of_numbas_a_kernel_runs_and_keeps_out_of_numbas_own_store(name):
    features = kernels.cpu_features()
    with renamed(name):
        compiled, warned = with_warnings(lambda: kernels.kernel()(doubled))
        assert compiled(21) == 42 and kernels.cpu_features() in (features, "")
    assert features and len(warned) == bool(name.cost)
    assert (compiled.stats.cache_path is None) == bool(name.cost)


def test_where_numbas_kernels_do_not_load_the_figures_are_the_same(monkeypatch):
    x = normal(64, 64)
    expected = measure(x, "mxfp8")
    for module in ("numerics.cpu.launch", "reduce.numba_body"):
        monkeypatch.setitem(sys.modules, f"truetally.{module}", None)
    monkeypatch.delattr(reduce, "numba_body", raising=False)
    monkeypatch.setattr(measurement, "_kernel", measurement._kernel.__wrapped__)
    monkeypatch.setattr(arrays, "NUMBA_AFTER", 0)
    for kernel in (measurement.NUMBA, arrays.NUMBA):
        monkeypatch.setattr(kernel, "refused", set())

    def twice():
        tally, values = tt.Tally(sinks=[]), np.arange(100_000.0) / 7
        for step in range(2):
            assert_agree(measure(x, "mxfp8"), expected)
            tally.sum("x", values)
            assert tally.flush(step)["x"] == pytest.approx(math.fsum(values), rel=1e-14)

    _, warned = with_warnings(twice)
    assert [message.split(" does not")[0] for message in warned] == [
        "Numba's kernel for numerics",
        "Numba's kernel for sums",
    ]

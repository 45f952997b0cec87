"""The launcher on CUDA: no wait in a step, and the true figures."""

import pytest
from launcher.launching import alarms, launched, python
from pytest import approx

import truetally as tt

pytestmark = pytest.mark.gpu


def test_a_script_on_the_device_is_watched_without_a_wait(tmp_path):
    launch = launched(python("on_cuda.py"), tmp_path)
    assert launch.done.returncode == 0, launch.done.stderr
    assert " is off" not in launch.done.stderr
    run, told = tt.read(launch.out), launch.told("on_cuda")
    total = run.total()
    assert (total["loss"], run[-1]["valid/loss"]) == approx((told["loss"], told["valid"]), rel=1e-5)
    assert (total["steps"], alarms(run)) == (120, set())
    assert total["time/backward"] > 0
    assert 0 < total["memory/device"] <= total["memory/device_peak"]

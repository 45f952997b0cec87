"""A stand-in for `cuda:0` on a CPU build of torch. Tests reach it through `devices.py`.

Its tensors are plain ones with CUDA's dispatch keys, so autocast, autograd's device thread and each
`is_cuda` branch of a library behave as on a GPU. `device.cpp` is the device, and `bindings.py` is
what `torch.cuda` calls. Once loaded it stays, but while it is off torch reports no GPU.
"""

import ctypes
import functools
import os

import pytest

from stand_in import bindings, build, kernels

_FIELDS = "devices refuses_waits refusals transfers allocated peak contexts impatient_thread"
_patches = pytest.MonkeyPatch()


class State(ctypes.Structure):
    """The switches and counters of `device.cpp`."""

    _fields_ = tuple((name, ctypes.c_uint64) for name in _FIELDS.split())


@functools.cache
def load():
    """Return the device's state, or why there is none. Autograd must not have run yet."""
    try:
        device = ctypes.CDLL(str(build.library()))
    except build.Unavailable as reason:
        return str(reason)
    state = State.in_dll(device, "state")
    state.kernels = kernels.register()
    device.install()
    bindings.extend_storages(device)
    return state


def require():
    """Return the device's state, or skip the test."""
    state = load()
    if isinstance(state, str):
        pytest.skip(state)
    return state


def switch_on(devices=1):
    """Make torch see the devices, or skip the test. Return their state.

    More than one needs a process in which autograd has not run yet.
    """
    state = require()
    if not state.devices:
        state.devices = devices
        _patches.setenv("TRUETALLY_TRITON", os.environ.get("TRUETALLY_TRITON", "0"))
        for module, names in bindings.by_module(state).items():
            for name, value in names.items():
                _patches.setattr(module, name, value, raising=False)
    return state


def switch_off():
    """Make torch see no device again."""
    state = load()
    if not isinstance(state, str):
        state.devices = state.refuses_waits = 0
    _patches.undo()

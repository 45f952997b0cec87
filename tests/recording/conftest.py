import pytest
from devices import Clock, on_cpu, on_cuda

import truetally as tt


@pytest.fixture
def clock():
    return Clock()


@pytest.fixture
def tally(clock):
    return tt.Tally(sinks=[], clock=clock)


@pytest.fixture(params=[on_cpu, on_cuda])
def tensor(request):
    """Makes tensors that take the host's path, or the path for other devices."""
    return request.param

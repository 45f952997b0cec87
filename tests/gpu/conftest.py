"""These tests run on the GPU under `make gpu`, and elsewhere on the stand-in for CUDA."""

import pytest
from devices import use_cuda


@pytest.fixture(autouse=True)
def _cuda():
    use_cuda()

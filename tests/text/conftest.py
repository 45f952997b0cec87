from collections import defaultdict

import pytest

from truetally.text import paths


@pytest.fixture(params=["plain", "fast"])
def path(request, monkeypatch):
    """Sends every input down one path, whatever its size."""
    monkeypatch.setattr(paths, "_use_kernels", lambda *_: request.param == "fast")
    return request.param


@pytest.fixture
def fast(monkeypatch):
    monkeypatch.setattr(paths, "_use_kernels", lambda *_: True)


@pytest.fixture
def fresh_paths(monkeypatch):
    """Forgets which kernels earlier tests have loaded."""
    monkeypatch.setattr(paths, "_ready", set())
    monkeypatch.setattr(paths, "_not_cached", set())
    monkeypatch.setattr(paths, "_spent", defaultdict(float))

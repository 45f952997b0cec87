"""Training metrics for PyTorch that stay right on any number of ranks, at any precision and
across restarts.

>>> import truetally as tt
>>> tally = tt.Tally(sinks=[])
>>> tally.loss("loss", total=6.0, weight=3)
>>> tally.flush(step=1)["loss"]
2.0
"""

import importlib
from typing import TYPE_CHECKING, Any

from truetally import sinks, text
from truetally.distributed.lockstep import lockstep
from truetally.distributed.sampler import ExactSampler
from truetally.errors import ExchangeError, GuardError, InputError, TallyWarning
from truetally.recording.tally import Tally
from truetally.report import Best, Report
from truetally.runlog import Run
from truetally.states import Kind, State, Undefined, guard_hashes, guard_layers  # noqa: F401  (a log may hold their kinds)
from truetally.version import __version__

if TYPE_CHECKING:
    from truetally.guarding.guard import guard
    from truetally.importers import read

__all__ = [
    "Best",
    "ExactSampler",
    "ExchangeError",
    "GuardError",
    "InputError",
    "Kind",
    "Report",
    "Run",
    "State",
    "Tally",
    "TallyWarning",
    "Undefined",
    "__version__",
    "guard",
    "lockstep",
    "read",
    "sinks",
    "text",
]

# These load on first use, so that `import truetally` loads neither torch nor Numba.
_ON_DEMAND = ("analysis", "bmuf", "health", "integrations", "numerics", "speed", "testing")


def __getattr__(name: str) -> Any:
    if name == "guard":
        return importlib.import_module(f"{__name__}.guarding").guard
    if name == "read":
        return importlib.import_module(f"{__name__}.importers").read
    if name in _ON_DEMAND:
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

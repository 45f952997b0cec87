"""Training metrics for PyTorch that stay right on any number of ranks, at any precision and
across restarts.

>>> import truetally as tt
>>> tally = tt.Tally(sinks=[])
>>> tally.loss("loss", total=6.0, weight=3)
>>> tally.flush(step=1)["loss"]
2.0
"""

from truetally import sinks, text
from truetally.errors import ExchangeError, InputError, TallyWarning
from truetally.recording import ExactSampler, Tally
from truetally.report import Report
from truetally.runlog import Run, read
from truetally.states import State, Undefined
from truetally.version import __version__

__all__ = [
    "ExactSampler",
    "ExchangeError",
    "InputError",
    "Report",
    "Run",
    "State",
    "Tally",
    "TallyWarning",
    "Undefined",
    "__version__",
    "read",
    "sinks",
    "text",
]

"""Immutable sufficient statistics, in Python's own numbers.

`a + b` merges ranks, `a.then(b)` merges consecutive windows, and `state.read()` divides.
"""

from truetally.states.auroc import Auroc
from truetally.states.classification import Classification
from truetally.states.collected import Collected
from truetally.states.distribution import Distribution
from truetally.states.elapsed import Elapsed
from truetally.states.experts import ExpertLoad
from truetally.states.invalid import Invalid
from truetally.states.means import Loss, Mean, Norm
from truetally.states.picks import Last, Max, Min
from truetally.states.reductions import Kind
from truetally.states.score import Score
from truetally.states.state import Readings, State
from truetally.states.steps import Steps
from truetally.states.sums import Flops, Rate, Sum
from truetally.states.tensor_stats import FirstNonFinite, TensorStats
from truetally.states.timers import Timer
from truetally.states.undefined import Undefined
from truetally.states.worst import Worst

__all__ = [
    "Auroc",
    "Classification",
    "Collected",
    "Distribution",
    "Elapsed",
    "ExpertLoad",
    "FirstNonFinite",
    "Flops",
    "Invalid",
    "Kind",
    "Last",
    "Loss",
    "Max",
    "Mean",
    "Min",
    "Norm",
    "Rate",
    "Readings",
    "Score",
    "State",
    "Steps",
    "Sum",
    "TensorStats",
    "Timer",
    "Undefined",
    "Worst",
]

"""What low-precision formats do to tensors: measured, not run, so any hardware will do.

>>> import torch
>>> readings = measure(torch.tensor([0, -0.0, 1e-4, -1e-4, 1, -1, 2, 448]), "e4m3").read()
>>> readings["underflows"], round(readings["underflow_pct"], 1)
(2, 33.3)
"""

from truetally.numerics.comparison import compare
from truetally.numerics.measurement import measure, quantize
from truetally.numerics.targets import MX, NVFP4, BlockScaling, CurrentScaling, DelayedScaling
from truetally.numerics.watching.watcher import Watcher, watch
from truetally.states.formats import FORMATS, Format
from truetally.states.tensor_stats import TensorStats

__all__ = [
    "FORMATS",
    "MX",
    "NVFP4",
    "BlockScaling",
    "CurrentScaling",
    "DelayedScaling",
    "Format",
    "TensorStats",
    "Watcher",
    "compare",
    "measure",
    "quantize",
    "watch",
]

"""The keys under which watched tensors' underflow and overflow are logged, by us or by others."""

import re
from dataclasses import dataclass

from truetally.analysis.curves import Curves
from truetally.keys.names import NUMERICS
from truetally.states.tensor_stats import TensorStats

# Transformer Engine puts a recipe before the statistic, and may put the direction after it.
_PERCENTAGE = re.compile(
    r"(?P<metric>.+)/(?:(?P<recipe>\w+)_)?(?P<measure>underflow|overflow)"
    r"(?:_pct|s%(?P<direction>_columnwise)?)",
    re.DOTALL,
)
_TENSOR = re.compile(
    r"(.+)/(activation|weight|output|gradient|dgrad|wgrad)(?:/([^/]+))?", re.DOTALL
)


@dataclass(frozen=True)
class Cast:
    """A `key` with the `measure`, underflow or overflow, of one layer's tensor in per cent."""

    key: str
    metric: str
    measure: str
    layer: str
    tensor: str
    variant: str  # the target or recipe, where the key names one

    @property
    def name(self) -> str:
        return f"{self.layer}/{self.tensor}" if self.tensor else self.layer

    def target(self, curves: Curves, window: int) -> str:
        """Return the name of the format or recipe, if the log tells."""
        state = None if self.variant else curves.state(self.metric, window)
        return str(state.target) if isinstance(state, TensorStats) else self.variant


def casts_in(curves: Curves) -> list[Cast]:
    casts = []
    for key in curves:
        if "flow" in key and (match := _PERCENTAGE.fullmatch(key)):
            name = match["metric"].removeprefix(NUMERICS)
            parts = _TENSOR.fullmatch(name)
            layer, tensor, target = parts.groups() if parts else (name, "", None)
            variant = (target or match["recipe"] or "") + (match["direction"] or "")
            casts.append(Cast(key, match["metric"], match["measure"], layer, tensor, variant))
    return casts

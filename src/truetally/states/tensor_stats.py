"""What a tensor holds, what a cast would do to it, and where a NaN first appeared."""

import math
from dataclasses import field
from typing import Any

from typing_extensions import Self

from truetally.states.arithmetic import divide
from truetally.states.state import Readings, State, add_fields
from truetally.states.undefined import Undefined

LOWEST_EXPONENT = -127
HIGHEST_EXPONENT = 127

_NONE_FINITE = "no element is finite"
_ALL_ZERO = "no element is finite and non-zero"
_SMALLEST = ("low", "amin", "scale_low")
_LARGEST = ("high", "scale_high", "block_ratio")


class TensorStats(State, kind="tensor_stats"):
    """Statistics of tensors' elements, and of their cast to `target` if there is one.

    `exponents` counts the finite non-zero elements by floor(log2 |x|), before any scaling. Its
    ends, −127 and 127, also take whatever lies beyond them. `format` names the target's elements,
    as a key of `formats.FORMATS` unless it is a format of the user's own. Each element was
    multiplied by a scale from `scale_low` to `scale_high` before the cast.

    >>> ones = TensorStats(finite=2, total=2.0, magnitudes=2.0, low=1.0, high=1.0, amin=1.0)
    >>> readings = (ones + TensorStats(nans=1)).read()
    >>> readings["count"], readings["nans"], readings["mean"], readings["std"]
    (3, 1, 1.0, 0.0)
    """

    settings = ("target", "format")

    target: str = ""
    format: str = ""
    finite: int = 0
    nans: int = 0
    infs: int = 0
    zeros: int = 0
    total: float = 0.0
    magnitudes: float = 0.0  # Σ |x|
    squares: float = 0.0  # Σ (x − mean)², which does not cancel as Σ x² does
    low: float | None = None
    high: float | None = None
    amin: float | None = None  # the smallest magnitude above zero
    exponents: dict[int, int] = field(default_factory=dict)
    underflows: int = 0
    overflows: int = 0
    clipped: int = 0  # above the largest value, even if rounding alone would have brought it back
    subnormals: int = 0
    error: float = 0.0  # Σ (round trip − x)²
    scale_low: float | None = None
    scale_high: float | None = None
    block_ratio: float | None = None  # the largest amax / amin within one block

    def merge(self, other: Self) -> Self:
        merged = {}
        for name, a, b in zip(self.field_names, self.fields(), other.fields(), strict=True):
            if a is None or b is None or name in self.settings:
                merged[name] = b if a is None else a
            elif name in _SMALLEST or name in _LARGEST:
                merged[name] = min(a, b) if name in _SMALLEST else max(a, b)
            else:
                merged[name] = add_fields(a, b)
        if self.finite and other.finite:
            gap = self.total / self.finite - other.total / other.finite
            merged["squares"] += gap * gap * (self.finite * other.finite / merged["finite"])
        return type(self)(**merged)

    def discarded(self) -> Self:
        return type(self)(self.target, self.format, nans=self.nans, infs=self.infs)

    def read(self) -> Readings:
        readings: Readings = {
            "count": self.finite + self.nans + self.infs,
            "zeros": self.zeros,
            "nans": self.nans,
            "infs": self.infs,
        }
        return readings | self._read_values() | (self._read_cast() if self.target else {})

    @property
    def _energy(self) -> float:
        """Σ x²."""
        return self.squares + (self.total / self.finite * self.total if self.finite else 0.0)

    def _read_values(self) -> Readings:
        if self.low is None or self.high is None:
            names = ("min", "max", "mean", "std", "amax", "l1_norm", "l2_norm", "dynamic_range")
            return dict.fromkeys(names, Undefined(_NONE_FINITE))
        amax = max(abs(self.low), abs(self.high))
        variance = divide(self.squares, self.finite - 1, "a spread needs two finite elements")
        return {
            "min": self.low,
            "max": self.high,
            "mean": self.total / self.finite,
            "std": math.sqrt(variance) if self.finite > 1 else variance,
            "amax": amax,
            "l1_norm": self.magnitudes,
            "l2_norm": math.sqrt(self._energy),
            "dynamic_range": (
                math.log2(amax) - math.log2(self.amin) if self.amin else Undefined(_ALL_ZERO)
            ),
        }

    def _read_cast(self) -> Readings:
        nonzero = self.finite - self.zeros
        if not nonzero:
            snr: float = Undefined(_ALL_ZERO)
        elif not self.error:
            snr = math.inf
        else:
            ratio = self._energy / self.error
            snr = 10 * math.log10(ratio) if ratio else -math.inf
        unscaled = Undefined("nothing was scaled")
        readings = {
            "underflows": self.underflows,
            "overflows": self.overflows,
            "subnormals": self.subnormals,
            "underflow_pct": divide(100 * self.underflows, nonzero, _ALL_ZERO),
            "overflow_pct": divide(100 * self.overflows, nonzero, _ALL_ZERO),
            "mse": divide(self.error, self.finite, _NONE_FINITE),
            "snr_db": snr,
            "scale_min": unscaled if self.scale_low is None else self.scale_low,
            "scale_max": unscaled if self.scale_high is None else self.scale_high,
        }
        if self.block_ratio is not None:
            readings["block_dynamic_range"] = math.log2(self.block_ratio)
        return readings


class NamedStats(State, kind="tensor_stats.named"):
    """Chosen statistics of one tensor, under Transformer Engine's names and denominators.

    Each part is the fields of a `TensorStats`, under the names to read from it, space-separated.
    A name may have a recipe before it and `_columnwise` after it.

    >>> cast = TensorStats("e4m3", "e4m3", finite=8, zeros=2, underflows=2)
    >>> NamedStats({"underflows%": cast.fields()}).read()
    {'underflows%': 25.0}
    """

    parts: dict[str, tuple[Any, ...]] = field(default_factory=dict)

    def states(self) -> dict[str, TensorStats]:
        """Return the full statistics behind each group of names."""
        return {names: TensorStats(*fields) for names, fields in self.parts.items()}

    def merge(self, other: Self) -> Self:
        merged = self.states()
        for names, state in other.states().items():
            merged[names] = merged[names] + state if names in merged else state
        return type(self)({names: state.fields() for names, state in merged.items()})

    def discarded(self) -> Self:
        spoiled = {names: s for names, s in self.states().items() if s.nans or s.infs}
        return type(self)({names: state.discarded().fields() for names, state in spoiled.items()})

    def read(self) -> Readings:
        readings: Readings = {}
        for names, state in self.states().items():
            own = state.read()
            unscaled = Undefined("nothing was scaled")
            renamed = {
                "cur_amax": own["amax"],
                "underflows%": divide(100 * state.underflows, own["count"], "there is no element"),
                "overflows%": divide(100 * state.clipped, own["count"], "there is no element"),
                "scale_inv_min": 1 / state.scale_high if state.scale_high else unscaled,
                "scale_inv_max": 1 / state.scale_low if state.scale_low else unscaled,
                "max_blockwise_dynamic_range": own.get("block_dynamic_range", Undefined(_ALL_ZERO)),
            }
            for name in names.split():
                meant = [value for stat, value in renamed.items() if stat in name]
                value = meant[0] if meant else own["mse" if "mse" in name else name]
                if "_max_over_orientations" in name:
                    name = name.removesuffix("_columnwise")
                    value = max(value, readings.get(name, value))
                readings[name] = value
            # The statistics pass over NaN and inf, which must not go unseen.
            for count in ("nans", "infs"):
                if own[count]:
                    readings[count] = max(readings.get(count, 0), own[count])
        return readings


class FirstNonFinite(State, kind="first_nonfinite"):
    """The first watched tensor that held a NaN or inf. It reads as `<layer>/<tensor>`: the step.

    >>> (FirstNonFinite("fc2", "activation", 7, 0) + FirstNonFinite("fc1", "output", 7, 5)).read()
    {'fc1/output': 7}
    """

    layer: str = ""
    tensor: str = ""
    step: int = 0
    order: int = 0  # among the tensors that its rank saw in that step

    def merge(self, other: Self) -> Self:
        # Ranks share no clock. Forward precedes backward, and a layer that made the value is a
        # better answer than one that was handed it, as the next pipeline stage is.
        def precedence(state: Self) -> tuple[object, ...]:
            backward = state.tensor in ("gradient", "dgrad", "wgrad")
            handed = state.tensor in ("activation", "gradient")
            return not state.tensor, state.step, backward, handed, state.order, state.fields()

        return min(self, other, key=precedence)

    def then(self, later: Self) -> Self:
        self.check_mergeable(later)
        return min(self, later, key=lambda state: (not state.tensor, state.step, state.order))

    def discarded(self) -> Self:
        return self

    def read(self) -> Readings:
        return {f"{self.layer}/{self.tensor}": self.step} if self.tensor else {}

"""torchao's tensors and float8 layers. Its private names stand here alone, and it is imported
only once one of its objects has turned up.
"""

import importlib
import math
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from truetally.errors import InputError
from truetally.numerics.targets import HELD_BY
from truetally.private import Private
from truetally.states.formats import FORMATS, Format

_UNWATCHED = "the casts of torchao's float8 layers are not watched"


def _fields(owner: str, paths: str, cost: str) -> dict[str, Private]:
    return {path: Private(f"torchao.{owner}", path, cost) for path in paths.split()}


# What is read of each kind of tensor, of a float8 layer's configuration, and of each cast's.
_TENSORS = {
    kind: _fields(kind, paths, f"the codes of torchao's {kind} are not read")
    for kind, paths in {
        "Float8TrainingTensor": "_data _scale",
        "Float8Tensor": "qdata scale block_size",
        "MXTensor": "qdata scale block_size elem_dtype is_swizzled_scales",
        "NVFP4Tensor": "qdata get_hp_scales block_size",
    }.items()
}
_CONFIG = _fields(
    "float8.Float8LinearConfig",
    "round_scales_to_power_of_2 cast_config_input cast_config_weight cast_config_grad_output "
    "cast_config_input_for_grad_weight cast_config_weight_for_grad_input "
    "cast_config_grad_output_for_grad_weight",
    _UNWATCHED,
)
_CAST = _fields(
    "float8.CastConfig", "scaling_type.name scaling_granularity.name target_dtype", _UNWATCHED
)
_AMAX_TO_SCALE = Private("torchao.float8.float8_utils", "amax_to_scale", _UNWATCHED)
_FROM_BLOCKED = Private(
    "torchao.prototype.mx_formats.utils", "from_blocked", "swizzled MX scales are not compared"
)

# A tensor's first cast, its second, and the backward product that the second is for.
_CASTS = {
    "activation": ("cast_config_input", "cast_config_input_for_grad_weight", "wgrad"),
    "weight": ("cast_config_weight", "cast_config_weight_for_grad_input", "dgrad"),
    "gradient": ("cast_config_grad_output", "cast_config_grad_output_for_grad_weight", "wgrad"),
}


@dataclass(frozen=True)
class Float8Cast:
    """One cast in a `Float8Linear`. Each scale covers `axis` of the matrix, or else all of it."""

    dtype: torch.dtype
    axis: int | None
    powers_of_two: bool
    follows_autocast: bool

    @property
    def format(self) -> Format:
        """What the elements are cast to."""
        return FORMATS[HELD_BY[str(self.dtype)]]

    @property
    def name(self) -> str:
        """The target's name in a report."""
        span = {None: "tensorwise", -1: "rowwise", 0: "columnwise"}[self.axis]
        return f"torchao_{self.format.name}_{span}"

    def operand(self, x: Tensor) -> Tensor:
        """Return the matrix that is cast, turned so that a scale covers whole rows."""
        if self.follows_autocast and torch.is_autocast_enabled():
            x = x.to(torch.get_autocast_dtype("cuda"))  # as the layer does, on any device
        x = x.reshape(-1, x.shape[-1])
        return x.T if self.axis == 0 else x

    def scale(self, amax: Tensor) -> Tensor:
        """Return the scale that torchao gives this amax."""
        scale: Tensor = _AMAX_TO_SCALE.get()(amax, self.dtype, self.powers_of_two)
        return scale


def casts_in(layer: nn.Module, tensor: str) -> dict[str, Float8Cast]:
    """Return what a float8 training layer does to a tensor, by the end of each cast's key."""
    config: Any = getattr(layer, "config", None)
    if type(config).__name__ != "Float8LinearConfig" or tensor not in _CASTS:
        return {}
    first_name, second_name, product = _CASTS[tensor]
    if not (fields := _read(_CONFIG, config)) or not _AMAX_TO_SCALE.get():
        return {}
    given = [_read(_CAST, fields[name]) for name in (first_name, second_name)]
    if not all(given):
        return {}

    def cast(own: dict[str, Any], axis: int) -> Float8Cast | None:
        if own["scaling_type.name"] == "DISABLED":
            return None
        spanned = axis if own["scaling_granularity.name"] == "AXISWISE" else None
        rounded = fields["round_scales_to_power_of_2"]
        return Float8Cast(own["target_dtype"], spanned, rounded, tensor == "activation")

    first, second = cast(given[0], -1), cast(given[1], 0)
    try:  # here, and not in the middle of the user's forward pass
        for made in filter(None, (first, second)):
            made.scale(torch.ones((), device="cpu"))
    except TypeError:
        _AMAX_TO_SCALE.miss()
        return {}
    casts = {"": first, f"/for_{product}": None if second == first else second}
    return {suffix: cast for suffix, cast in casts.items() if cast}


def allow_loading() -> None:
    """Have torchao, if it is installed, tell `torch.load` that its tensors are safe."""
    for name in ("quantization", "float8", "optim", "prototype.mx_formats"):
        with suppress(ImportError):
            importlib.import_module(f"torchao.{name}")


def is_quantized(x: Tensor) -> bool:
    """Whether this holds codes and scales."""
    return hasattr(x, "qdata") or type(x).__name__ in _TENSORS


def cast_values(x: Any) -> Tensor | None:
    """Return what a `Float8TrainingTensor` stands for, as it has no `dequantize`."""
    kind = type(x).__name__
    fields = _read(_TENSORS[kind], x) if kind == "Float8TrainingTensor" else None
    return fields["_data"].float() / fields["_scale"] if fields else None


def codes_and_scales(
    tensor: Any,
) -> tuple[Tensor, str | None, Any, Tensor | None, list[int] | None] | None:
    """Return the codes, their format, the scale or else its inverse, and a block's shape.

    If this torchao keeps them under other names, warn and return `None`.
    """
    kind = type(tensor).__name__
    if kind not in _TENSORS:
        raise InputError(f"compare() does not know {kind}; pass its values with scale= and format=")
    if not (fields := _read(_TENSORS[kind], tensor)):
        return None
    if kind == "Float8TrainingTensor":
        return fields["_data"], None, fields["_scale"], None, None
    codes, block = fields["qdata"], fields["block_size"]
    if kind == "Float8Tensor":
        inverse = fields["scale"]
        return codes, None, None, inverse, None if inverse.numel() == 1 else list(block)
    transposed = codes.ndim > 1 and codes.stride(-2) < codes.stride(-1)
    *leading, length = (tensor.shape[:-2] + tensor.shape[:-3:-1]) if transposed else tensor.shape
    if kind == "NVFP4Tensor":
        format, inverse = "e2m1", fields["get_hp_scales"]()
    else:
        format = HELD_BY[str(fields["elem_dtype"])]
        inverse = fields["scale"].mT if transposed else fields["scale"]
        if fields["is_swizzled_scales"]:
            if not (from_blocked := _FROM_BLOCKED.get()):
                return None
            inverse = from_blocked(inverse, math.prod(leading), length // block)
    inverse = inverse.reshape(*leading, length // block)
    blocks = [1] * tensor.ndim
    blocks[-2 if transposed else -1] = block
    return codes, format, None, inverse.mT if transposed else inverse, blocks


def _read(names: dict[str, Private], holder: object) -> dict[str, Any]:
    """Return all of these attributes, or none if one is missing."""
    fields = {path: name.of(holder, ...) for path, name in names.items()}
    return {} if any(value is ... for value in fields.values()) else fields

"""Turns what users pass into numbers, NumPy arrays, or tensors that stay on their device."""

import math
import numbers
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np


@dataclass(slots=True)
class Batch:
    """Observations that arrive together. Every part has, or broadcasts to, the values' shape."""

    values: Any
    weights: Any = 1
    mask: Any = None
    ids: Any = None
    groups: int = 1
    summed: bool = False  # the values are already multiplied by their weights

    def parts(self) -> tuple[Any, Any, Any, Any]:
        return self.values, self.weights, self.mask, self.ids


def scalar(value: Any) -> Any:
    """Return a host scalar as a builtin `int` or `float`, and anything else as it is."""
    return (SCALARS.get(type(value)) or _learn(type(value)))(value)


def _unchanged(value: Any) -> Any:
    return value


def _from_tensor(tensor: Any) -> Any:
    if tensor.is_cpu and not tensor.ndim:
        number = tensor.item()
        return number if type(number) is float else scalar(number)
    return tensor


SCALARS: dict[type, Callable[[Any], Any]] = {int: _unchanged, float: _unchanged}


def _learn(cls: type) -> Callable[[Any], Any]:
    convert: Callable[[Any], Any] = _unchanged
    if issubclass(cls, numbers.Integral | np.bool_):
        convert = int
    elif issubclass(cls, numbers.Real):
        convert = float
    elif issubclass(cls, _tensor_types()) and not hasattr(cls, "to_local"):
        convert = _from_tensor
    SCALARS[cls] = convert
    return convert


def _tensor_types() -> tuple[type, ...]:
    # Whoever has a tensor has imported torch already.
    torch = sys.modules.get("torch")
    return (torch.Tensor,) if torch else ()


def is_tensor(value: Any) -> bool:
    """Tell a torch tensor, without importing torch."""
    return isinstance(value, _tensor_types())


def operand(value: Any, role: str) -> Any:
    """Return a builtin number, a real NumPy array, or a detached tensor that is not on the CPU."""
    if type(value) is not float and type(value) is not int:
        value = scalar(value.to_local() if hasattr(value, "to_local") else value)
    if type(value) is float or type(value) is int:
        return value
    if is_tensor(value):
        if value.is_complex():
            raise TypeError(f"the {role} must be real, not {value.dtype}")
        value = value.detach().to_dense() if value.is_sparse else value.detach()
        if not value.is_cpu:
            return value
        narrow = value.is_floating_point() and value.element_size() < 4
        # Always a copy: `numpy()` bars a storage from resizing for good, and FSDP resizes weights.
        return (value.float() if narrow else value.clone()).numpy(force=True)
    if isinstance(value, np.ndarray | np.generic | list | tuple | range):
        if hasattr(value, "compressed"):
            raise TypeError(f"the {role} is a masked array: pass its .data, with mask=~its.mask")
        if isinstance(value, list | tuple) and any(map(is_tensor, value)):
            return _stacked([operand(item, role) for item in value])
        array = np.asarray(value)
        if array.dtype.kind in "fO" and _only_integers(value):
            # Either empty, or too large for int64 and still exact.
            return np.asarray(value, dtype=object if array.size else np.int64)
        if array.dtype.kind not in "biuf" and np.can_cast(array.dtype, np.float64):
            array = array.astype(np.float64)  # the bfloat16 and FP8 of ml_dtypes
        if array.dtype.kind in "biuf":
            return array if array.ndim else scalar(array[()])
        raise TypeError(f"the {role} must hold real numbers, not {array.dtype}")
    raise TypeError(f"the {role} must be a number, array or tensor, not {type(value).__name__}")


def _stacked(parts: list[Any]) -> Any:
    device = next((part.device for part in parts if is_tensor(part)), None)
    if device is None:
        return np.asarray(parts)
    from truetally.recording.device.transfer import stack

    return stack(parts, device)


def _only_integers(value: Any) -> bool:
    if isinstance(value, list | tuple | range):
        return all(map(_only_integers, value))
    return isinstance(value, int)


def is_integer(part: Any) -> bool:
    """Tell whether an operand holds integers or booleans."""
    if isinstance(part, np.ndarray):
        return bool(part.dtype.kind != "f")
    return not part.is_floating_point() if is_tensor(part) else isinstance(part, int)


def shape_of(part: Any) -> tuple[int, ...]:
    """Return an operand's shape, which is empty for a number."""
    return tuple(getattr(part, "shape", ()))


def batch(
    values: Any,
    weights: Any = 1,
    mask: Any = None,
    ids: Any = None,
    groups: int = 1,
    summed: bool = False,
) -> Batch:
    """Convert one call's arguments, and refuse shapes that do not belong together."""
    made = Batch(
        operand(values, "total" if summed else "value"),
        operand(weights, "weight"),
        None if mask is None else operand(mask, "mask"),
        None if ids is None else operand(ids, "group id"),
        groups,
        summed,
    )
    shape = shape_of(made.values)
    for role, part in zip(("weight", "mask", "group id"), made.parts()[1:], strict=True):
        other = shape_of(part)
        if other and other != shape:
            shape = _broadcast(shape, other, role)
    if summed and not math.prod(shape) == _size(made.values) == _size(made.weights):
        raise ValueError(
            f"each total needs a weight of its own, but the shapes are {shape_of(made.values)} "
            f"and {shape_of(made.weights)}; sum them first"
        )
    if ids is not None and not is_integer(made.ids):
        raise TypeError("by= takes integer group ids, each an index into labels")
    if shape and math.prod(shape) == 1 and mask is None and ids is None:
        # One element takes the way of scalars, which costs a device a single kernel.
        made.values, made.weights = _only_element(made.values), _only_element(made.weights)
    return made


def _size(part: Any) -> int:
    return math.prod(shape_of(part))


def _only_element(part: Any) -> Any:
    if isinstance(part, np.ndarray):
        return scalar(part.item())
    return part.reshape(()) if shape_of(part) else part


def is_device_scalar(part: Any) -> bool:
    """Tell a plain, real, 0-d tensor that is not on the CPU."""
    is_plain = SCALARS.get(type(part)) is _from_tensor
    return is_plain and not (part.ndim or part.is_cpu or part.is_complex())


def _broadcast(shape: tuple[int, ...], other: tuple[int, ...], role: str) -> tuple[int, ...]:
    # [n] against [n, 1] would count every value n times, so the values never grow an axis.
    fits = len(other) <= len(shape) and all(
        m in (1, n) for n, m in zip(shape[::-1], other[::-1], strict=False)
    )
    if shape and not fits:
        raise ValueError(f"a {role} of shape {other} does not fit values of shape {shape}")
    return shape or other

"""Turns what users pass into numbers, NumPy arrays, or tensors that stay on their device."""

import math
import numbers
import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from truetally.reduce.cells import NEGATIVE_WEIGHT, Form
from truetally.states.reductions import LATEST, SUMS, Batch

# Up to this many elements, a copy is the quickest way from a CPU tensor to an array.
_COPY_AT_MOST = 1 << 15


def scalar(value: Any) -> Any:
    """Return a host scalar as a builtin `int` or `float`, and anything else as it is."""
    return SCALARS[type(value)](value)


def _unchanged(value: Any) -> Any:
    return value


def _from_tensor(tensor: Any) -> Any:
    if tensor.is_cpu and not tensor.ndim:
        number = tensor.item()
        return number if type(number) is float else scalar(number)
    return tensor


class _Converters(dict[type, Callable[[Any], Any]]):
    def __missing__(self, cls: type) -> Callable[[Any], Any]:
        convert: Callable[[Any], Any] = _unchanged
        if issubclass(cls, numbers.Integral | np.bool_):
            convert = int
        elif issubclass(cls, numbers.Real):
            convert = float
        elif issubclass(cls, _tensor_types()) and not hasattr(cls, "to_local"):
            convert = _from_tensor
        return self.setdefault(cls, convert)


# What `scalar` does, by type.
SCALARS = _Converters()


def _tensor_types() -> tuple[type, ...]:
    # Whoever has a tensor has imported torch already.
    torch = sys.modules.get("torch")
    return (torch.Tensor,) if torch else ()


def is_tensor(value: Any) -> bool:
    """Tell a torch tensor, without importing torch."""
    return type(value) is not np.ndarray and isinstance(value, _tensor_types())


def local(value: Any) -> Any:
    """Return this rank's part of a tensor, outside autograd, and anything else as an operand."""
    if not is_tensor(value):
        return value if value is None else operand(value, "input")
    return (value.to_local() if hasattr(value, "to_local") else value).detach()


def operand(value: Any, role: str) -> Any:
    """Return a builtin number, a real NumPy array, or a detached tensor that is not on the CPU.

    An array may share the caller's memory.
    """
    if type(value) is np.ndarray and value.ndim and value.dtype.kind in "biuf":
        return value
    value = SCALARS[type(value)](value)
    if type(value) is float or type(value) is int:
        return value
    if SCALARS[type(value)] is _from_tensor:
        return _from_array_tensor(value, role)
    if is_tensor(value):
        return operand(local(value), role)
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


def aligned(inputs: Sequence[Any]) -> list[Any]:
    """Return the inputs as NumPy arrays or, if one is on a device, as tensors there.

    `None` stays as it is. What no tensor holds exactly, such as text, stays on the host.
    """
    parts: list[Any] = [part if part is None else _array(part) for part in inputs]
    device = next((part.device for part in parts if is_tensor(part)), None)
    if device is None:
        return parts
    from truetally.reduce.transfer import upload

    stays = [p is None or (isinstance(p, np.ndarray) and p.dtype in ("O", "u8")) for p in parts]
    return [p if stay else upload(p, device) for p, stay in zip(parts, stays, strict=True)]


def _array(value: Any) -> Any:
    if _holds_text(value):
        return np.array(value, dtype=object)
    part = operand(value, "input")
    return part if is_tensor(part) else np.asarray(part)


def _holds_text(value: Any) -> bool:
    if isinstance(value, np.ndarray):
        return value.dtype.kind in "UT" or (value.dtype == object and _holds_text(value.tolist()))
    if isinstance(value, list | tuple):
        return any(map(_holds_text, value))
    return isinstance(value, str)


def _keys(keys: Any, shape: tuple[int, ...]) -> Any:
    """Return an array or a tensor of integers or strings, one for each value of this shape."""
    keys = _array(keys)
    if not is_tensor(keys) and keys.dtype == object:
        plain = [str.__str__(k) if isinstance(k, str) else scalar(k) for k in keys.flat]
        whole = all(type(key) in (int, str) for key in plain)
        keys = np.array(plain, dtype=object).reshape(keys.shape) if whole else keys
    else:
        whole = is_integer(keys) or not math.prod(keys.shape)
    if not whole:
        raise TypeError("ids are integers or strings")
    if keys.ndim not in (0, len(shape)) and (shape or keys.shape != (1,)):
        # Against values of [problems, samples], ids of [problems] would run along the wrong axis.
        raise ValueError(
            f"ids of shape {shape_of(keys)} need as many axes as values of shape {shape}; "
            "for an id to each row, give them the shape (rows, 1)"
        )
    return keys


def floats_on_the_host(values: Any, mask: Any) -> tuple[Any, Any] | None:
    """Return plain arrays of floats and of any boolean mask of their shape, if these are such."""
    values = host_array(values)
    if values is None or values.dtype.kind != "f":
        return None
    if mask is None:
        return values, None
    mask = host_array(mask)
    fits = mask is not None and mask.dtype == bool and mask.shape == values.shape
    return (values, mask) if fits else None


def host_array(part: Any) -> Any:
    """Return a plain array or CPU tensor as an array, and for anything else `None`."""
    if SCALARS[type(part)] is _from_tensor and part.is_cpu and not part.dtype.is_complex:
        return _from_array_tensor(part, "value")
    return part if type(part) is np.ndarray else None


def _from_array_tensor(tensor: Any, role: str) -> Any:
    dtype = tensor.dtype
    if dtype.is_complex:
        raise TypeError(f"the {role} must be real, not {dtype}")
    if tensor.requires_grad or tensor.is_sparse:
        tensor = tensor.detach().to_dense()
    if not tensor.is_cpu:
        # Apple's GPUs have no float64 to count in.
        return operand(tensor.cpu(), role) if tensor.is_mps else tensor
    if dtype.is_floating_point and dtype.itemsize < 4:
        return tensor.float().numpy()
    # `numpy()` bars a storage from resizing for good, and FSDP resizes weights.
    if tensor.numel() <= _COPY_AT_MOST or type(tensor) not in _tensor_types():
        return tensor.clone().numpy()
    return np.from_dlpack(tensor.resolve_neg())


def _stacked(parts: list[Any]) -> Any:
    device = next((part.device for part in parts if is_tensor(part)), None)
    if device is None:
        return np.asarray(parts)
    from truetally.reduce.transfer import stack

    return stack(parts, device)


def _only_integers(value: Any) -> bool:
    if isinstance(value, list | tuple | range):
        return all(map(_only_integers, value))
    if isinstance(value, np.ndarray) and value.dtype == object:
        return _only_integers(value.tolist())
    return isinstance(value, int)


def is_integer(part: Any) -> bool:
    """Tell whether an operand holds integers or booleans."""
    if isinstance(part, np.ndarray):
        return bool(part.dtype.kind != "f")
    return not part.is_floating_point() if is_tensor(part) else isinstance(part, int)


def shape_of(part: Any) -> tuple[int, ...]:
    """Return an operand's shape, which is empty for a number."""
    return tuple(getattr(part, "shape", ()))


def is_weighted(batch: Batch) -> bool:
    """Tell whether a batch has any weights but the default."""
    return type(batch.weights) is not int or batch.weights != 1


def form_of(batch: Batch) -> Form:
    """Return how the rows of a checked batch are to be read."""
    weighted = is_weighted(batch)
    # Integers and floats share the cells of the latest value, to keep their order.
    integer = is_integer(batch.weights if weighted else batch.values) and batch.reductions < LATEST
    return Form(batch.reductions, integer, weighted, batch.groups, batch.bins, batch.refusal)


def check(batch: Batch) -> Any:
    """Make operands of a batch's parts, and refuse those that do not belong together.

    Returns one of its tensors that lie on a device, or `None` if all is on the host.
    """
    values = batch.values = operand(batch.values, "total" if batch.summed else "value")
    is_bare = batch.mask is batch.by is batch.keys is None and not is_weighted(batch)
    if is_bare and batch.reductions < LATEST and not (batch.summed or batch.bins):
        return values if is_tensor(values) else None  # there is nothing for it to disagree with
    batch.weights = operand(batch.weights, "weight")
    batch.mask = None if batch.mask is None else operand(batch.mask, "mask")
    batch.by = None if batch.by is None else operand(batch.by, "group id")
    batch.keys = None if batch.keys is None else _keys(batch.keys, shape_of(values))
    others, shape = (batch.weights, batch.mask, batch.by, batch.keys), shape_of(values)
    for role, part in zip(("weight", "mask", "group id", "list of ids"), others, strict=True):
        if (other := shape_of(part)) and other != shape:
            shape = fit(shape, other, role)
    sizes = {math.prod(shape), math.prod(shape_of(values)), math.prod(shape_of(batch.weights))}
    if batch.summed and len(sizes) > 1:
        raise ValueError(
            f"each total needs a weight of its own, but the shapes are {shape_of(values)} "
            f"and {shape_of(batch.weights)}; sum them first"
        )
    if batch.by is not None and not (is_integer(batch.by) and batch.groups > 0):
        raise TypeError("by= takes integer group ids, each an index into labels")
    if batch.bins and not is_integer(values):
        raise TypeError("a histogram with bins counts integers, each the index of a bin")
    if batch.reductions != SUMS and is_weighted(batch):
        raise TypeError("only sums take weights")
    if batch.reductions & LATEST and (math.prod(shape) != 1 or batch.mask is not None):
        raise ValueError(f"it takes one number and no mask, not an array of shape {shape}")
    if batch.mask is None and not is_tensor(batch.weights) and _any(batch.weights < 0):
        raise ValueError(NEGATIVE_WEIGHT)
    return next(filter(is_tensor, (values, *others)), None)


def _any(flags: Any) -> bool:
    return flags if type(flags) is bool else bool(flags.any())


def fit(shape: tuple[int, ...], other: tuple[int, ...], role: str) -> tuple[int, ...]:
    """Return the shape that values take along with another part, or refuse that part."""
    # [n] against [n, 1] would count every value n times, so the values never grow an axis.
    fits = len(other) <= len(shape) and all(
        m in (1, n) for n, m in zip(shape[::-1], other[::-1], strict=False)
    )
    if shape and not fits:
        raise ValueError(f"a {role} of shape {other} does not fit values of shape {shape}")
    return shape or other

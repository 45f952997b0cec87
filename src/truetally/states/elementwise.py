"""Lets a kind's `observe` be written once, for NumPy's arrays and for tensors on a device."""

import sys
from types import ModuleType
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    from torch import Tensor

Array: TypeAlias = "NDArray[Any] | Tensor"

IGNORED = -100  # the target that torch's losses leave out


def library(array: Array) -> ModuleType:
    """Return `numpy` or `torch`, for the functions that they spell alike."""
    return np if isinstance(array, np.ndarray | np.generic) else sys.modules["torch"]


def refuse_text(*arrays: Array) -> None:
    """Raise for text, which an input may hold only as the keys of a batch."""
    for array in arrays:
        if array.dtype == object and any(isinstance(item, str) for item in array.reshape(-1)):
            raise TypeError("it takes numbers, not text")


def cast(array: Array, dtype: str) -> Array:
    """Convert to the dtype of this name."""
    if isinstance(array, np.ndarray | np.generic):
        with np.errstate(invalid="ignore"):
            return array.astype(dtype, copy=False)
    converted: Tensor = array.to(getattr(library(array), dtype))
    return converted


def as_ids(array: Array, stray: int = -1) -> Array:
    """Convert to int64, with `stray` for what is no whole number, so that no bin takes it."""
    ids = cast(array, "int64")
    floating = (
        array.dtype.kind == "f" if isinstance(array, np.ndarray) else array.is_floating_point()
    )
    return library(array).where(ids == array, ids, stray) if floating else ids


def positions(like: Array, count: int) -> Array:
    """Return 0 to `count - 1`, where `like` lies."""
    if isinstance(like, np.ndarray):
        return np.arange(count)
    numbers: Tensor = library(like).arange(count, device=like.device)
    return numbers


def pick(rows: Array, columns: Array) -> Array:
    """Return one element along the last axis of each row."""
    if isinstance(rows, np.ndarray):
        return np.take_along_axis(rows, np.asarray(columns)[..., None], -1)[..., 0]
    picked: Tensor = library(rows).gather(rows, -1, columns[..., None])[..., 0]
    return picked

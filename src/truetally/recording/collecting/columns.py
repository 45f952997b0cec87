"""Packs a call's columns as MessagePack, and joins many calls' again. Nothing is pickled."""

import io
import itertools
import numbers
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import msgpack
import numpy as np

from truetally.recording.deferred import Deferred
from truetally.reduce.operands import is_tensor, local, operand, shape_of
from truetally.states.collected import Rows

# What MessagePack lacks. An array or a tensor is an index among those of its call.
_ARRAY, _TENSOR, _TUPLE, _BIG_INTEGER = range(4)


class Call(NamedTuple):
    """A call's mask and columns, packed but for the arrays and tensors in them."""

    outline: bytes
    arrays: list[Any]

    @classmethod
    def of(cls, columns: Sequence[Any], mask: Any) -> "Call":
        """Check a call. Its arrays are still the caller's."""
        if not columns:
            raise TypeError("it takes a function, and then one or more columns")
        columns = [*map(_column, columns)]
        if mask is not None:
            mask = _column(operand(mask, "mask"))
            mask = np.array(mask) if isinstance(mask, list) else mask
            for column in columns:
                shape = (len(column),) if isinstance(column, list) else shape_of(column)
                if shape[: mask.ndim] != shape_of(mask):
                    raise ValueError(
                        f"a mask of shape {shape_of(mask)} does not fit the first axes of a "
                        f"column of shape {shape}"
                    )
        arrays: list[Any] = []
        return cls(_outline([mask, *columns], arrays), arrays)

    @property
    def size(self) -> int:
        """About how many bytes it packs into."""
        return len(self.outline) + sum(map(_size, self.arrays))

    def recorded(self) -> "Rows | Copies":
        """Copy the data, without waiting for a device."""
        arrays = [_copy(array) if is_tensor(array) else array.copy() for array in self.arrays]
        own = Call(self.outline, arrays)
        return Copies((own,), self.size) if any(map(is_tensor, arrays)) else Rows((own.packed(),))

    def packed(self) -> bytes:
        """Encode a call whose arrays are all NumPy's."""
        arrays = [(array.dtype.str, array.shape, array.tobytes()) for array in self.arrays]
        data: bytes = msgpack.packb((self.outline, arrays))
        return data


@dataclass(frozen=True, eq=False, repr=False)
class Copies(Deferred):
    """Calls whose tensors wait on a device. They nest, so that a merge copies no list."""

    parts: tuple["Call | Copies", ...]
    size: int

    def merge_key(self) -> Hashable:
        return Copies

    def tensors(self) -> list[Any]:
        return [array for call in self._calls() for array in call.arrays if is_tensor(array)]

    def then(self, later: "Copies") -> "Copies":
        return Copies((self, later), self.size + later.size)

    def settle(self, arrays: Sequence[Any]) -> Rows:
        rest = iter(arrays)
        calls = (
            Call(outline, [next(rest) if is_tensor(array) else array for array in own])
            for outline, own in self._calls()
        )
        return Rows((b"".join(map(Call.packed, calls)),))

    def _calls(self) -> Iterator[Call]:
        stack: list[Call | Copies] = [self]
        while stack:
            if isinstance(part := stack.pop(), Call):
                yield part
            else:
                stack += reversed(part.parts)


def unpacked(rows: Rows) -> list[list[Any]]:
    """Return the unmasked columns of each call that has any rows."""
    calls = []
    streams = (msgpack.Unpacker(io.BytesIO(chunk), max_buffer_size=0) for chunk in rows.chunks)
    for outline, packed in itertools.chain.from_iterable(streams):
        arrays = [np.frombuffer(bytearray(data), t).reshape(shape) for t, shape, data in packed]
        mask, *columns = _filled(outline, arrays)
        if mask is not None:
            columns = [_kept(column, np.asarray(mask) != 0) for column in columns]
        if any(map(len, columns)):
            calls.append(columns)
    if len(counts := sorted(set(map(len, calls)))) > 1:
        raise ValueError(f"some calls gave {counts[0]} columns, and others {counts[-1]}")
    return calls


def row_shapes(columns: Sequence[Any]) -> list[tuple[int, ...]]:
    """Return what must be alike in calls that are joined."""
    return [shape_of(column)[1:] for column in columns]


def joined(calls: Sequence[Sequence[Any]]) -> list[Any]:
    """Return each column's rows: a tensor if any call gave one, or else an array, or a list."""
    return [_joined(parts) for parts in zip(*calls, strict=True)]


def _joined(parts: Sequence[Any]) -> Any:
    parts = [part for part in parts if len(part)] or parts[:1]
    if all(isinstance(part, list) for part in parts):
        return list(itertools.chain.from_iterable(parts))
    arrays = [np.asarray(part) for part in parts]
    if len(shapes := sorted(set(row_shapes(arrays)))) > 1:
        raise ValueError(
            f"one column has rows of shape {shapes[0]} and of shape {shapes[-1]}; pass lists, "
            "or a mask= that picks out the elements"
        )
    whole = np.concatenate(arrays)
    return _tensor(whole) if any(map(is_tensor, parts)) else whole


def _column(given: Any) -> Any:
    """Return a tensor, an array or a list. One number or string is one row."""
    if is_tensor(given):
        return given if given.ndim else given[None]
    if isinstance(given, list | tuple | range):
        return list(given)
    if isinstance(given, str | bytes | numbers.Real):
        return [given]
    if hasattr(given, "compressed"):
        raise TypeError("a column is a masked array: pass its .data, with mask=~its.mask")
    if not hasattr(given, "__array__"):
        raise TypeError(f"a column is a tensor, an array or a list, not {type(given).__name__}")
    array = np.atleast_1d(np.asarray(given))
    return array.tolist() if array.dtype.hasobject else array


def _outline(value: Any, arrays: list[Any]) -> bytes:
    def plain(item: Any) -> Any:
        if isinstance(item, np.ndarray | np.generic) and item.dtype.kind == "V":
            item = operand(item, "column")  # the bfloat16 and FP8 of ml_dtypes, or an error
        if is_tensor(item) or (isinstance(item, np.ndarray) and not item.dtype.hasobject):
            arrays.append(item)
            index = (len(arrays) - 1).to_bytes(4, "big")
            return msgpack.ExtType(_TENSOR if is_tensor(item) else _ARRAY, index)
        if isinstance(item, tuple):
            return msgpack.ExtType(_TUPLE, _outline(list(item), arrays))
        if type(item) is int:
            return msgpack.ExtType(_BIG_INTEGER, hex(item).encode())
        if isinstance(item, np.ndarray | np.generic):
            return item.tolist()
        for cls, convert in _BUILTINS.items():
            if isinstance(item, cls):
                return convert(item)
        raise TypeError(
            f"a row holds a {type(item).__name__}; rows are numbers, strings, None, tensors, "
            "arrays, and lists, tuples or dicts of those"
        )

    packer = msgpack.Packer(default=plain, strict_types=True, unicode_errors="surrogatepass")
    data: bytes = packer.pack(value)
    return data


_BUILTINS: dict[Any, Any] = {str: str.__str__, int: int, float: float, list: list, Mapping: dict}


def _filled(outline: bytes, arrays: Sequence[Any]) -> Any:
    def restored(code: int, data: bytes) -> Any:
        if code == _TUPLE:
            return tuple(_filled(data, arrays))
        if code == _BIG_INTEGER:
            return int(data, 16)
        array = arrays[int.from_bytes(data, "big")]
        return _tensor(array) if code == _TENSOR else array

    return msgpack.unpackb(
        outline, ext_hook=restored, strict_map_key=False, unicode_errors="surrogatepass"
    )


def _is_narrow(tensor: Any) -> bool:
    """NumPy lacks most floats of under 32 bits, and a metric overflows in the other."""
    return is_tensor(tensor) and tensor.is_floating_point() and tensor.itemsize < 4


def _size(array: Any) -> int:
    part = local(array) if hasattr(array, "to_local") else array
    count: int = part.numel() if is_tensor(part) else part.size
    return count * (4 if _is_narrow(part) else int(part.itemsize))


def _copy(tensor: Any) -> Any:
    from truetally.reduce.transfer import follow

    follow(tensor.device)
    tensor = local(tensor).to_dense()
    copy = tensor.float() if _is_narrow(tensor) else tensor.clone()
    return copy.numpy() if copy.is_cpu else copy


def _tensor(array: Any) -> Any:
    import torch

    return torch.from_numpy(array)


def _kept(column: Any, mask: Any) -> Any:
    if isinstance(column, list):
        return list(itertools.compress(column, mask))
    return column[_tensor(mask) if is_tensor(column) else mask]

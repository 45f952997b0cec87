"""The scalars in TensorBoard's event files, with the `tensorboard` package and without torch."""

import heapq
import struct
from collections.abc import Callable, Iterator
from functools import lru_cache
from pathlib import Path
from typing import Any, BinaryIO

from truetally import limits
from truetally.errors import InputError, missing_extra
from truetally.importers.records import LINE, Collector, Log, Record, Row
from truetally.importers.stores.series import store, tagged
from truetally.runlog.lines import Damage

FORMAT = store("TensorBoard", step="_step")

# Keras and fairseq give each split a folder of its own.
_SPLITS = {"train_inner": "", "train": "", "test": "test/"} | dict.fromkeys(
    ("val", "valid", "validation", "eval"), "valid/"
)
_HEADER, _CHECKSUM = struct.Struct("<QI"), struct.Struct("<I")
_MAGIC = b"brain.Event:"


def recognises(start: bytes) -> bool:
    """Say whether a file that starts so holds events, whatever its name."""
    return _MAGIC in start and start[4:8] == bytes(4)


def event_files(folder: Path) -> list[Path]:
    """Return the event files of a folder and of its splits' folders, oldest first."""
    places = [folder, *(folder / split for split in _SPLITS)]
    files = [file for place in places for file in place.glob("*tfevents*") if file.is_file()]
    return sorted(files, key=lambda file: file.name)  # a name begins with the time


def read(path: Path, damage: Damage) -> list[Log]:
    """Read the events of all files in the order of their times, as if they were one log."""
    files = event_files(path) if path.is_dir() else [path]
    has_intervals = any(file.parent.name == "train_inner" for file in files)

    def events(file: Path) -> Iterator[tuple[float, Row]]:
        split = file.parent.name if path not in (file, file.parent) else ""
        prefix = "epoch/" if split == "train" and has_intervals else _SPLITS.get(split, "")
        for time, step, tags in _scalars(file, damage):
            if row := {prefix + tag: value for tag, value in tagged(tags).items()}:
                yield time, {"_step": step} | row

    collector = Collector()
    in_time = heapq.merge(*map(events, files), key=lambda event: event[0])
    for number, (_, row) in enumerate(in_time, start=1):
        collector.add(number * LINE, Record(FORMAT, row))
    return [Log(collector.records())]


def _scalars(path: Path, damage: Damage) -> Iterator[tuple[float, int, Row]]:
    try:
        from google.protobuf.message import DecodeError
        from tensorboard.compat.proto.event_pb2 import Event
        from tensorboard.compat.tensorflow_stub.pywrap_tensorflow import masked_crc32c
    except ImportError:
        raise InputError(f"cannot read {path}: {missing_extra('tensorboard')}") from None
    with path.open("rb") as file:
        for number, data, checksum in _records(file, masked_crc32c, damage):
            try:
                event = Event.FromString(data)
            except (DecodeError, UnicodeDecodeError):
                damage.note(number)
                continue
            values = ((value.tag, _scalar(value)) for value in event.summary.value)
            row = {tag: value for tag, value in values if value is not None}
            # The checksum is slow to take, so images and histograms go without.
            if row and (event.step < 0 or masked_crc32c(data) != checksum):
                damage.note(number)
            elif row:
                yield event.wall_time, event.step, row


def _records(
    file: BinaryIO, checksum: Callable[[bytes], int], damage: Damage
) -> Iterator[tuple[int, bytes, int]]:
    """Yield each record's number, bytes and checksum. After a broken length none can be found."""
    length_checksum = lru_cache(maxsize=1024)(checksum)
    number = 0
    while header := file.read(_HEADER.size):
        number += 1
        length, expected = _HEADER.unpack(header.ljust(_HEADER.size))
        if expected != length_checksum(header[:8]) or length > limits.LINE_BYTES:
            damage.note(number)
            return
        data, end = file.read(length), file.read(_CHECKSUM.size)
        if len(end) < _CHECKSUM.size:
            damage.note(number)
            return
        yield number, data, _CHECKSUM.unpack(end)[0]


def _scalar(value: Any) -> float | None:
    kind = value.WhichOneof("value")
    if kind == "simple_value":
        return float(value.simple_value)
    if kind != "tensor" or value.tensor.tensor_shape.dim:
        return None
    tensor = value.tensor
    for listed in (tensor.float_val, tensor.double_val, tensor.int_val, tensor.int64_val):
        if listed:
            return listed[0]  # type: ignore[no-any-return]
    code = {1: "<f", 2: "<d", 3: "<i", 9: "<q"}.get(tensor.dtype)  # TensorFlow's dtype numbers
    if code is None or len(tensor.tensor_content) != struct.calcsize(code):
        return None
    return struct.unpack(code, tensor.tensor_content)[0]  # type: ignore[no-any-return]

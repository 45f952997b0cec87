"""The scalars in TensorBoard's event files, with the `tensorboard` package and without torch."""

import os
import re
import struct
from collections.abc import Callable, Iterator
from functools import cache, lru_cache
from pathlib import Path
from typing import Any, BinaryIO

from truetally import limits
from truetally.errors import InputError, missing_extra
from truetally.runlog.importers.lightning import counts_batches, metric_key
from truetally.runlog.importers.timeline import Row, Timeline, as_step
from truetally.runlog.lines import Damage
from truetally.runlog.run import Attempt

# Keras and fairseq give each split a folder of its own.
_SPLITS = {"train_inner": "", "train": "", "test": "test/"} | dict.fromkeys(
    ("val", "valid", "validation", "eval"), "valid/"
)
_SPLIT_LAST = re.compile(r"([^/]+)/(train|val|valid|validation|eval|test)", re.IGNORECASE)
_HEADER, _CHECKSUM = struct.Struct("<QI"), struct.Struct("<I")
_MAGIC = b"brain.Event:"


def recognises(path: Path) -> bool:
    """Say whether this is a folder of events, or an event file under any name."""
    if not os.path.isfile(path):  # looking into a pipe would use it up
        return os.path.isdir(path)
    try:
        with path.open("rb") as file:
            start = file.read(64)
    except OSError:
        return False
    return _MAGIC in start and start[4:8] == bytes(4)


def event_files(folder: Path) -> list[Path]:
    """Return the event files of a folder and of its splits' folders, oldest first."""
    places = [folder, *(folder / split for split in _SPLITS)]
    files = [file for place in places for file in place.glob("*tfevents*") if file.is_file()]
    return sorted(files, key=lambda file: file.name)  # a name begins with the time


def parse(path: Path) -> list[Attempt]:
    files = event_files(path) if path.is_dir() else [path]
    has_intervals = any(file.parent.name == "train_inner" for file in files)
    timeline, key_of = Timeline(), cache(_key)
    latest: dict[str, int] = {}
    for file in files:
        split = file.parent.name if path not in (file, file.parent) else ""
        prefix = "epoch/" if split == "train" and has_intervals else _SPLITS.get(split, "")
        # Within one file a tag may count what it likes. Only a new file can mean a restart.
        before, damage = latest.copy(), Damage(file, "record")
        for step, tags in _scalars(file, damage):
            if counts_batches(tags) or "hp_metric" in tags:
                continue
            row = {prefix + key_of(tag): value for tag, value in tags.items()}
            if any(step < before.pop(key, step) for key in row):
                timeline.rewind(step)
                before, latest = {}, {}
            latest.update(dict.fromkeys(row, step))
            timeline.add(step, row)
        damage.warn()
    return timeline.attempts()


def _key(tag: str) -> str:
    if match := _SPLIT_LAST.fullmatch(tag):  # such as "Loss/train"
        tag = f"{match[2]}/{match[1]}".lower()
    if tag.startswith("train/train_"):  # the Trainer's averages over the whole run
        return f"run/{tag.removeprefix('train/train_')}"
    tag = {"lm loss": "loss", "lm loss validation": "valid/loss"}.get(tag, tag)
    return tag if tag.startswith(("valid/", "numerics/")) else metric_key(tag)


def _scalars(path: Path, damage: Damage) -> Iterator[tuple[int, Row]]:
    try:
        from google.protobuf.message import DecodeError
        from tensorboard.compat.proto.event_pb2 import Event
        from tensorboard.compat.tensorflow_stub.pywrap_tensorflow import masked_crc32c
    except ImportError:
        raise InputError(f"cannot read {path}: {missing_extra('tensorboard')}") from None
    try:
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
                step = as_step(event.step)
                if row and (step is None or masked_crc32c(data) != checksum):
                    damage.note(number)
                elif row and step is not None:
                    yield step, row
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None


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

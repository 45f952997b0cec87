"""The `.wandb` file of a run, offline or not, with the records that the `wandb` package defines.

The file is a LevelDB log. The package reads that only in its helper process, so it is read here.
"""

import json
import struct
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from truetally.errors import InputError, missing_extra
from truetally.importers.records import LINE, Collector, Log, Record
from truetally.importers.settings import typed
from truetally.importers.stores.series import store, tagged
from truetally.importers.syntax.mappings import row_of
from truetally.runlog.lines import Damage
from truetally.runlog.run import Failure

FORMAT = store("Weights & Biases", step=None)
MAGIC = b":W&B"

_BLOCK = 32768
_HEADER = struct.Struct("<IHB")  # the file's own is as long
_WHOLE, _FIRST, _LAST = 1, 2, 4
_INTERRUPTED = 255


def read(path: Path, damage: Damage) -> list[Log]:
    try:
        from google.protobuf.message import DecodeError
        from wandb.proto import wandb_internal_pb2
    except ImportError:
        raise InputError(f"cannot read {path}: {missing_extra('wandb')}") from None
    collector, log, config = Collector(), Log([]), {}
    with path.open("rb") as file:
        for number, data in _records(file, damage):
            try:
                record = vars(wandb_internal_pb2)["Record"].FromString(data)
                items = record.history.item
                fields = {i.key or "/".join(i.nested_key): json.loads(i.value_json) for i in items}
                for item in (*record.run.config.update, *record.config.update):
                    config[item.key or ".".join(item.nested_key)] = json.loads(item.value_json)
            except (DecodeError, ValueError):
                damage.note(number)
                continue
            # A histogram or an image is an object with a type, or the fields of one.
            media = tuple(key.removesuffix("_type") for key in fields if key.endswith("/_type"))
            fields = {
                key: value
                for key, value in fields.items()
                if not key.startswith((*media, "_runtime", "_timestamp"))
                and not (isinstance(value, dict) and "_type" in value)
            }
            if len(row := tagged(row_of(fields))) > 1:
                collector.add(number * LINE, Record(FORMAT, row))
            elif record.HasField("exit") and not (code := record.exit.exit_code):
                log.notices.endings.append(number)
            elif record.HasField("exit"):
                text = f"The program exited with status {code}"
                log.notices.errors.append(
                    Failure("killed", f"{text} (KeyboardInterrupt)", number)
                    if code == _INTERRUPTED
                    else Failure("traceback", text, number)
                )
    log.records = collector.records()
    log.config = typed({k: value for k, value in config.items() if not k.startswith("_wandb")})
    return [log]


def _records(file: BinaryIO, damage: Damage) -> Iterator[tuple[int, bytes]]:
    """Yield each record's number and bytes. After damage, the next block is sound again."""
    number, place = 0, _HEADER.size
    pieces: list[bytes] = []
    while block := file.read(_BLOCK):
        while place + _HEADER.size <= len(block) and any(block[place : place + _HEADER.size]):
            checksum, length, part = _HEADER.unpack_from(block, place)
            place += _HEADER.size + length
            data = block[place - length : place]
            number += part in (_WHOLE, _FIRST)
            if zlib.crc32(bytes([part]) + data) != checksum:
                damage.note(number)
                pieces = []
                break
            pieces = [data] if part in (_WHOLE, _FIRST) else pieces and [*pieces, data]
            if pieces and part in (_WHOLE, _LAST):
                yield number, b"".join(pieces)
                pieces = []
        place = 0

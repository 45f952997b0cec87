"""What one rank tells the others at a flush, as MessagePack. Nothing is unpickled."""

from typing import Any, NamedTuple

import msgpack

from truetally.recording.window import Slot
from truetally.states import Elapsed, State, codec
from truetally.states.state import KINDS

_BIG_INTEGER = 0


class Message(NamedTuple):
    """One rank's window. `error` says why the rank could not give it."""

    states: dict[Slot, State]
    elapsed: Elapsed
    step: int
    run: str
    branch: str
    error: str = ""


def pack(message: Message) -> bytes:
    """Encode a message."""
    states, elapsed, *rest = message
    kinds = [state.kind for state in states.values()]
    columns = tuple(states), kinds, tuple(map(State.fields, states.values()))
    packed: bytes = msgpack.packb(
        (columns, elapsed.fields(), *rest), default=_pack_integer, unicode_errors="surrogatepass"
    )
    return packed


def unpack(data: bytes) -> Message:
    """Undo `pack`."""
    columns, elapsed, *rest = msgpack.unpackb(
        data,
        use_list=False,
        strict_map_key=False,
        ext_hook=_unpack_integer,
        unicode_errors="surrogatepass",
    )
    states = {
        slot: KINDS[kind](*fields) if kind in KINDS else codec.unknown(kind)
        for slot, kind, fields in zip(*columns, strict=True)
    }
    return Message(states, Elapsed(*elapsed), *rest)


def _pack_integer(value: Any) -> msgpack.ExtType:
    if not isinstance(value, int):
        raise TypeError(f"a state cannot hold a {type(value).__name__}")
    size = value.bit_length() // 8 + 1
    return msgpack.ExtType(_BIG_INTEGER, value.to_bytes(size, "big", signed=True))


def _unpack_integer(_: int, data: bytes) -> int:
    return int.from_bytes(data, "big", signed=True)

"""States as plain data, for logs and checkpoints. Decoding runs no code but a constructor.

A state is `[kind, {field: value}]`, without the fields that hold their defaults. What strict JSON
lacks is an object with one key: `{"float": "nan"}`, `{"int": "0x…"}` for an integer too long for
parsers, `{"dict": [[key, value], …]}`, `{"bytes": base64}` and `{"undefined": reason}`.
"""

import base64
import math
from typing import Any

from truetally.states.invalid import Invalid
from truetally.states.state import KINDS, State
from truetally.states.undefined import Undefined

_LONGEST_DECIMAL_BITS = 1023
_NO_DEFAULT = object()


def encode(state: State) -> list[Any]:
    """Return data that `json.dumps(..., allow_nan=False)` accepts.

    >>> from truetally.states import Sum
    >>> encode(Sum.of([1, math.inf]))
    ['sum', {'total': 1, 'nonfinite': 1, 'nonfinite_total': {'float': 'inf'}}]
    """
    defaults, fields = state.field_defaults, {}
    for name in state.field_names:
        value, default = getattr(state, name), defaults.get(name, _NO_DEFAULT)
        # Types count: a sum of floats that comes to 0.0 must not come back as the integer 0.
        if type(value) is not type(default) or value != default:
            fields[name] = encode_value(value)
    return [state.kind, fields]


def decode(data: Any) -> State:
    """Undo `encode`. An unregistered kind gives `Invalid`; malformed data raises `ValueError`."""
    try:
        kind, fields = data
        if kind not in KINDS:
            return unknown(kind)
        return KINDS[kind](**{name: decode_value(value) for name, value in fields.items()})
    except (TypeError, AttributeError, KeyError, RecursionError) as error:
        raise ValueError(f"malformed state: {error}") from None


def unknown(kind: str) -> Invalid:
    """Return what stands in for a state whose class this process has not seen."""
    return Invalid(f"the kind {kind!r} is unknown here; import the module that defines it")


def encode_value(value: Any) -> Any:
    """Encode one field or reading."""
    if isinstance(value, float):
        if math.isfinite(value):
            return value
        return (
            {"undefined": value.reason} if isinstance(value, Undefined) else {"float": str(value)}
        )
    if isinstance(value, int):
        return value if value.bit_length() <= _LONGEST_DECIMAL_BITS else {"int": hex(value)}
    if isinstance(value, tuple | list):
        return [encode_value(item) for item in value]
    if isinstance(value, dict):
        return {"dict": [encode_value(item) for item in value.items()]}
    if isinstance(value, bytes):
        return {"bytes": base64.b64encode(value).decode()}
    return value


def decode_value(data: Any) -> Any:
    """Undo `encode_value`. Sequences come back as tuples."""
    if type(data) is list:
        return tuple(map(decode_value, data))
    if type(data) is not dict:
        return data
    ((tag, content),) = data.items()
    if tag == "float":
        return float(content)
    if tag == "undefined":
        return Undefined(str(content))
    if tag == "int":
        return int(content, 16)
    if tag == "dict":
        return dict(decode_value(content))
    if tag == "bytes":
        return base64.b64decode(content)
    raise ValueError(f"unknown tag {tag!r}")

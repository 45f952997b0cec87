"""What `collect` records: rows while a window is open, and then a function's figures of them."""

from collections.abc import Iterator, Mapping
from dataclasses import field
from typing import Any

from truetally.states.state import Readings, State
from truetally.states.undefined import Undefined

_NO_MERGE = "collect() keeps no rows after a flush, so its figures do not merge; read one window"
_JOINED_AT_MOST = 1 << 20  # bytes; a window has only hundreds of larger chunks


class Rows(State, kind="rows"):
    """Each call's columns, packed one after another. A chunk holds any number of whole calls."""

    chunks: tuple[bytes, ...] = ()

    def merge(self, other: "Rows") -> "Rows":
        chunks = list(self.chunks)
        for chunk in other.chunks:
            # Joining only chunks of like size keeps them few, and copies each row seldom.
            while chunks and len(chunks[-1]) <= min(2 * len(chunk), _JOINED_AT_MOST):
                chunk = chunks.pop() + chunk
            chunks.append(chunk)
        return Rows(tuple(chunks))

    def read(self) -> Readings:
        return {"value": Undefined("this rank has not called collect(); the flush has the figure")}


class Collected(State, kind="collect"):
    """A function's figures of one window's rows. Text in place of a figure says why there is none.

    >>> Collected({"value": 0.5}).then(Collected({"value": 0.7})).read()["value"].reason
    'collect() keeps no rows after a flush, so its figures do not merge; read one window'
    """

    figures: dict[str, float | str] = field(default_factory=dict)

    def merge(self, other: "Collected") -> "Collected":
        if not (self.figures and other.figures):
            return self if self.figures else other
        return Collected(dict.fromkeys(self.figures | other.figures, _NO_MERGE))

    def read(self) -> Readings:
        figures = self.figures or {"value": "no row was collected"}
        return {key: Undefined(v) if isinstance(v, str) else v for key, v in figures.items()}


def flattened(result: Any, key: str = "") -> Iterator[tuple[str, Any]]:
    """Yield each number of a metric's result, with the keys or indices that lead to it.

    >>> dict(flattened({"f1": [0.5, 1.0], "n": 3})), dict(flattened(0.5))
    ({'f1/0': 0.5, 'f1/1': 1.0, 'n': 3}, {'value': 0.5})
    """
    if hasattr(result, "statistic") and hasattr(result, "pvalue"):  # one of SciPy's tests
        yield from flattened(result.statistic, key)
        result = {"pvalue": result.pvalue}
    elif hasattr(result, "_asdict"):
        result = result._asdict()
    elif hasattr(result, "to_dict"):  # of pandas
        result = result.to_dict()
    elif hasattr(result, "tolist"):
        result = result.item() if set(result.shape) <= {1} else result.tolist()
    if not isinstance(result, Mapping | tuple | list):
        yield key or "value", result
        return
    for name, part in result.items() if isinstance(result, Mapping) else enumerate(result):
        yield from flattened(part, f"{key}/{name}" if key else str(name))

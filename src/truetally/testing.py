"""Checks that a kind of your own obeys the laws that make any split give the same figure.

>>> from truetally.states import Mean
>>> check_laws([Mean(4.0, 1), Mean(6.0, 3), Mean(0.1, 2)])
"""

import itertools
import json
import math
from collections.abc import Sequence
from typing import Any

from truetally.distributed import wire
from truetally.recording.tally import Tally
from truetally.report import Report
from truetally.states import State, Undefined, codec
from truetally.states.elapsed import NO_TIME
from truetally.states.plain import snapshot


def check_laws(
    examples: Sequence[State], *, commutative: bool = True, rel_tol: float = 1e-12
) -> None:
    """Raise `AssertionError`, naming the law and the states, unless these examples obey the laws.

    `+` and `then` are associative, leave their operands alone, and have the empty state as their
    identity. `+` is commutative, unless the kind prefers lower ranks on purpose. States read
    without error, and survive the log and the exchange unchanged. Give three or more examples that
    differ: the work grows with the cube of their number.
    """
    if len(examples) < 2:
        raise ValueError("give at least two example states, so that there is something to merge")
    states = [snapshot(example) for example in examples]
    originals = [snapshot(example) for example in examples]

    def expect(law: str, left: State, right: State, *among: State) -> None:
        _require(_read_alike(left, right, rel_tol), f"{law}: {left} is not {right}", *among)

    for a in states:
        a.read()
        _require(_through_log(a) == a, "a state must survive the log", a)
        _require(_through_exchange(a) == a, "a state must survive the exchange", a)
        empty = a.empty()
        for merged in (a + empty, empty + a, a.then(empty), empty.then(a)):
            expect("the defaults must make an empty state", merged, a, a)
    for a, b in itertools.product(states, repeat=2):
        for merged in (a + b, a.then(b)):
            _require(type(merged) is type(a), "merging must keep the kind", a, b)
            _require(_through_log(merged) == snapshot(merged), "merges must survive the log", a, b)
        if commutative:
            expect("+ must be commutative", a + b, b + a, a, b)
    for a, b, c in itertools.product(states, repeat=3):
        expect("+ must be associative", (a + b) + c, a + (b + c), a, b, c)
        expect("then must be associative", a.then(b).then(c), a.then(b.then(c)), a, b, c)
    _require(states == originals, "merging must not change its operands", *originals)


def _require(holds: bool, law: str, *among: State) -> None:
    if not holds:
        raise AssertionError(f"{law}, given {', '.join(map(repr, among))}")


def _read_alike(left: State, right: State, rel_tol: float) -> bool:
    ours, theirs = Report({"state": left}), Report({"state": right})

    def close(a: float, b: float) -> bool:
        if a != a or b != b:
            return a != a and b != b and isinstance(a, Undefined) == isinstance(b, Undefined)
        both_integers = isinstance(a, int) and isinstance(b, int)
        return a == b if both_integers else math.isclose(a, b, rel_tol=rel_tol)

    return set(ours) == set(theirs) and all(close(ours[key], theirs[key]) for key in ours)


def _through_log(state: State) -> State:
    return codec.decode(json.loads(json.dumps(codec.encode(state), allow_nan=False)))


def collectives(tally: Tally) -> int:
    """Return how many collectives the Tally's flushes have made on its own process groups.

    >>> collectives(Tally(sinks=[]))
    0
    """
    link = tally._ledger.exchange.link()
    if link is None:
        return 0
    from truetally.distributed import c10d

    counts = [c10d.collectives(channel.held[0]) for channel in link.channels]
    unknown: list[Any] = [count for count in counts if isinstance(count, Undefined)]
    # Each group made one more as a trial, when it connected.
    total: int = unknown[0] if unknown else sum(counts) - len(counts)
    return total


def _through_exchange(state: State) -> State:
    message = wire.Message({("state", ""): state}, NO_TIME)
    return wire.unpack(wire.pack(message)).states["state", ""]

"""Merges the ranks' windows by key name. Every rank does so in rank order, to the same bits."""

from collections.abc import Sequence
from functools import reduce

from truetally.recording.wire import Message
from truetally.report import Report
from truetally.states import Elapsed, Invalid, State
from truetally.states.invalid import across_ranks

_RANKS_NAMED = 8


def merge(messages: Sequence[Message]) -> Report:
    """Return the report of all ranks, in which each set of replicas counts once."""
    states: dict[str, State] = {}
    counted = set()
    spoiled = set()
    for message in messages:
        for slot, state in message.states.items():
            name, replicas = slot
            earlier = states.get(name)
            if earlier is not None and type(earlier) is not type(state):
                spoiled.add(name)
            if replicas:
                if slot in counted:
                    continue
                counted.add(slot)
            merged = states[name] = state if earlier is None else across_ranks(earlier, state)
            if type(merged) is Invalid:
                spoiled.add(name)
    if len(messages) > 1:
        states.update({name: _blame(name, states[name], messages) for name in spoiled})
    elapsed = reduce(Elapsed.merge, [message.elapsed for message in messages])
    step = max([message.step for message in messages])
    return Report(states, step=step, elapsed=elapsed.on_ranks(len(messages)))


def _blame(name: str, merged: State, messages: Sequence[Message]) -> State:
    """Say which ranks spoiled a key, and how."""
    ranks: dict[str, list[int]] = {}
    for rank, message in enumerate(messages):
        for (key, _), state in message.states.items():
            if key == name and isinstance(state, Invalid):
                return Invalid(f"on rank {rank}, {state.reason}")
            if key == name:
                settings = "".join(f" {s}={getattr(state, s)!r}" for s in state.settings)
                ranks.setdefault(state.kind + settings, []).append(rank)
    if len(ranks) == 1:
        return merged
    sides = "; ".join(f"{kind} on {_listed(some)}" for kind, some in ranks.items())
    return Invalid(f"ranks record it differently: {sides}")


def _listed(ranks: list[int]) -> str:
    more = f" and {len(ranks) - _RANKS_NAMED} more" if len(ranks) > _RANKS_NAMED else ""
    return f"rank{'s' * (len(ranks) > 1)} {', '.join(map(str, ranks[:_RANKS_NAMED]))}{more}"

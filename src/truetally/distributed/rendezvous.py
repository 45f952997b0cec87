"""Connects gloo groups among some ranks, through the store alone: no other rank takes part."""

import threading
import time
import uuid
import weakref
import zlib
from collections import Counter
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any, NamedTuple

import torch

from truetally.distributed import c10d
from truetally.distributed.c10d import dist
from truetally.distributed.roster import Roster

# How long gloo may take once all ranks are there. On a wrong network it can hang.
CONNECT_SECONDS = 20.0

_MEETINGS: "weakref.WeakKeyDictionary[Any, Counter[str]]" = weakref.WeakKeyDictionary()


def poll(ready: Callable[[], object], seconds: float) -> bool:
    """Wait for `ready()`. A store's own wait would hold its connection, which training shares."""
    start = time.monotonic()
    while not ready():
        if (waited := time.monotonic() - start) > seconds:
            return False
        time.sleep(0.001 + min(waited / 20, 1))
    return True


def roster_of(group: Any, members: Sequence[int], timeout: float | None = None) -> Roster:
    """Return the roster of these ranks of the world, by default with the group's time limit."""
    seconds = min(timeout or c10d.timeout_of(group), 1e8)  # gloo counts nanoseconds
    return Roster(members, members.index(dist.get_rank()), seconds)


class Meeting(NamedTuple):
    """Those of the same ranks and purpose pair up in the order of their numbers, from 1."""

    series: str
    number: int


def next_meeting(roster: Roster, purpose: str) -> Meeting:
    """Count one more meeting of these ranks."""
    series = f"truetally/{purpose}/{zlib.crc32(repr(roster.members).encode())}"
    count = _MEETINGS.setdefault(dist.group.WORLD, Counter())
    count[series] += 1
    return Meeting(series, count[series])


def connect(
    meeting: Meeting, roster: Roster, memberships: Sequence[Sequence[int]]
) -> list[Any] | str:
    """Return a group for each list of ranks or, on every rank alike, why gloo has failed."""
    # The fake backend is a dry run, whose other ranks do not exist.
    if dist.get_backend() == "fake" or not c10d.has_store():
        return ""
    prefix = f"{meeting.series}/{meeting.number}"
    store = _gather_ranks(dist.PrefixStore(prefix, c10d.default_store()), roster)
    groups, stores = [], [store]

    def build() -> None:
        try:
            for index, ranks in enumerate(memberships):
                relay, size = _Relay(stores, f"{index}/{ranks[0]}/"), len(ranks)
                # The channel ends a wait itself, and older gloo cannot change this limit later.
                limit = timedelta(seconds=4 * roster.timeout + CONNECT_SECONDS)
                groups.append(dist.ProcessGroupGloo(relay, ranks.index(roster.rank), size, limit))
                trial = torch.zeros(size), torch.zeros(size)
                groups[-1].alltoall_base(*trial, [], [], dist.AllToAllOptions()).wait()
            _vote(stores[0], "connected", roster)
        except Exception as error:
            for live in stores:
                live.compare_set("connected", "", f"on rank {roster.rank}, {error}".split("\n")[0])

    threading.Thread(target=build, name="truetally-gloo", daemon=True).start()
    try:
        poll(lambda: store.check(["connected"]), CONNECT_SECONDS + len(roster.members) / 100)
        verdict: str = store.compare_set("connected", "", "it did not answer in time").decode()
    finally:
        stores.clear()
    return groups if verdict == "yes" else verdict


def notice(failure: str, cost: str) -> str:
    """Return the warning for a failure that `connect` gave."""
    return (
        f"gloo could not connect ({failure}), so {cost}; "
        "set GLOO_SOCKET_IFNAME to a network that ranks share"
    )


def _gather_ranks(store: Any, roster: Roster) -> Any:
    """Wait for all ranks, and return a part of the store that no earlier job has used.

    A store can outlive a restart, so each rank asks the first for the prefix, under a random key.
    """
    token, start = uuid.uuid4().hex, time.monotonic()
    answered: set[str] = set()
    store.append("asking", f"{token} ")

    def is_set(where: Any, key: str) -> Any:
        if roster.rank == 0 and (new := set(store.get("asking").decode().split()) - answered):
            store.multi_set(list(new), [token] * len(new))
            answered.update(new)
        return where.check([key])

    if not poll(lambda: is_set(store, token), roster.timeout):
        raise roster.absence([0])
    fresh = dist.PrefixStore(store.get(token).decode(), store)
    fresh.append("present", f"{roster.rank} ")
    _vote(fresh, "met", roster)
    left = roster.timeout - (time.monotonic() - start)
    present = b"" if poll(lambda: is_set(fresh, "met"), left) else fresh.get("present")
    if (verdict := fresh.compare_set("met", "", present)) != b"yes":
        came = set(map(int, verdict.split()))
        raise roster.absence([rank for rank in range(len(roster.members)) if rank not in came])
    return fresh


def _vote(store: Any, question: str, roster: Roster) -> None:
    # The first verdict stands, whether it is this or a rank's giving up.
    if store.add(f"{question}/votes", 1) == len(roster.members):
        store.compare_set(question, "", "yes")


class _Relay(dist.Store):  # type: ignore[misc]
    """Lends gloo the store while it connects. A group that kept the store would keep its server
    alive after `destroy_process_group`, and the next `init_process_group` would find old keys.
    """

    def __init__(self, stores: list[Any], prefix: str) -> None:
        super().__init__()
        self._stores, self._prefix = stores, prefix

    def set(self, key: str, value: Any) -> None:
        self._stores[0].set(self._prefix + key, value)

    def get(self, key: str) -> Any:
        self.wait([key])
        return self._stores[0].get(self._prefix + key)

    def wait(self, keys: list[str], timeout: Any = None) -> None:
        poll(lambda: self._stores[0].check([self._prefix + key for key in keys]), float("inf"))

"""Finds the ranks that a Tally flushes with."""

import itertools
import sys
import weakref
from collections.abc import Sequence
from contextlib import suppress
from datetime import timedelta
from types import ModuleType
from typing import TYPE_CHECKING, Any

from truetally.distributed.pairing import marks_of

if TYPE_CHECKING:
    from truetally.distributed.link import Link

_NUMBERS = itertools.count()
_OPEN: "weakref.WeakValueDictionary[int, Exchange]" = weakref.WeakValueDictionary()


def joined_distributed() -> ModuleType | None:
    """Return `torch.distributed` if this process has joined a group, without importing torch."""
    dist = sys.modules.get("torch.distributed")
    return dist if dist is not None and dist.is_available() and dist.is_initialized() else None


class Exchange:
    """The ranks that the user chose. It joins them as soon as their group is initialised."""

    def __init__(
        self,
        group: Any,
        mesh: Any,
        distributed: bool,
        timeout: float | timedelta | None,
        run_dir: object = None,
    ) -> None:
        if group is not None and mesh is not None:
            raise ValueError("pass group= or mesh=, not both: a mesh decides its own group")
        if not distributed and (group is not None or mesh is not None):
            raise ValueError("distributed=False conflicts with group= and mesh=; drop one of them")
        self._timeout = timeout.total_seconds() if isinstance(timeout, timedelta) else timeout
        if self._timeout is not None and not self._timeout >= 0.001:
            raise ValueError("timeout is a number of seconds, at least 0.001")
        self._group, self._mesh, self._distributed = group, mesh, distributed
        self._world: Any = lambda: None
        self._link: Link | None = None
        self._number = next(_NUMBERS)
        if distributed:
            self._marks = marks_of(run_dir)
            _OPEN[self._number] = self

    def link(self) -> "Link | None":
        """Return the link to the present or the latest ranks, or `None` if there never were any."""
        dist = joined_distributed() if self._distributed else None
        if dist is None or self._world() is dist.group.WORLD:
            return self._link
        if self._link is None or self._group is self._mesh is None:
            from truetally.distributed.link import Link
            from truetally.distributed.rendezvous import roster_of

            groups, members = [self._group], None
            if self._mesh is not None and self._mesh.size() < dist.get_world_size():
                members = sorted(self._mesh.mesh.flatten().tolist())
                groups = self._mesh.get_all_groups() if dist.get_rank() in members else []
            if not groups or dist.get_rank(groups[0]) < 0:
                raise ValueError("this rank is not in the group that was given to the Tally")
            group = groups[0] or dist.group.WORLD
            members = members or dist.get_process_group_ranks(group)
            link = Link(roster_of(group, members, self._timeout), groups, self._marks, _links_to)
            self._link, self._world = link, weakref.ref(dist.group.WORLD)
        return self._link

    def known_ranks(self) -> tuple[int, Sequence[int]]:
        """Return this process's place among the ranks, and those. Any thread may ask."""
        if self._link is not None:
            return self._link.roster.rank, self._link.roster.members
        if self._distributed and (dist := joined_distributed()) is not None:
            return dist.get_rank(), range(dist.get_world_size())
        return 0, (0,)

    def is_current(self) -> bool:
        """Tell whether the link was made under the present default group."""
        dist = joined_distributed()
        return dist is not None and self._world() is dist.group.WORLD

    def close(self) -> None:
        """Let go of our own groups."""
        _OPEN.pop(self._number, None)
        for channel in self._link.channels if self._link else ():
            channel.close()


def _links_to(members: Sequence[int]) -> "list[Link]":
    """Return the links that open Tallies have to these ranks, the oldest first."""
    links = []
    for exchange in filter(None, [reference() for reference in _OPEN.valuerefs()]):
        with suppress(ValueError):  # its group lacks this rank, or has been destroyed
            link = exchange.link()
            if link and link.roster.members == members and exchange.is_current():
                links.append(link)
    return links

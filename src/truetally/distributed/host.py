"""Lets the hosts of a process group's ranks talk without waiting for their devices.

To read what NCCL has gathered, the host must wait for all the work that the device has queued.
"""

import weakref
from typing import Any

from truetally.distributed import c10d, rendezvous
from truetally.distributed.c10d import dist
from truetally.distributed.channel import Channel, OwnChannel
from truetally.errors import warn

# By group and purpose, for as long as the group lives. `None` says that gloo has failed.
_CHANNELS: "weakref.WeakKeyDictionary[Any, dict[str, Channel | None]]" = weakref.WeakKeyDictionary()


def host_channel(group: Any, purpose: str) -> Channel:
    """Return a channel on the group if that sends from the CPU, or else on a gloo group beside it.

    All the group's ranks must call this. Each purpose has its own buffer, of the size it needs.
    """
    group = group or dist.group.WORLD
    if c10d.device_of(group).type == "cpu":
        return Channel(group)
    channels = _CHANNELS.setdefault(group, {})
    if purpose not in channels:
        members = dist.get_process_group_ranks(group)
        roster, ranks = rendezvous.roster_of(group, members), range(len(members))
        groups = rendezvous.connect(rendezvous.next_meeting(roster, purpose), roster, [ranks])
        failed = isinstance(groups, str)
        channels[purpose] = None if failed else OwnChannel(groups[0], ranks, roster)
        if failed and groups:
            warn(rendezvous.notice(str(groups), f"{purpose} waits for the device"))
    return channels[purpose] or Channel(group)

"""Gives every rank every rank's bytes, in one collective once their size has settled."""

import struct
import sys
from datetime import timedelta
from typing import TYPE_CHECKING, Any

from truetally.errors import ExchangeError

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup
    from torch.distributed.device_mesh import DeviceMesh

_LENGTH = struct.Struct("<Q")
_FIRST_CAPACITY = 4096


class Exchange:
    """A gather on `torch.distributed`, which it joins as soon as that is initialised.

    Each rank sends its length and as much of its payload as a buffer of the common capacity holds.
    All ranks see all lengths, so they agree on when the buffer must grow, and by how much.
    """

    def __init__(
        self,
        group: "ProcessGroup | None",
        mesh: "DeviceMesh | None",
        distributed: bool,
        timeout: float | timedelta | None,
    ) -> None:
        if group is not None and mesh is not None:
            raise ValueError("pass group= or mesh=, not both: a mesh decides its own group")
        if not distributed and (group is not None or mesh is not None):
            raise ValueError("distributed=False conflicts with group= and mesh=; drop one of them")
        if timeout is not None and not isinstance(timeout, timedelta):
            timeout = timedelta(seconds=timeout)
        if timeout is not None and timeout < timedelta(milliseconds=1):
            raise ValueError("timeout is a number of seconds, at least 0.001")
        self._group = group if mesh is None else _group_of(mesh)
        self._distributed = distributed
        self._timeout = timeout
        self._capacity = _FIRST_CAPACITY
        self._place: tuple[int, int] | None = None
        self._failure: str | None = None

    @property
    def joined(self) -> bool:
        """Whether there is a process group to gather from."""
        return self._locate() is not None

    @property
    def rank(self) -> int:
        """This process's rank in the group."""
        return (self._locate() or (0, 1))[0]

    @property
    def world_size(self) -> int:
        """The number of ranks in the group."""
        return (self._locate() or (0, 1))[1]

    def gather(self, payload: bytes) -> list[bytes]:
        """Return every rank's payload, in rank order."""
        if self._failure is None:
            try:
                return self._gather(payload)
            except (RuntimeError, ValueError) as error:
                # Another try could pair with a collective that a peer has already given up on.
                self._failure = str(error).partition("\n")[0]
        raise ExchangeError(
            f"rank {self.rank} could not exchange its window: a rank has died, or did not call "
            f"flush() in time. peek() and state_dict() still hold the window. ({self._failure})"
        )

    def _locate(self) -> tuple[int, int] | None:
        dist = sys.modules.get("torch.distributed") if self._distributed else None
        if dist is not None and dist.is_available() and dist.is_initialized():
            if dist.get_rank(self._group) < 0:
                raise ValueError("this rank is not in the group that was given to the Tally")
            self._place = dist.get_rank(self._group), dist.get_world_size(self._group)
        return self._place

    def _gather(self, payload: bytes) -> list[bytes]:
        message = _LENGTH.pack(len(payload)) + payload
        rows = self._all_gather(message)
        ends = [_LENGTH.size + _LENGTH.unpack_from(row)[0] for row in rows]
        if max(ends) > self._capacity:
            # Numbers pack into more or fewer bytes from flush to flush, so leave room.
            self._capacity = 2 * max(ends)
            rows = self._all_gather(message)
        return [row[_LENGTH.size : end].tobytes() for row, end in zip(rows, ends, strict=True)]

    def _all_gather(self, message: bytes) -> Any:
        import torch
        import torch.distributed as dist
        from torch.distributed.distributed_c10d import AllgatherOptions  # type: ignore[attr-defined]

        group = self._group or dist.group.WORLD
        if group is None:
            raise RuntimeError("the process group was destroyed")
        devices = [pair.partition(":")[0] for pair in dist.get_backend_config(group).split(",")]
        device = "cpu" if "cpu" in devices else devices[0]
        padded = bytearray(message[: self._capacity].ljust(self._capacity, b"\0"))
        own = torch.frombuffer(padded, dtype=torch.uint8).to(device)
        rows = own.new_empty(self.world_size, self._capacity)
        options = AllgatherOptions()
        if self._timeout is not None:
            options.timeout = self._timeout
        work = group.allgather([list(rows.unbind())], [own], options)
        # gloo takes its limit from the options, and NCCL from the wait.
        if self._timeout is None or device == "cpu":
            work.wait()
        else:
            work.wait(self._timeout)
        return rows.cpu().numpy()


def _group_of(mesh: "DeviceMesh") -> Any:
    import torch.distributed as dist

    if mesh.size() == dist.get_world_size():
        return None
    if mesh.ndim == 1:
        return mesh.get_group()
    return dist.new_group(sorted(mesh.mesh.flatten().tolist()), use_local_synchronization=True)

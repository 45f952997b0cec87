"""Gives every rank every rank's bytes, in one collective once their size has settled."""

import ctypes
import os
import time
import weakref
from collections.abc import Sequence
from contextlib import suppress
from datetime import timedelta
from itertools import starmap
from typing import Any

import torch

from truetally.distributed import c10d
from truetally.distributed.roster import Roster, unreachable
from truetally.errors import ExchangeError, reraise_interruption

_HEADER = 8
_PLAUSIBLE_BYTES = 1 << 34
_BETWEEN_SIGNALS = timedelta(milliseconds=100)  # Python runs no handler during a wait
_ROOM_AT_MOST = 8 << 20  # beyond that, spare room costs more than growing again would
# Sending a buffer of this size at every flush costs about what one more collective does.
_KEPT_AT_MOST = 1 << 18


class Channel:
    """A gather of bytes over one of the training's process groups.

    Each rank sends its length and as much of its payload as a buffer of the common capacity holds.
    All ranks see all lengths, so they agree on when the buffer must grow, and by how much.
    """

    def __init__(self, group: Any = None, timeout: float | None = None) -> None:
        self.held = [group]  # and the work of its latest collective
        self._timeout, self._capacity, self._failure = timeout, 4096, ""

    def gather(
        self, payload: bytes, progress: Any = None, stage: int = 0, *, wait: bool = True
    ) -> list[bytes]:
        """Return every rank's payload, in rank order.

        A call that was interrupted goes on where it stopped, given the same `progress` dict and
        `stage`. With `wait=False` it raises `BlockingIOError` rather than send or wait.
        """
        progress = {} if progress is None else progress
        progress.setdefault(self, (self._capacity, self._capacity))  # at first, and by now
        while type(attempt := progress.setdefault(stage, None)) is not list:
            if self._failure:
                raise ExchangeError(self._failure)
            if not (wait or (attempt and attempt[1] and attempt[1][0].is_completed())):
                raise BlockingIOError
            try:
                self._advance(payload, progress, stage, attempt)
            except (RuntimeError, ValueError) as error:
                reraise_interruption(error)
                # Another try could pair with a collective that a peer has already given up on.
                self._failure = str(self._explain(error))
        return attempt

    def _advance(self, payload: bytes, progress: Any, stage: int, attempt: Any) -> None:
        if attempt is None:
            if progress[stage] is None:  # as below
                self._capacity = progress[self][1]
            message = (_HEADER + len(payload)).to_bytes(_HEADER, "little") + payload
            collective, *arguments = self._load(message[: self._capacity])
            attempt = starmap(collective, [arguments]), []
            progress[stage] = progress[stage] or attempt
            return
        launch, works = attempt
        self.held[1:] = [works]
        works.extend(launch)  # one C call, so no signal comes between the launch and its record
        rows = self._receive(works[0], stage)
        ends = [int.from_bytes(row[:_HEADER], "little") for row in rows]
        if max(ends) > _PLAUSIBLE_BYTES:
            raise RuntimeError("another rank was in a different collective")
        capacity, parts = self._capacity, None
        if max(ends) <= capacity:
            parts = [bytes(row[_HEADER:end]) for row, end in zip(rows, ends, strict=True)]
        else:  # numbers pack into more or fewer bytes from flush to flush, so leave room
            capacity = max(ends) + min(max(ends), _ROOM_AT_MOST)
        if progress[stage] is attempt:  # unless a signal's handler has finished it meanwhile
            self._capacity, progress[stage] = capacity, parts
            progress[self] = progress[self][0], capacity

    def _load(self, message: bytes) -> tuple[Any, ...]:
        """Return the collective that sends this message, and its arguments."""
        group = self.held[0] or c10d.dist.group.WORLD
        padded = bytearray(message.ljust(self._capacity, b"\0"))
        with torch.inference_mode(False):
            own = torch.frombuffer(padded, dtype=torch.uint8).to(c10d.device_of(group))
            self._rows = own.new_empty(group.size(), self._capacity)
        options = c10d.gather_options(self._timeout)
        return group.allgather, [list(self._rows.unbind())], [own], *options

    def _receive(self, work: Any, stage: int) -> Sequence[memoryview]:
        if self._rows.is_cpu:
            _wait(work, self._timeout or float("inf"))
        else:  # NCCL aborts its communicator when a wait runs out, so it cannot wait in turns
            work.wait(timedelta(seconds=self._timeout or 0))
        return [row.data for row in self._rows.cpu().numpy()]

    def _explain(self, error: Exception) -> ExchangeError:
        return unreachable("({})".format(str(error).partition("\n")[0]))


class OwnChannel(Channel):
    """A gather over a gloo group of our own, which it lets go when closed or collected.

    It sends straight to each peer. That takes one hop, and an empty row shows who did not come.
    """

    def __init__(self, group: Any, ranks: Sequence[int], roster: Roster) -> None:
        super().__init__(group)
        self._ranks, self._roster, self._options = ranks, roster, c10d.dist.AllToAllOptions()
        self._buffers: Any = [b""], [b""], ()
        self._release = weakref.finalize(self, _release, self.held, os.getpid())

    def close(self) -> None:
        """End any wait, and free the sockets and the threads."""
        self._failure = self._failure or "this Tally is closed"
        self._release()

    def _load(self, message: bytes) -> tuple[Any, ...]:
        if len(self._buffers[0][0]) != (size := self._capacity):
            sides = [memoryview(bytearray(len(self._ranks) * size)) for _ in ("in", "out")]
            rows = [[side[at : at + size] for at in range(0, len(side), size)] for side in sides]
            self._buffers = *rows, [torch.frombuffer(side, dtype=torch.uint8) for side in sides]
        for inbox, outbox in zip(*self._buffers[:2], strict=True):
            inbox[:_HEADER], outbox[: len(message)] = bytes(_HEADER), message
        return self.held[0].alltoall_base, *self._buffers[2], [], [], self._options

    def _receive(self, work: Any, stage: int) -> Any:
        # A later stage waits for ranks that may be waiting out an earlier one.
        _wait(work, self._roster.timeout * (1 + stage))
        return self._buffers[0]

    def _explain(self, error: Exception) -> ExchangeError:
        silent = [peer for peer, row in enumerate(self._buffers[0]) if not any(row[:_HEADER])]
        # A dead peer ends the collective at once, before those that are only slow have sent.
        dead = [peer for peer in silent if self.held[0] and _has_hung_up(self.held[0], peer)]
        if not dead:
            self._release()  # so that a rank that comes late hears of it at once
        return self._roster.absence([self._ranks[peer] for peer in dead or silent])


def following(progress: Any) -> Any:
    """Return the `progress` for a small exchange that follows one of rows.

    Buffers that the rows have made large go back to their size, or all later flushes would pay.
    """
    sizes = {key: entry for key, entry in progress.items() if isinstance(key, Channel)}
    return {
        channel: (first, now if now <= _KEPT_AT_MOST else first)
        for channel, (first, now) in sizes.items()
    }


def _wait(work: Any, seconds: float) -> None:
    deadline = time.monotonic() + seconds
    while True:
        try:
            work.wait(_BETWEEN_SIGNALS)
            return
        except RuntimeError as error:
            reraise_interruption(error)
            if work.is_completed():
                work.wait()
            elif time.monotonic() > deadline:
                raise


def _has_hung_up(group: Any, peer: int) -> bool:
    with suppress(RuntimeError):
        return peer != group.rank() and not group.send([torch.zeros(1, device="cpu")], peer, 0)
    return True


def _release(held: list[Any], process: int) -> None:
    if process != os.getpid():
        # The threads were not forked and the sockets are the parent's, so the group must not end.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(held))
        return
    # A group ends only after its work. gloo has no abort, but a timeout closes all connections.
    if held[1:] and not all(work.is_completed() for work in held[1]):
        for peer in set(range(held[0].size())) - {held[0].rank()}:
            with suppress(RuntimeError):
                held[0].recv([torch.zeros(1, device="cpu")], peer, 1).wait(timedelta(seconds=1e-3))
    held[:] = [None]

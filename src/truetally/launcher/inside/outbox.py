"""Writes a rank's records on threads of their own, so that training waits for no device or disk."""

import faulthandler
import os
import queue
import signal
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from truetally.launcher import spool
from truetally.recording.stalls import collectives, stack_of

_BEAT_SECONDS = 0.5
_LAST_SECONDS = 10  # at the end, for a device that may be stuck in a collective

Maker = Callable[[], spool.Record | None]


class Outbox:
    """`beat` tells where the rank stands. `failed` takes any error in making a record."""

    def __init__(
        self, folder: str, beat: Callable[[], spool.Beat], failed: Callable[[Exception], None]
    ) -> None:
        self._path = Path(folder, spool.process_name() + spool.SUFFIX)
        self._beat, self._failed = beat, failed
        self.thread = threading.current_thread()  # that trains
        self._makers: queue.SimpleQueue[Maker | None] = queue.SimpleQueue()
        self._lock, self._closed = threading.Lock(), threading.Event()
        self._is_broken = False
        if signal.getsignal(spool.STACK_SIGNAL) is signal.SIG_DFL:
            dump = os.open(self._path.with_suffix(spool.STACK), os.O_WRONLY | os.O_CREAT)
            faulthandler.register(spool.STACK_SIGNAL, dump, all_threads=False)
        self._writer = threading.Thread(target=self._write_all, name="truetally", daemon=True)
        self._writer.start()
        threading.Thread(target=self._beat_on, name="truetally-beat", daemon=True).start()

    def put(self, maker: Maker) -> None:
        """Have a record made and written, after those before it."""
        self._makers.put(maker)

    def close(self) -> None:
        self._closed.set()
        self._makers.put(None)
        self._writer.join(_LAST_SECONDS)

    def _write_all(self) -> None:
        for maker in iter(self._makers.get, None):
            try:
                if (record := maker()) is not None:
                    self._write(record)
            except Exception as error:
                self._failed(error)

    def _beat_on(self) -> None:
        last = None
        while True:
            beat = self._beat()
            if last and beat.events == last.events:
                beat = beat._replace(stack=stack_of(self.thread), collectives=collectives())
            if beat != last:
                self._write(last := beat)
            if self._closed.wait(_BEAT_SECONDS):
                return

    def _write(self, record: spool.Record) -> None:
        with self._lock:
            try:
                if not self._is_broken:  # after half a record, no further one could be read
                    spool.append(self._path, record)
            except OSError as error:
                self._is_broken = True
                with suppress(OSError, ValueError):
                    print(f"truetally: this rank is no longer watched: {error}", file=sys.stderr)
                with suppress(OSError):  # or its silence would be taken for a stall
                    self._path.unlink()

"""Runs the command as a shell would: with the terminal, the signals and the status its own.

The command stays in the launcher's process group, so Ctrl-C, Ctrl-Z and a scheduler's signal to the
whole job reach it directly. Only a signal that was sent to the launcher alone is passed on.
"""

import os
import resource
import signal
import subprocess
import time
from collections import deque
from collections.abc import Container, Mapping, Sequence
from contextlib import suppress

import psutil

from truetally.errors import InputError

_PASSED_ON = ("SIGHUP", "SIGINT", "SIGQUIT", "SIGTERM", "SIGUSR1", "SIGUSR2")
_ARRIVAL_SECONDS = 0.25  # in which a signal to the whole job has reached each of its processes
# It does nothing until the launcher ends, and a signal to the whole job is the end of it.
_WITNESS = "/bin/sh", "-c", "ulimit -c 0; read line"


class Child:
    """`signals` are those that have come, whoever they were sent to."""

    def __init__(self, command: Sequence[str], environment: Mapping[str, str]) -> None:
        self.signals: list[int] = []
        self._family: set[psutil.Process] = set()
        self._waiting: deque[int] = deque()
        numbers = [getattr(signal, name) for name in _PASSED_ON]
        # One that is ignored, as under `nohup`, stays so for the command too.
        self._handlers = {
            number: signal.signal(number, lambda number, _: self._waiting.append(number))
            for number in numbers
            if signal.getsignal(number) is not signal.SIG_IGN
        }
        self._witness = _witness()
        try:
            self._process = subprocess.Popen(command, env=environment, close_fds=False)
        except OSError as error:
            self.close()
            raise InputError(f"cannot run {command[0]}: {error.strerror}") from None

    def wait(self, seconds: float) -> int | None:
        """Return the status, which is minus the signal that was the end, or None if it runs on."""
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(seconds)
        while self._waiting:
            self.signals.append(number := self._waiting.popleft())
            try:
                self._witness.wait(_ARRIVAL_SECONDS)
            except subprocess.TimeoutExpired:
                self._process.send_signal(number)
            else:
                self._witness.communicate()
                self._witness = _witness()
        return self._process.returncode

    def signal_all(self, number: int, only: Container[int] | None = None) -> None:
        """Signal the command's processes, or `only` some. A shell script would pass nothing on."""
        with suppress(psutil.Error):
            if self._process.returncode is None:
                root = psutil.Process(self._process.pid)
                self._family |= {root, *root.children(recursive=True)}
        for process in self._family:
            with suppress(psutil.Error):
                if only is None or process.pid in only:
                    process.send_signal(number)

    def wait_for_all(self, seconds: float) -> None:
        """Give those that were signalled time to end, and then kill them."""
        deadline = time.monotonic() + seconds
        for process in self._family:
            with suppress(psutil.Error):
                while process.status() != psutil.STATUS_ZOMBIE and time.monotonic() < deadline:
                    time.sleep(_ARRIVAL_SECONDS)
        self.signal_all(signal.SIGKILL)

    def close(self) -> None:
        """Give the signals back."""
        self._witness.communicate()
        for number, handler in self._handlers.items():
            signal.signal(number, handler)


def end_as(status: int) -> int:
    """Return a status, or die of the signal that it stands for: a shell's loop ends by that."""
    if status < 0:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # ours would overwrite the command's
        with suppress(OSError):  # SIGKILL has no handler
            signal.signal(-status, signal.SIG_DFL)
        os.kill(os.getpid(), -status)
    return status if status >= 0 else 128 - status


def _witness() -> "subprocess.Popen[bytes]":
    return subprocess.Popen(_WITNESS, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL)

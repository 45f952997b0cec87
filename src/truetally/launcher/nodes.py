"""The launchers that share a run's folder, one or more on each node.

Each has a folder for its ranks' files under `.ranks`. The one that gets the lock there *leads*: it
reads all the files, writes the log, and leaves orders for the others. It removes `.ranks` last.
"""

import itertools
import os
import shutil
import sys
import time
from contextlib import suppress
from pathlib import Path

import truetally
from truetally.errors import InputError
from truetally.runlog.lock import FolderLock
from truetally.runlog.writer import new_id

STOP = "stop"
_ENDED = "ended "
_SILENT_SECONDS = 90  # after which another launcher counts as gone; NFS may cache for 60


class Node:
    """This launcher. Signs of life are compared as texts, since nodes' clocks may differ."""

    def __init__(self, out: Path) -> None:
        self._shared = out.absolute() / ".ranks"
        self.folder = self._shared / new_id()
        self._lock: FolderLock | None = FolderLock.of(self._shared)
        self._count = itertools.count()
        try:
            self.folder.mkdir(mode=0o700, parents=True)
            self._lock.acquire()
        except InputError:
            self._lock = None
        except OSError as error:
            raise InputError(f"cannot write the run log in {out}: {error.strerror}") from None
        # A launcher that was killed has left its folder, whose sign of life never changes.
        self._signs = {folder: _sign(folder) for folder in self._shared.iterdir()}
        self._heard: dict[Path, float] = {}

    @property
    def leads(self) -> bool:
        return self._lock is not None

    def environment(self) -> dict[str, str]:
        """Return the command's environment, with which each of its Pythons finds us."""
        paths = str(Path(__file__).with_name("boot")), os.environ.get("PYTHONPATH")
        ours = str(Path(truetally.__file__).parents[1]), *filter(os.path.isabs, sys.path)
        return os.environ | {
            "PYTHONPATH": os.pathsep.join(filter(None, paths)),
            "TRUETALLY_SPOOL": str(self.folder),
            "TRUETALLY_PATH": os.pathsep.join(ours),
        }

    def show_life(self, status: int | None) -> None:
        """Tell the leader that the command still runs, or how it has ended."""
        _write(
            self.folder / "sign", f"{next(self._count)}" if status is None else f"{_ENDED}{status}"
        )

    def folders(self) -> list[Path]:
        """Return the folders of all launchers of this run."""
        for folder in self._shared.iterdir():
            if (sign := _sign(folder)) and sign != self._signs.get(folder):
                self._signs[folder], self._heard[folder] = sign, time.monotonic()
        return list(dict.fromkeys([self.folder, *self._heard]))

    def statuses(self) -> list[int] | None:
        """Return how the launchers' commands have ended, or None while any runs on."""
        signs = {self._signs[folder]: when for folder, when in self._heard.items()}
        running = (when for sign, when in signs.items() if not sign.startswith(_ENDED))
        if any(time.monotonic() - when < _SILENT_SECONDS for when in running):
            return None
        return [int(sign.removeprefix(_ENDED)) for sign in signs if sign.startswith(_ENDED)]

    def give_order(self, order: str) -> None:
        """Have all launchers `STOP` their commands. Any other order asks for the ranks' stacks."""
        for folder in self.folders():
            _write(folder / "order", order)

    def order(self) -> str:
        return _read(self.folder / "order")

    def close(self) -> None:
        if self.leads:
            shutil.rmtree(self._shared, ignore_errors=True)
            self._lock = None


def _sign(folder: Path) -> str:
    return _read(folder / "sign")


def _read(path: Path) -> str:
    with suppress(OSError):
        return path.read_text()
    return ""


def _write(path: Path, text: str) -> None:
    new = path.with_suffix(".new")
    new.write_text(text)
    new.replace(path)

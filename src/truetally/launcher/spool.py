"""What a rank tells the launcher: records in MessagePack, appended to a file of its own.

Windows and evaluations come in the order of their steps. A process that is killed leaves at most
one record unfinished, and a reader waits for the rest of that.
"""

import hashlib
import os
import signal
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import msgpack

SUFFIX = ".rank"
# Beside that file may lie the stacks that a signal asked for. Any process leaves its traceback.
ERROR, STACK = ".error", ".stack"
STACK_SIGNAL = signal.SIGURG  # which does nothing to a process that does not expect it
# Keys of a window that are for the launcher, and not for the log.
MASKED = "launcher/masked"  # how many elements of an unreduced loss training has masked out


class Beat(NamedTuple):
    """Where a rank stands. `events` grows with any progress; if it has not, `stack` says where."""

    rank: int
    world_size: int
    step: int
    events: int
    stack: list[tuple[str, int, str]]
    collectives: int | None = None


class Start(NamedTuple):
    """Comes before a rank's first window or evaluation. `secrets` are the `digest` of each."""

    rank: int
    world_size: int
    config: dict[str, Any]
    origin: dict[str, Any]
    planned_steps: int | None
    secrets: list[str]


class Window(NamedTuple):
    """The states up to a step, as `wire.pack` gives them."""

    step: int
    message: bytes


class Pass(NamedTuple):
    """One rank's losses over one set of data.

    `split` is "train", "valid", "test" or "" as far as the script's names tell, and `label` is the
    script's own name for the set. Passes with one `ordinal` are terms of the same batches.
    `trainer` is the library that evaluates, if any. `size` is the dataset's,
    and `rows` are each batch's, if a loader told. Each of `batches` is a total
    and its weight, to within a share `precision`.
    """

    split: str
    label: str
    ordinal: int
    trainer: str
    term: str
    size: int | None
    is_in_nats: bool
    is_reduced: bool
    precision: float
    rows: list[int]
    batches: list[tuple[float, float]]


class Printed(NamedTuple):
    """A number as the script printed it, the words before it, and what else its line says."""

    label: str
    digits: str
    is_held_out: bool
    names_a_rank: bool


class Evaluation(NamedTuple):
    """The passes between one step and the next, and the figures that were printed with them."""

    step: int
    passes: list[Pass]
    printed: list[Printed]


class Note(NamedTuple):
    """Something that is not watched. An error of ours `is_urgent`, and is said at once."""

    text: str
    is_urgent: bool = False


class End(NamedTuple):
    """Nothing follows. The script may have a Tally of its own, which takes over.

    `traceback` is of the exception that ended the process, if any did.
    """

    has_own_tally: bool = False
    traceback: str = ""


Record = Beat | Start | Window | Evaluation | Note | End
_KINDS = {kind.__name__: kind for kind in (Beat, Start, Window, Evaluation, Note, End)}


def process_name() -> str:
    """Return what the names of this process's files begin with."""
    return f"{os.uname().nodename}.{os.getpid()}"


def digest(secret: str) -> str:
    """Return what lets the launcher know a secret in its command line, and gives none away."""
    return hashlib.sha256(secret.encode(errors="replace")).hexdigest()


def append(path: Path, record: Record) -> None:
    """Write a record. Closing the file is what shows it to other nodes."""
    data = msgpack.packb((type(record).__name__, record), default=str, unicode_errors="replace")
    with path.open("ab") as file:
        file.write(data)


class Reader:
    """Follows one file as it grows."""

    def __init__(self, path: Path) -> None:
        self._path, self._offset = path, 0
        self._unpacker = msgpack.Unpacker(max_buffer_size=0)

    def news(self) -> Iterator[Record]:
        with self._path.open("rb") as file:
            file.seek(self._offset)
            data = file.read()
        self._offset += len(data)
        self._unpacker.feed(data)
        for kind, fields in self._unpacker:
            if kind == Evaluation.__name__:
                step, passes, printed = fields
                fields = step, [Pass(*p) for p in passes], [Printed(*p) for p in printed]
            yield _KINDS[kind](*fields)

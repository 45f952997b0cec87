"""A run's folder: knowing at the start that it can be written, and never half-writing a file."""

import os
import tempfile
from contextlib import suppress
from pathlib import Path

from truetally.errors import InputError
from truetally.runlog.writer import FILE_NAME as LOG_FILE

LAST_CHECKPOINT = "checkpoint_last.pt"
BEST_CHECKPOINT = "checkpoint_best.pt"
RUN_FILES = (LOG_FILE, LAST_CHECKPOINT, BEST_CHECKPOINT)


def require_writable(folder: Path, *file_names: str) -> None:
    """Create `folder`, and raise `InputError` unless the named files can be written in it.

    Files that exist keep their contents, and no file is created.
    """
    path = folder
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
        for name in file_names:
            path = folder / name
            if path.exists():
                path.open("ab").close()
    except FileExistsError as error:
        raise InputError(f"cannot write to {folder}: it is not a folder") from error
    except OSError as error:
        raise InputError(f"cannot write to {path}: {error.strerror}") from error


def write_atomically(path: Path, data: bytes | memoryview) -> None:
    """Replace a file, so that a kill or a full disk leaves either the old one or the new one."""
    # With a fixed name, the next write clears away whatever a kill left behind.
    partial = path.with_name(f"{path.name}.partial")
    try:
        with partial.open("wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        with suppress(OSError):
            partial.unlink()
        raise InputError(f"cannot write to {path}: {error.strerror}") from error

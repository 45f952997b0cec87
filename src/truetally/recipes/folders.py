"""Finding out before a run, rather than at its end, that its results cannot be written."""

import tempfile
from pathlib import Path

from truetally.errors import InputError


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

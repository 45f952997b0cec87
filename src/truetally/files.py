"""Opens a text file or a pipe, which may be gzipped, in UTF-8 or as its byte-order mark says."""

import codecs
import gzip
import io
import os
import sys
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TextIO

from truetally.errors import InputError

STDIN = "standard input"
READ_ERRORS = (OSError, EOFError, zlib.error, UnicodeError)

_GZIP = b"\x1f\x8b"
_MARKS = (  # UTF-32 comes first: one of its marks begins with one of UTF-16's
    ((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE), "utf-32"),
    ((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE), "utf-16"),
    ((b"",), "utf-8-sig"),
)


@contextmanager
def open_text(
    path: str | os.PathLike[str] | None, *, errors: str = "strict", newline: str | None = "\n"
) -> Iterator[TextIO]:
    """Open a file, or standard input for `None`, to be read once from start to end.

    `errors` and `newline` are those of `open`. A failure raises an `InputError` that names it.
    """
    stdin: Any = path is None and sys.stdin.buffer
    try:
        with io.BufferedReader(stdin) if path is None else open(path, "rb") as file:
            data: Any = gzip.GzipFile(fileobj=file) if file.peek(2).startswith(_GZIP) else file
            encoding = next(name for mark, name in _MARKS if data.peek(4).startswith(mark))
            yield io.TextIOWrapper(data, encoding, errors, newline)
    except READ_ERRORS as error:
        raise unreadable(STDIN if path is None else path, error) from None


def unreadable(name: object, error: Exception) -> InputError:
    return InputError(f"cannot read {name}: {getattr(error, 'strerror', None) or error}")

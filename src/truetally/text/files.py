"""Files that hold one segment of text on each line."""

import os
import re
from collections.abc import Iterator
from functools import partial

from truetally.errors import InputError
from truetally.files import STDIN, open_text

__all__ = ["LINE_CHARACTERS", "STDIN", "open_text", "read_lines", "stream_lines"]

LINE_CHARACTERS = 1_000_000
"""The longest segment that a file may hold."""

_UNDECODED = re.compile("[\udc80-\udcff]")


def stream_lines(path: str | os.PathLike[str] | None) -> Iterator[str]:
    """Yield the lines of a file, or of standard input for `None`, without their ends.

    Only a line feed ends a line: `str.splitlines` also splits at characters that occur inside real
    sentences. A file without any line feed is split at its carriage returns.
    """
    name = STDIN if path is None else path
    with open_text(path, errors="surrogateescape") as text:
        lines = iter(partial(text.readline, LINE_CHARACTERS + len("\r\r\n")), "")
        for number, line in enumerate(lines, start=1):
            if "\0" in line:
                raise InputError(f"{name} holds NUL characters; if it is UTF-16, save it as UTF-8")
            if not line.isascii() and _UNDECODED.search(line):
                raise InputError(f"{name}, line {number}: not valid utf-8; save it as UTF-8")
            if len(segment := line.rstrip("\r\n")) > LINE_CHARACTERS:
                raise InputError(
                    f"{name}, line {number}: longer than the limit of {LINE_CHARACTERS:,} "
                    "characters; put one segment on each line"
                )
            if number == 1 and not line.endswith("\n"):
                yield from line.removesuffix("\r").split("\r")
            else:
                yield segment


def read_lines(path: str | os.PathLike[str]) -> list[str]:
    """Return all the lines that `stream_lines` yields."""
    return list(stream_lines(path))

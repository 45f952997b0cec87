"""Text files as people save them: one segment a line."""

import codecs
import gzip
import io
import os
import zlib

from truetally.errors import InputError


def read_lines(path: str | os.PathLike[str]) -> list[str]:
    """Return a file's lines without their ends.

    The file is UTF-8, or UTF-16 with a byte-order mark, and may be gzipped. Only a line feed ends
    a line: `str.splitlines` also splits at characters that occur inside real sentences.
    """
    try:
        with open(path, "rb") as file:
            data = file.read()
        if data.startswith(b"\x1f\x8b"):
            data = gzip.decompress(data)
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(
            f"cannot read {path}: {getattr(error, 'strerror', None) or error}"
        ) from None
    utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = data.decode("utf-16" if utf16 else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise InputError(
            f"{path}, line {line}: not valid {error.encoding}; save it as UTF-8"
        ) from None
    if "\0" in text:
        raise InputError(f"{path} holds NUL characters; if it is UTF-16, save it as UTF-8")
    return [line.rstrip("\r\n") for line in io.StringIO(text, newline="\n")]

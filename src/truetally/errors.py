"""What truetally raises and warns, and how it keeps users' text inert on a terminal."""

import inspect
import re
import signal
import sys
import traceback
import warnings
from collections.abc import Callable, Iterable
from typing import TextIO

HIDDEN = "***"
# A password that was not escaped may hold any sign, so it runs to the address's last @.
_USER_INFO = re.compile(r"(?<=://)(?:[^\s/:@]{0,256}:\S{0,4096}|[^\s/]{1,4096})(?=@)")
_SECRET_PARAMETER = re.compile(
    r"([?&;][\w.-]{0,64}(?:password|passwd|pwd|token|secret|key|sig|signature|credential)=)"
    r"[^\s&;'\"]+",
    re.IGNORECASE,
)
_SHORTEST_SECRET = 4  # a shorter one is not told from the words around it

_diverted_to: Callable[[str], None] | None = None


class TallyWarning(UserWarning):
    """Something deserves a look, and the run goes on."""


class InputError(ValueError):
    """A file, folder or option cannot be used. Commands print it as one line and exit with 2."""


class ExchangeError(RuntimeError):
    """The ranks could not merge their windows. Each rank still holds its own."""


class GuardError(RuntimeError):
    """The guard has found an error, and was told to stop. Every rank raises it at one flush."""


def missing_extra(extra: str) -> ImportError:
    """Return the error for a feature whose optional dependencies are not installed."""
    return ImportError(
        f"this needs truetally's {extra!r} extra: run `pip install '.[{extra}]'` in its checkout"
    )


def reraise_interruption(error: BaseException) -> None:
    """Raise `error` again if a signal's handler raised it, and so not the code that was running.

    A handler is known by being installed, or by having been passed the frame that it interrupted.
    """
    handlers = [signal.getsignal(number) for number in range(1, signal.NSIG)]
    installed = {getattr(handler, "__code__", None) for handler in handlers}
    for frame, _ in list(traceback.walk_tb(error.__traceback__))[1:]:
        names, rest, _, values = inspect.getargvalues(frame)
        given = [values.get(name) for name in names]
        given += values[rest] if rest and type(values.get(rest)) is tuple else ()
        if frame.f_code in installed or (frame.f_back and any(v is frame.f_back for v in given)):
            raise error


def warn(message: str) -> None:
    """Issue a `TallyWarning`."""
    if _diverted_to is not None:
        _diverted_to(printable(without_secrets(message)))
    else:
        warnings.warn(printable(without_secrets(message)), TallyWarning, stacklevel=2)


def divert_warnings(listener: Callable[[str], None] | None) -> None:
    """Give our warnings to a listener instead, in a program that never asked for truetally."""
    global _diverted_to
    _diverted_to = listener


def without_secrets(text: str, known: Iterable[str] = ()) -> str:
    """Hide the credentials in any address, and these `known` ones wherever they stand.

    >>> without_secrets("no answer from https://ada:p@ss@host/api?run=7&token=abc")
    'no answer from https://***@host/api?run=7&token=***'
    """
    for secret in sorted(known, key=len, reverse=True):
        if len(secret) >= _SHORTEST_SECRET:
            # Each `repr` that it has been through may have escaped its quotes and backslashes.
            text = re.sub(r"\\{0,15}".join(map(re.escape, secret)), HIDDEN, text)
    return _SECRET_PARAMETER.sub(rf"\1{HIDDEN}", _USER_INFO.sub(HIDDEN, text))


def show_warnings_plainly() -> None:
    """Print each `TallyWarning` as one line without a source location, as a command should."""
    show_other = warnings.showwarning

    def show(message: Warning | str, category: type[Warning], *where: object) -> None:
        if issubclass(category, TallyWarning):
            print(f"truetally: warning: {message}", file=sys.stderr)
        else:
            show_other(message, category, *where)  # type: ignore[arg-type]

    warnings.showwarning = show  # type: ignore[assignment]


def printable_on(stream: TextIO, text: str) -> str:
    """Return `printable(text)`, with what the stream's encoding lacks spelled out too."""
    encoding = getattr(stream, "encoding", None) or "utf-8"
    return printable(text).encode(encoding, "backslashreplace").decode(encoding)


def printable(text: str) -> str:
    r"""Spell out control characters, so that text cannot steer a terminal or break a line.

    >>> print(printable("red\x1b[31m\n"))
    red\x1b[31m\n
    """
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)

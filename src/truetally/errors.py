"""What truetally raises and warns, and how it keeps users' text inert on a terminal."""

import warnings


class TallyWarning(UserWarning):
    """Something deserves a look, and the run goes on."""


class InputError(ValueError):
    """A file, folder or option cannot be used. Commands print it as one line and exit with 2."""


class ExchangeError(RuntimeError):
    """The ranks could not merge their windows. Each rank still holds its own."""


def warn(message: str) -> None:
    """Issue a `TallyWarning`."""
    warnings.warn(printable(message), TallyWarning, stacklevel=2)


def printable(text: str) -> str:
    r"""Spell out control characters, so that text cannot steer a terminal or break a line.

    >>> print(printable("red\x1b[31m\n"))
    red\x1b[31m\n
    """
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)

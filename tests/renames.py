"""Takes another library's private name away, as a rename in one of its releases would."""

from contextlib import contextmanager
from unittest import mock


@contextmanager
def renamed(name):
    """Have a `Private` look for a name that does not exist, while the library itself works on."""
    gone = f"{name.path}_of_old"
    with mock.patch.multiple(name, path=gone, _parts=gone.split(".")):
        name.forget()
        try:
            yield
        finally:
            name.forget()

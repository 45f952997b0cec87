"""Another library's private names, which any of its releases may rename.

Each is declared once, in that library's file, with what is lost without it. It is looked up when it
is first used and never at import, so a rename costs one feature and one warning:

>>> cached = Private("re", "_cache", "the cache's size is not reported")
>>> cached.get() is not None
True
"""

import importlib
from functools import reduce
from typing import Any, ClassVar

from truetally.errors import warn

_MISSING: Any = object()


class Private:
    """The dotted `path` in the module or class named `owner`.

    `cost` says what users lose without it. With none, the fallback is as good, and nothing is said.
    """

    declared: ClassVar[list["Private"]] = []
    _is_resolved: bool
    _has_warned: bool

    def __init__(self, owner: str, path: str, cost: str = "") -> None:
        self.owner, self.path, self.cost = owner, path, cost
        self._parts = path.split(".")
        self.forget()
        Private.declared.append(self)

    def __repr__(self) -> str:
        return f"{self.owner}.{self.path}"

    def get(self, default: Any = None) -> Any:
        """Return a module's name, or `default`."""
        if not self._is_resolved:
            try:
                module = importlib.import_module(self.owner)
            except ImportError:
                module = None
            self._found, self._is_resolved = self.of(module, _MISSING), True
        return default if self._found is _MISSING else self._found

    def of(self, holder: object, default: Any = None) -> Any:
        """Return the attribute of `holder`, an instance of the owner, or `default`."""
        try:
            return reduce(getattr, self._parts, holder)
        except AttributeError:
            self.miss()
            return default

    def miss(self) -> None:
        """Say, the first time, that the name is gone or no longer works as it did."""
        if self.cost and not self._has_warned:
            self._has_warned = True
            warn(f"{self.cost}: truetally needs {self}, which this version does not have")

    def forget(self) -> None:
        """Look the name up anew at its next use."""
        self._found, self._is_resolved, self._has_warned = _MISSING, False, False

"""Picks the figures of a report that go to a service, and gives them names that it accepts."""

import zlib
from collections.abc import Callable, Iterable, Sequence
from fnmatch import fnmatchcase
from typing import TypeVar

from truetally.report import Report
from truetally.sinks.headlines import large_errors
from truetally.sinks.histograms import Histogram, histogram_of
from truetally.states import Undefined

T = TypeVar("T")


class Series:
    """Gives each key a name of its own, and keeps to it.

    `spell` rewrites a key by the service's rules. A name that is `reserved`, or that another key
    has, gets a checksum of the key as a suffix.

    >>> series = Series(None, lambda key: key.replace("%", "_"))
    >>> series.scalars(Report(values={"a%": 1, "a_": 2, "b": Undefined()}))
    {'a__763b9c5e': 1, 'a_': 2}
    """

    def __init__(
        self,
        patterns: Sequence[str] | None,
        spell: Callable[[str], str],
        reserved: Iterable[str] = (),
    ) -> None:
        self._patterns = patterns
        self._spell = spell
        self._taken = set(reserved)
        # A key that the patterns leave out has the name `None`.
        self._scalar_names: dict[str, str | None] = {}
        self._histogram_names: dict[str, str | None] = {}

    def scalars(self, report: Report) -> dict[str, float]:
        """Return the figures that exist. NaN and inf are among them."""
        defined = {key: value for key, value in report.items() if not isinstance(value, Undefined)}
        names = self._scalar_names
        if self._patterns is not None:
            for key, bound in large_errors(report).items():
                if self._wanted(key) and names.get(bound) is None:
                    names[bound] = self._claim(bound)
        return self._rename(defined, names)

    def histograms(self, report: Report) -> dict[str, Histogram]:
        """Return the histograms of the states that have one."""
        found = filter(None, (histogram_of(*item) for item in report.states.items()))
        return self._rename({each.key: each for each in found}, self._histogram_names)

    def _rename(self, items: dict[str, T], names: dict[str, str | None]) -> dict[str, T]:
        # A key that is fine as it stands has the first claim to its own name.
        for key in sorted(items.keys() - names.keys(), key=lambda k: (self._spell(k) != k, k)):
            names[key] = self._claim(key) if self._wanted(key) else None
        return {name: value for key, value in items.items() if (name := names[key]) is not None}

    def _wanted(self, key: str) -> bool:
        return self._patterns is None or any(
            key == pattern or fnmatchcase(key, pattern) for pattern in self._patterns
        )

    def _claim(self, key: str) -> str:
        name = self._spell(key)
        while name in self._taken:
            name += f"_{zlib.crc32(key.encode(errors='backslashreplace')):08x}"
        self._taken.add(name)
        return name

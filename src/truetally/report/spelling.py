"""Suggests the keys that an absent one may stand for."""

import bisect
import difflib
from collections.abc import Collection, Iterable

from truetally.states import Undefined

# Comparing two spellings takes some 30 µs, so an absent key is compared with only so many.
_COMPARED_AT_MOST = 100


def absent(key: object, keys: Collection[str]) -> Undefined:
    """Return what a report gives for a key that it lacks."""
    near, ending = _spelled_like(str(key), keys), f"/{key}"
    near += [k for k in keys if k.endswith(ending) and k not in near][:3]
    hint = f"; did you mean {' or '.join(map(repr, near))}?" if near else ""
    return Undefined(f"there is no key {key!r}{hint}")


def _spelled_like(key: str, keys: Iterable[str]) -> list[str]:
    ordered = sorted(keys)
    start = bisect.bisect(ordered, key) - _COMPARED_AT_MOST // 2
    start = max(min(start, len(ordered) - _COMPARED_AT_MOST), 0)
    return difflib.get_close_matches(key, ordered[start : start + _COMPARED_AT_MOST])

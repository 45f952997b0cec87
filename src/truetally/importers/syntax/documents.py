"""JSON that spans lines. Where it is broken or cut short, the objects inside it still count."""

import json
import re
from collections.abc import Iterator
from typing import Any

from truetally.runlog.lines import Damage

START = re.compile(r"\s*(?:\[\s*\{|\{\s*\n|\{[^\n]*[\[{,]\s*\n)")

_DECODER = json.JSONDecoder()
_MOST_FAULTS = 1000  # finding the line of one takes a pass over the text


def is_followed_by_text(head: str) -> bool:
    """Say whether the JSON at the start of a text only opens a log, as its settings may."""
    try:
        rest = head.lstrip()[_DECODER.raw_decode(head.lstrip())[1] :].lstrip()
    except (ValueError, RecursionError):
        return False
    return bool(rest) and not START.match(rest)


def objects(text: str, damage: Damage) -> Iterator[tuple[int, dict[str, Any]]]:
    """Yield each outermost object that is whole, with the number of its first line."""
    faults: set[int] = set()
    end = counted = 0
    line = 1
    while (start := text.find("{", end)) >= 0 and len(faults) < _MOST_FAULTS:
        line, counted = line + text.count("\n", counted, start), start
        try:
            found, end = _DECODER.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            faults.add(getattr(error, "lineno", line))
            end = start + 1
        else:
            yield line, found
    for number in faults:
        damage.note(number)

"""Tokenisers, by the names that sacreBLEU gives them."""

import re
import string
from collections.abc import Callable

_ENTITIES = (("&quot;", '"'), ("&amp;", "&"), ("&lt;", "<"), ("&gt;", ">"))
_ALWAYS_APART = {ord(c): f" {c} " for c in string.punctuation if c not in "',-."}
_MARK_AFTER_NON_DIGIT = re.compile(r"([^0-9])([.,])")
_MARK_BEFORE_NON_DIGIT = re.compile(r"([.,])([^0-9])")
_DASH_AFTER_DIGIT = re.compile(r"(?<=[0-9])-")


def tokenize_13a(segment: str) -> list[str]:
    """Tokenise as WMT's mteval-v13a does.

    >>> tokenize_13a("It's 3.50, or 4.")
    ["It's", '3.50', ',', 'or', '4', '.']
    """
    segment = segment.replace("<skipped>", "").replace("-\n", "")
    for entity, character in _ENTITIES:
        segment = segment.replace(entity, character)
    segment = f" {segment} ".translate(_ALWAYS_APART)
    segment = _MARK_AFTER_NON_DIGIT.sub(r"\1 \2 ", segment)
    segment = _MARK_BEFORE_NON_DIGIT.sub(r" \1 \2", segment)
    return _DASH_AFTER_DIGIT.sub(" - ", segment).split()


TOKENIZERS: dict[str, Callable[[str], list[str]]] = {"13a": tokenize_13a, "none": str.split}

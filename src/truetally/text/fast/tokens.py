"""Tokenises a batch in one pass, and numbers the tokens.

Every tokeniser comes down to a class for each character, and a rule for when a mark stands alone.
"""

import functools
import re
import string
import sys
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import numpy.typing as npt

from truetally.text.fast import compiled
from truetally.text.segments import Batch, Integers
from truetally.text.tokenizers import CHINESE, SYMBOLS, clean_13a, has_markup

Numbers = npt.NDArray[np.int32]
_Characters = npt.NDArray[np.uint32]
_Classes = npt.NDArray[np.uint8]

SCRAMBLE = 0x2545F4914F6CDD1D
"""An odd constant that spreads keys over the high bits of their product with it."""

_LETTER, _DIGIT, _SPACE, _APART, _MARK, _DASH, _EDGE = range(7)
_CODE_POINTS = sys.maxunicode + 1
_WESTERN = {_DIGIT: "[0-9]", _MARK: "[.,]", _DASH: "-", _APART: f"[{re.escape(SYMBOLS)}]"}
_PATTERNS = {
    "13a": _WESTERN,
    "zh": {**_WESTERN, _APART: f"[{re.escape(SYMBOLS)}{CHINESE}]"},
    "intl": {_DIGIT: r"\p{N}", _MARK: r"\p{P}", _APART: r"\p{S}"},
    "chrf": {_EDGE: f"[{re.escape(string.punctuation)}]"},
}
_FIRST: dict[str, Callable[[str], str]] = {"13a": clean_13a, "zh": str.strip, "intl": str.rstrip}


class Tokens(NamedTuple):
    """A batch as numbers, which within a segment are equal just where the tokens are.

    Text `t` is `numbers[bounds[t] : bounds[t + 1]]`. Segment `s` has its hypothesis at text
    `first[s]`, and its references from there up to `first[s + 1]`.
    """

    numbers: Numbers
    bounds: Integers
    first: Integers


def tokenize(batch: Batch, name: str) -> Tokens:
    """Tokenise with one of our own tokenisers, `chrf` for its words, or `every` for characters."""
    texts, lengths = batch.hypotheses + batch.references, batch.lengths
    joined = "".join(texts)
    if has_markup(joined) if name == "13a" else name in _FIRST:
        cleaned = list(map(_FIRST[name], texts))
        if cleaned != texts:
            joined, lengths = "".join(cleaned), np.fromiter(map(len, cleaned), np.int64, len(texts))
    # One block for both: malloc would hand two back to the system, and fault them in each time.
    characters, numbers = np.array([joined, ""]).view(np.uint32).reshape(2, -1)
    tokens = Tokens(
        numbers.view(np.int32),
        np.zeros(len(texts) + 1, np.int64),
        np.concatenate(([0], np.cumsum(batch.nrefs + 1))),
    )
    offsets = np.concatenate(([0], np.cumsum(lengths)))
    longest = int(lengths.max()) * (1 + int(batch.nrefs.max()))
    words = np.empty((table_size(min(longest, len(characters))), 2), np.int32)
    _scan(characters, offsets, _classes(name), name == "13a", words, *tokens)
    return tokens


def table_size(entries: int) -> int:
    """Return a power of two above `entries`."""
    return 1 << entries.bit_length()


@functools.cache
def _classes(name: str) -> _Classes:
    classes = np.full(_CODE_POINTS, _APART if name in ("char", "every") else _LETTER, np.uint8)
    reach = _CODE_POINTS if name == "intl" else 0x10000
    alphabet = np.arange(reach, dtype="<u4").tobytes().decode("utf-32-le", "surrogatepass")
    find = re.finditer
    if name == "intl":
        from regex import finditer as find  # type: ignore[assignment]
    for character_class, pattern in _PATTERNS.get(name, {}).items():
        for run in find(f"{pattern}+", alphabet):
            classes[run.start() : run.end()] = character_class
    if name != "every":
        classes[[space.start() for space in re.finditer(r"\s", alphabet)]] = _SPACE
    return classes


@compiled
def _alone(text: _Characters, at: int, classes: _Classes, padded: bool) -> bool:
    """Say whether the mark at `at` is a token of its own. `padded` puts spaces around the text."""
    character_class, last = classes[text[at]], len(text) - 1
    if character_class == _DASH:
        return at > 0 and classes[text[at - 1]] == _DIGIT
    if character_class == _EDGE:
        if at == last or classes[text[at + 1]] == _SPACE:
            return True
        if at > 0 and classes[text[at - 1]] != _SPACE:
            return False
        while at < last and classes[text[at + 1]] != _SPACE:
            at += 1
        return bool(classes[text[at]] != _EDGE)
    if padded if at == last else classes[text[at + 1]] != _DIGIT:
        return True
    # Before a digit, only the rule "a mark after a non-digit" can free it. That rule consumes
    # characters in pairs, so along a run of marks it frees every other one.
    start = at
    while start > 0 and classes[text[start - 1]] == _MARK:
        start -= 1
    frees_first = padded if start == 0 else classes[text[start - 1]] != _DIGIT
    return frees_first == ((at - start) % 2 == 0)


@compiled
def _scan(
    characters: _Characters,
    offsets: Integers,
    classes: _Classes,
    padded: bool,
    words: Numbers,
    numbers: Numbers,
    bounds: Integers,
    first: Integers,
) -> None:
    """Fill `numbers` and `bounds`.

    A lone character is numbered by its code point, and a longer token by where the segment first
    has it. `words` is a hash table of those places and lengths, emptied for each segment.
    """
    segments, written = len(first) - 1, 0
    for segment in range(segments):
        nrefs = first[segment + 1] - first[segment] - 1
        first_ref = segments + first[segment] - segment
        size = offsets[segment + 1] - offsets[segment]
        size += offsets[first_ref + nrefs] - offsets[first_ref]
        mask = 0
        while mask < size:
            mask = 2 * mask + 1
        for slot in range(mask + 1):
            words[slot, 0] = words[slot, 1] = 0  # both, so that this compiles to one memset
        for nth in range(nrefs + 1):
            source = first_ref + nth - 1 if nth else segment
            origin = offsets[source]
            text = characters[origin : offsets[source + 1]]
            at = 0
            while at < len(text):
                start, number = at, np.int64(text[np.uint64(at)])
                character_class = classes[number]
                at += 1
                if character_class == _SPACE:
                    continue
                if character_class <= _DIGIT or (
                    character_class > _APART and not _alone(text, start, classes, padded)
                ):
                    digest = number
                    while at < len(text):
                        character = text[np.uint64(at)]
                        if classes[character] > _DIGIT and (
                            classes[character] <= _APART or _alone(text, at, classes, padded)
                        ):
                            break
                        digest = digest * 33 + character
                        at += 1
                    length = at - start
                    if length > 1:
                        place = (digest * SCRAMBLE >> 36) & mask
                        while words[place, 1]:
                            if words[place, 1] == length:
                                known, same = words[place, 0], 0
                                while same < length and (
                                    characters[np.uint64(known + same)]
                                    == text[np.uint64(start + same)]
                                ):
                                    same += 1
                                if same == length:
                                    break
                            place = (place + 1) & mask
                        else:
                            words[place, 0], words[place, 1] = origin + start, length
                        number = _CODE_POINTS + words[place, 0]
                numbers[np.uint64(written)] = number
                written += 1
            bounds[first[segment] + nth + 1] = written

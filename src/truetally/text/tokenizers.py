"""Tokenisers, by the names that sacreBLEU gives them, and those that chrF++ and TER use."""

import functools
import re
import string
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

from truetally.errors import InputError, missing_extra

SYMBOLS = "".join(c for c in string.punctuation if c not in "',-.")
"""What 13a and zh always set apart."""

CHINESE = (
    "\u2001-\u2a6d\u2e80-\u2fdf\u2ff0-\u303f\u3100-\u312f\u31a0-\u31ef\u3200-\u4db5\u4e00-\u9fbb"
    "\uf900-\ufa2d\ufa30-\ufa6a\ufa70-\ufad9\ufe10-\ufe1f\ufe30-\ufe4f\uff00-\uffef"
)
"""What zh sets apart too. Published scores have the first range in place of CJK Extension B."""

_ENTITIES = (("&quot;", '"'), ("&amp;", "&"), ("&lt;", "<"), ("&gt;", ">"))
_SYMBOL = f"([{re.escape(SYMBOLS)}])"
_TER_MARKS = '.,?:;!"()'
_TER_ASIAN_MARKS = "、。〈-】〔-〟｡-･・．，？：；！＂（）"
_TER_ASIAN_LETTERS = (
    "\u2e80-\u2eff\u31c0-\u31ef\u3200-\u4dbf\u4e00-\u9fff\uf900-\ufaff\ufe30-\ufe4f"
)


def has_markup(text: str) -> bool:
    """Say whether `clean_13a` may have work to do."""
    return "\n" in text or ("<" in text and "<skipped>" in text) or ("&" in text and _escaped(text))


def clean_13a(segment: str) -> str:
    """Undo the markup of WMT's old SGML files, as mteval-v13a does before it tokenises."""
    if not has_markup(segment):
        return segment
    return _unescape(segment.rstrip().replace("<skipped>", "").replace("-\n", ""))


def tokenize_13a(segment: str) -> list[str]:
    """Tokenise as WMT's mteval-v13a does.

    >>> tokenize_13a("It's 3.50, or 4.")
    ["It's", '3.50', ',', 'or', '4', '.']
    """
    return _split_marks(_apart(_SYMBOL, f" {clean_13a(segment)} "))


def tokenize_zh(segment: str) -> list[str]:
    """Set Chinese characters apart, and treat the rest much as 13a does.

    >>> tokenize_zh("GDP增长3.5%")
    ['GDP', '增', '长', '3.5', '%']
    """
    return _split_marks(_apart(_SYMBOL, _apart(f"([{CHINESE}])", segment.strip())))


def tokenize_intl(segment: str) -> list[str]:
    """Set apart Unicode's symbols, and its punctuation except between digits, as mteval-v14 does.

    >>> tokenize_intl("«Nur 5,50€»")
    ['«', 'Nur', '5,50', '€', '»']
    """
    segment = segment.rstrip()
    for pattern, spaced in _intl_rules():
        segment = pattern.sub(spaced, segment)
    return segment.split()


def tokenize_char(segment: str) -> list[str]:
    """Return the characters other than whitespace."""
    return list("".join(segment.split()))


def tokenize_chrf(segment: str) -> list[str]:
    """Return chrF++'s words: each gives up one ASCII mark, from its end or else from its start.

    >>> tokenize_chrf("(so) 'tis")
    ['(so', ')', "'", 'tis']
    """
    words = []
    for word in segment.split():
        if len(word) > 1 and word[-1] in string.punctuation:
            words += [word[:-1], word[-1]]
        elif len(word) > 1 and word[0] in string.punctuation:
            words += [word[0], word[1:]]
        else:
            words.append(word)
    return words


def normalize_ter(segment: str, asian: bool) -> str:
    """Put spaces between tokens, as tercom's `-N` does."""
    segment = _unescape(segment.rstrip().replace("\n-", "").replace("\n", " "))
    segment = _apart(_SYMBOL, f" {segment} ").replace("'s ", " 's ")
    if asian:
        segment = _apart(f"([{_TER_ASIAN_LETTERS}{_TER_ASIAN_MARKS}])", segment)
    return " ".join(_split_marks(segment))


def strip_ter_marks(segment: str, asian: bool) -> str:
    """Remove the punctuation that tercom's `-P` removes."""
    return re.sub(f"[{_TER_MARKS}{_TER_ASIAN_MARKS if asian else ''}]", "", segment)


def _escaped(text: str) -> bool:
    return re.search("&(quot|amp|lt|gt);", text) is not None


def _unescape(segment: str) -> str:
    for entity, character in _ENTITIES:
        segment = segment.replace(entity, character)
    return segment


def _apart(pattern: str, segment: str) -> str:
    return " ".join(re.split(pattern, segment))


def _split_marks(segment: str) -> list[str]:
    """Set apart full stops and commas unless digits surround them, and a dash after a digit."""
    segment = re.sub(r"([^0-9])([.,])", lambda found: f"{found[1]} {found[2]} ", segment)
    segment = re.sub(r"([.,])([^0-9])", lambda found: f" {found[1]} {found[2]}", segment)
    return re.sub(r"-(?<=[0-9]-)", " - ", segment).split()


@functools.cache
def _intl_rules() -> list[tuple[Any, str]]:
    # sacreBLEU takes its categories from `regex`, whose Unicode is newer than the interpreter's.
    import regex

    rules = {r"(\P{N})(\p{P})": r"\1 \2 ", r"(\p{P})(\P{N})": r" \1 \2", r"(\p{S})": r" \1 "}
    return [(regex.compile(pattern), spaced) for pattern, spaced in rules.items()]


OWN: dict[str, Callable[[str], list[str]]] = {
    "13a": tokenize_13a,
    "intl": tokenize_intl,
    "zh": tokenize_zh,
    "char": tokenize_char,
    "none": str.split,
}
BORROWED = ("ja-mecab", "ko-mecab", "flores101", "flores200", "spm", "spBLEU-1K")
FOR_LANGUAGE = {"zh": "zh", "ja": "ja-mecab", "ko": "ko-mecab"}


class Borrowed(NamedTuple):
    """One of sacreBLEU's tokenisers: what puts spaces between tokens, and its signature."""

    spaced: Callable[[str], str]
    signature: str


@functools.cache
def borrow(name: str) -> Borrowed:
    """Load a tokeniser from sacreBLEU, which downloads a SentencePiece model on first use."""
    try:
        from sacrebleu.metrics.bleu import BLEU

        tokenizer = BLEU(tokenize=name).tokenizer
    except (ImportError, RuntimeError) as error:
        if isinstance(error, RuntimeError) and "extra dependencies" not in str(error):
            raise InputError(f"cannot load the {name} tokeniser: {error}") from error
        raise missing_extra("sacrebleu") from error
    except OSError as error:
        raise InputError(f"cannot get the model of the {name} tokeniser: {error}") from error
    lock = threading.Lock()  # a MeCab tagger holds the sentence that it is working on

    def spaced(segment: str) -> str:
        with lock:
            return str(tokenizer(segment.rstrip()))

    return Borrowed(spaced, tokenizer.signature())

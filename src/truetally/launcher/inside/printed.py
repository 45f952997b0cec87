"""Finds the losses in what a script prints. Only the numbers and their labels leave the process."""

import re
from collections import deque
from collections.abc import Iterable

from truetally.launcher.spool import Printed

_ESCAPE = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")
_NUMBER = re.compile(r"(?<![\w.])\d+\.\d+(?:[eE][-+]?\d+)?(?![\d%]|\.\d)")
_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+")
_LOSSES = frozenset(
    {"loss", "losses", "nll", "ce", "xent", "entropy", "bce", "mse", "mae", "ppl", "perplexity"}
)
_HELD_OUT = frozenset({"val", "valid", "validation", "dev", "eval", "evaluation", "test"})
_TRAINING = frozenset({"train", "training", "trn", "tr"})
_FILLERS = frozenset({"tensor", "np", "float", "is", "of"})
_A_RANK = re.compile(r"(rank|gpu|process|worker)\W{0,3}\d", re.IGNORECASE)
_LABEL_WORDS = 4
_LONGEST_LINE = 2000
_LATEST = 16  # for each label: a progress bar prints its running figure over and over


def figures_in(texts: Iterable[str]) -> list[Printed]:
    """Return the latest figures under each label that speaks of a loss, and not of training's.

    >>> [figure[:2] for figure in figures_in(["step 5: train loss 2.41, ", "val loss 2.503"])]
    [('val loss', '2.503')]
    """
    found: dict[str, deque[Printed]] = {}
    for whole in _ESCAPE.sub("", "".join(texts)).splitlines():
        line, start = whole[:_LONGEST_LINE], 0
        for number in _NUMBER.finditer(line):
            words = [w for w in _words(line[start : number.start()]) if w not in _FILLERS]
            words, start = words[-_LABEL_WORDS:], number.end()
            is_named = _LOSSES.intersection(words[-2:]) or _HELD_OUT.intersection(words[-1:])
            if not is_named or _TRAINING.intersection(words):
                continue
            label = " ".join(word for word in words if word in _LOSSES or word in _HELD_OUT)
            is_held_out = bool(_HELD_OUT.intersection(_words(line[:start])))
            figure = Printed(label, number[0], is_held_out, bool(_A_RANK.search(line)))
            latest = found.setdefault(label, deque(maxlen=_LATEST))
            if figure not in latest:
                latest.append(figure)
    return [figure for latest in found.values() for figure in latest]


def _words(text: str) -> list[str]:
    return [word.lower() for word in _WORD.findall(text)]

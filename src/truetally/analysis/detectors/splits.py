"""Tells from the name of a phase or of a loss which data it is of."""

import functools
import re

_HELD_OUT = {"val", "valid", "validate", "validation", "dev", "test", "holdout", "heldout"}
_EVALUATION = _HELD_OUT | {"eval", "evaluate", "evaluation"}


def is_held_out(name: str) -> bool:
    """Tell a name that promises data which is not trained on.

    >>> is_held_out("val_loss"), is_held_out("eval/loss"), is_held_out("valid/train_loss")
    (True, False, False)
    """
    return not _HELD_OUT.isdisjoint(_words(name)) and "train" not in name.lower()


def is_evaluation(name: str) -> bool:
    """Tell a name that says the model is being measured, on whatever data."""
    return not _EVALUATION.isdisjoint(_words(name))


@functools.lru_cache(maxsize=256)
def _words(name: str) -> frozenset[str]:
    return frozenset(re.findall("[a-z]+", name.lower()))

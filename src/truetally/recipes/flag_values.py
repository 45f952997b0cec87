"""Reading a flag's value, with a message that says what was expected."""

import argparse
import ast
import json
import math
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

from truetally.errors import InputError
from truetally.recipes.options import SearchOptions


@dataclass(frozen=True)
class Number:
    """An argparse type for numbers with `low <= number < high`."""

    kind: Callable[[str], float]
    low: float
    high: float
    description: str

    def __call__(self, text: str) -> float:
        try:
            if self.low <= (number := self.kind(text)) < self.high:
                return number
        except ValueError:
            pass
        raise argparse.ArgumentTypeError(f"expected {self.description}, not {text!r}")


@dataclass(frozen=True, eq=False)
class Choice:
    """An argparse type for one of some words."""

    words: Collection[str]

    def __call__(self, text: str) -> str:
        if text not in self.words:
            raise argparse.ArgumentTypeError(f"expected {' or '.join(self.words)}, not {text!r}")
        return text


COUNT = Number(int, 0, 2**31, "a whole number, 0 or more")
SIZE = Number(int, 1, 2**31, "a whole number, 1 or more")
SEED = Number(int, 0, 2**63, "a whole number from 0 to 2**63 - 1")
AMOUNT = Number(float, 0, math.inf, "a number, 0 or more")
POSITIVE = Number(float, math.ulp(0), math.inf, "a number above 0")
FRACTION = Number(float, 0, 1, "a number from 0 to below 1")
SHARE = Number(float, math.ulp(0), 1, "a number above 0 and below 1")
LOSS_SCALE = Number(float, 2.0**-126, 2.0**127, "a number above 0 that float32 holds")
EXPONENT = Number(float, -10, 10, "a number from -10 to below 10")

SEARCH_KEYS = {"beam": SIZE, "max_len_a": AMOUNT, "max_len_b": COUNT, "lenpen": EXPONENT}


def betas(text: str) -> tuple[float, float]:
    try:
        first, second = ast.literal_eval(text)
    except (ValueError, SyntaxError, TypeError):
        raise argparse.ArgumentTypeError(
            f"expected a pair like '(0.9, 0.98)', not {text!r}"
        ) from None
    return FRACTION(str(first)), FRACTION(str(second))


def search(text: str) -> SearchOptions:
    try:
        given = json.loads(text)
    except ValueError:
        given = None
    if not isinstance(given, dict):
        raise argparse.ArgumentTypeError(f"""expected JSON like '{{"beam": 5}}', not {text!r}""")
    settings: dict[str, Any] = {}
    for key, value in given.items():
        if key not in SEARCH_KEYS:
            raise argparse.ArgumentTypeError(f"{key!r} is not one of {', '.join(SEARCH_KEYS)}")
        try:
            settings[key] = SEARCH_KEYS[key](str(value))
        except argparse.ArgumentTypeError as error:
            raise argparse.ArgumentTypeError(f"{key}: {error}") from None
    return SearchOptions(**settings)


def target(text: str) -> str:
    from truetally.numerics.targets import resolve  # which loads torch

    try:
        resolve(text)
    except InputError as error:
        raise argparse.ArgumentTypeError(str(error)) from None
    return text

"""What a log says beside its figures: what was planned, how it ended, and what was not read."""

import re
from collections import deque
from dataclasses import dataclass, field
from typing import NamedTuple

from truetally.importers import failures
from truetally.runlog.run import Failure, Unused

HINTS = re.compile(
    rf"{failures.HINTS}|raining|otal |max_|epochs|arly stopping|Final (?:e?val)|fit` |Best metric"
)
"""One of these is in every line that can be a notice."""

_COUNT = r"(\d[\d,]{0,14})(?![\d.,]*[\de*])"
_PLANS = {
    "step": re.compile(
        rf"(?:Total (?:optimization|training) steps ?[=:]|, total (?:number of )?steps|"
        rf"\bmax_iters ?=) ?{_COUNT}"
    ),
    "epoch": re.compile(
        rf"(?:\bmax_epochs ?= ?|Scheduled epochs: |Start(?:ing)? training for (?=\d+ ep)){_COUNT}"
    ),
}
# Not "Start training" and its like, which many loops print in each epoch.
_STARTED = re.compile(r"\*{3} Running [Tt]raining \*{3}")
_ENDED = re.compile(
    r"(?<![\w/])(?:[Tt]raining (?:is |has )?(?:[Cc]omplete|[Ff]inished|[Dd]one)d?(?! for| epoch)"
    r"|Finished [Tt]raining(?! epoch)|done training in|after training is done|epochs completed in"
    r"|Training time \d+(?::| day)|Final validation metrics|`Trainer.fit` stopped"
    r"|\d: early stopping|Early stopping(?: triggered| at| after|[.!]*$)|\*\*\* Best metric)"
)
_MOST = 1000


class Plan(NamedTuple):
    """A `line` says that the run is to take so many of a `unit`, "step" or "epoch"."""

    line: int
    unit: str
    steps: int


@dataclass
class Notices:
    """`starts` and `endings` are the lines that say that training began and ended, and `unread`
    those with a loss that gave no record."""

    errors: list[Failure] = field(default_factory=list)
    plans: deque[Plan] = field(default_factory=lambda: deque(maxlen=_MOST))
    starts: deque[int] = field(default_factory=lambda: deque(maxlen=_MOST))
    endings: deque[int] = field(default_factory=lambda: deque(maxlen=_MOST))
    unread: Unused | None = None

    def see(self, line: str, number: int) -> None:
        for unit, plan in _PLANS.items():
            if (stated := plan.search(line)) and (count := int(stated[1].replace(",", ""))):
                self.plans.append(Plan(number, unit, count))
        if _STARTED.search(line):
            self.starts.append(number)
        if _ENDED.search(line) and "print(" not in line:
            self.endings.append(number)


def together(*parts: Unused | None) -> Unused | None:
    """Add up counts of unused lines."""
    found = [part for part in parts if part]
    first = min(found, key=lambda part: part.line, default=None)
    return first and Unused(sum(part.count for part in found), first.line, first.text)

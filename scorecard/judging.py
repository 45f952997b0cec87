"""Turns what happened into a verdict. Nothing here knows one library from another."""

import importlib
import math
from dataclasses import dataclass
from enum import Enum

from scorecard import runner


class Verdict(Enum):
    RIGHT = "right"
    WRONG = "wrong"
    CRASH = "crash"
    HANG = "hang"
    NOT_OFFERED = "not offered"


@dataclass(frozen=True)
class Result:
    """A verdict, with the wrong figures or the error's class, and the outcome that it rests on."""

    verdict: Verdict
    detail: str = ""
    outcome: runner.Answers | runner.Crash | runner.Hang | None = None


@dataclass(frozen=True)
class Cell:
    """A library's result as it is usually used and, if that is not right, with its `option`."""

    usual: Result
    option: str = ""
    with_option: Result | None = None
    policy: str = ""
    cause: str = ""


def try_out(module, situation, limit):
    """Run a situation through the library that `module` drives."""
    library, name = importlib.import_module(module), situation.name

    def attempt(**options):
        arguments = situation.given | options
        outcome = runner.run(module, situation.task, arguments, situation.worlds, limit)
        return judge(situation, outcome)

    usual = attempt() if hasattr(library, situation.task) else Result(Verdict.NOT_OFFERED)
    if usual.verdict is Verdict.RIGHT:
        return Cell(usual)
    policy, cause = (getattr(library, notes, {}).get(name, "") for notes in ("POLICIES", "CAUSES"))
    option, options = getattr(library, "OPTIONS", {}).get(name, ("", None))
    return Cell(usual, option, attempt(**options) if option else None, policy, cause)


def judge(situation, outcome):
    """The first rank must be right, and so must each other one that gives an answer."""
    if isinstance(outcome, runner.Hang):
        return Result(Verdict.HANG, "", outcome)
    if isinstance(outcome, runner.Crash):
        refused = outcome.kind == "ValueError" and any(
            word in outcome.message for word in situation.refusal
        )
        if refused:
            return Result(Verdict.RIGHT, "", outcome)
        return Result(Verdict.CRASH, outcome.kind, outcome)
    first, *others = outcome.ranks
    if situation.refusal:
        return Result(Verdict.WRONG, show(next(iter(first.values()))), outcome)
    for figures in (first, *filter(None, others)):
        offered = {name: right for name, right in situation.extras.items() if name in figures}
        wrong = {
            name: figures.get(name)
            for name, right in (situation.right | offered).items()
            if not _agrees(figures.get(name), right, situation.tolerance)
        }
        if wrong:
            return Result(Verdict.WRONG, describe(wrong, situation), outcome)
    return Result(Verdict.RIGHT, "", outcome)


def _agrees(figure, right, tolerance):
    if right is None:  # NaN is a fair way to say that there is no figure; 0 is not
        return figure is None or figure != figure
    if isinstance(right, list) and isinstance(figure, list):
        pairs = zip(figure, right, strict=False)
        return len(figure) == len(right) and all(_agrees(*pair, tolerance) for pair in pairs)
    if isinstance(right, float) and isinstance(figure, int | float):
        if math.isnan(right):
            return math.isnan(figure)
        return math.isclose(figure, right, rel_tol=tolerance)
    return figure == right  # counts are exact


def describe(figures, situation):
    """Return figures as text, with their names unless the situation asks for just that number."""
    named = len(situation.right) > 1 or figures.keys() != situation.right.keys()
    return ", ".join(
        f"{name} = {show(figure)}" if named or isinstance(figure, bool) else show(figure)
        for name, figure in figures.items()
    )


def show(figure):
    if figure is None:
        return "no figure"
    if isinstance(figure, bool):
        return "yes" if figure else "no"
    if isinstance(figure, list):
        return f"[{', '.join(map(show, figure))}]"
    if isinstance(figure, int | float):
        return f"{figure:,.0f}" if abs(figure) >= 1000 else f"{figure:.4g}"
    return str(figure)

"""Which of a report's figures are shown unasked, and which may not be shown alone."""

import math
import re
from collections.abc import Mapping

from truetally.report import Report
from truetally.states import Auroc, Collected

# The readings that earn a place beside their metric. The run log has them all.
_HEADLINES = re.compile(r"ppl|per_s|mfu|nonfinite|discarded|stderr|macro_f1|(top|pass@)\d+")
# All that a function of `collect` returns is shown, unless it is a table or a curve.
_FEW_FIGURES = 20

# An error bound above this could change the third digit of its figure.
SHOWN_ERROR = 1e-3
# Each bound's reading, and what follows the metric's name in the key of its figure.
BOUNDS = {"error": "", "average_precision_error": "/average_precision"}

# Guessing has the perplexity of the vocabulary's size, and no vocabulary is near this one.
_HIGHEST_PERPLEXITY = 1e7
_DISTANCE = re.compile(r"(?<![a-z])(r?mse|mae|l[12]|huber)(?![a-z0-9])", re.IGNORECASE)


def is_headline(reading: str) -> bool:
    """Tell whether a reading is shown beside its metric's value."""
    return _HEADLINES.fullmatch(reading) is not None


def headlines(report: Report, distances: Mapping[str, bool]) -> list[str]:
    """Return every metric's key, with those of its main readings.

    `distances` says of some losses, by name, whether they are distances, which have no perplexity.

    >>> from truetally.states import Loss
    >>> headlines(Report({"lm": Loss(6, 3), "mse": Loss(6, 3), "depth": Loss(900, 3)}), {})
    ['lm', 'lm/ppl', 'mse', 'depth']
    """
    minor = {
        key
        for key, reading in report.readings().items()
        if not is_headline(reading) or (reading == "ppl" and _is_senseless(report, key, distances))
    }
    for name, state in report.states.items():
        if type(state) is Collected and len(state.figures) <= _FEW_FIGURES:
            minor -= {f"{name}/{reading}" for reading in state.figures}
    return [key for key in report if key not in minor]


def large_errors(report: Report) -> dict[str, str]:
    """Return the keys of the figures that may be far off, each with the key of its bound."""
    return {
        name + figure: f"{name}/{bound}"
        for name, state in report.states.items()
        if type(state) is Auroc
        for bound, figure in BOUNDS.items()
        if report.get(f"{name}/{bound}", 0) > SHOWN_ERROR
    }


def _is_senseless(report: Report, key: str, distances: Mapping[str, bool]) -> bool:
    """Tell whether a perplexity is known not to be one."""
    # The name may stand between a phase and a label, and the longest is the likeliest.
    names = [name for name in distances if f"/{name}/" in f"/{key}"]
    if distances[max(names, key=len)] if names else _DISTANCE.search(key):
        return True
    perplexity = report.get(key, math.nan)
    is_text = any(name.rpartition("/")[2] == "tokens" for name in report.states)
    return perplexity < 1 or (perplexity > _HIGHEST_PERPLEXITY and not is_text)

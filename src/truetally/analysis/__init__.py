"""What a run's log says: findings in plain words, a comparison, and a page of charts."""

import importlib
from typing import TYPE_CHECKING, Any

from truetally.analysis.checks import check
from truetally.analysis.finding import Finding

if TYPE_CHECKING:
    from truetally.analysis.comparison import Comparison, compare
    from truetally.analysis.page import write_report

__all__ = ["Comparison", "Finding", "check", "compare", "write_report"]

# Every Tally needs the rules, and none needs these or the importers that they bring.
_ON_DEMAND = {"Comparison": "comparison", "compare": "comparison", "write_report": "page"}


def __getattr__(name: str) -> Any:
    if name in _ON_DEMAND:
        return getattr(importlib.import_module(f"{__name__}.{_ON_DEMAND[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

"""Reports: the states of a window, and the figures read from them."""

from truetally.report.best import Best
from truetally.report.derived import Formula, derive
from truetally.report.report import Report

__all__ = ["Best", "Formula", "Report", "derive"]

"""What a run's log says: findings in plain words, and a page of charts."""

from truetally.analysis.checks import check
from truetally.analysis.finding import Finding
from truetally.analysis.page import write_report

__all__ = ["Finding", "check", "write_report"]

"""The report: one HTML page that holds its data, its styles and its plotting library."""

from truetally.analysis.page.document import write_report

__all__ = ["write_report"]

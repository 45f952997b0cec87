"""Training metrics for PyTorch."""

from truetally.errors import TallyWarning

__all__ = ["TallyWarning"]

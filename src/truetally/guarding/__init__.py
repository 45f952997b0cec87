"""Catches silently broken training while it runs.

The guard only records states. This package has its hooks and what they measure. They send events to
the detectors in `truetally.analysis.detectors`, each with one mistake's evidence and rule.
"""

from truetally.guarding.guard import Guard, guard

__all__ = ["Guard", "guard"]

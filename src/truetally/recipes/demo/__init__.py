"""The demo: a run on a corpus from `grammar`, whose figures `recalculation` then checks."""

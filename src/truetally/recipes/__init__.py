"""Compact, real training recipes that record their figures with a Tally.

`launch` starts the ranks, `loop` trains any `task.Task` on them, and each subpackage supplies one.
Options and inputs are checked by modules that do not load torch, so that a mistake shows at once.
"""

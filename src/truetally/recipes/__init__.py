"""Compact, real training recipes that record their figures with a Tally.

`launch` starts the ranks, `loop` trains any `Task` on them, and each subpackage supplies a task.
Options and inputs are checked by modules that do not load torch, so that a mistake shows at once.
"""

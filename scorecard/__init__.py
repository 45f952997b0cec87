"""Runs the same awkward situations through truetally and its peers, and judges every answer.

`situations` has the inputs and the right answers, `libraries` how each library is used, `runner`
the processes, `judging` the verdicts, and `table` the output.
"""

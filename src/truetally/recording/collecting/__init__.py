"""`Tally.collect`, for a figure that has no small state.

A call's columns are packed into `Rows` (`columns.py`), which is a state like any other until the
ranks have merged it. A function then makes figures of the rows (`functions.py`), and a second
exchange gives every rank the same ones (`collector.py`).
"""

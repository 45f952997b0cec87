import sys

import numpy as np
from hypothesis import example, given, settings
from hypothesis import strategies as st

import truetally as tt
from truetally.sinks.histograms import histogram_of


@settings(max_examples=100, derandomize=True, deadline=None)
@given(st.lists(st.floats(allow_nan=False, allow_infinity=False), min_size=1, max_size=50))
@example([sys.float_info.max, -sys.float_info.max, 0.0])
@example([100.0, 100.4, 100.5, 101.0])
@example([-100.0, -100.4, -100.5, -101.0])
def test_every_value_is_counted_between_the_edges_around_it(values):
    tally = tt.Tally(sinks=[])
    tally.distribution("x", values)
    _, edges, counts = histogram_of("x", tally.flush(1).states["x"])
    assert edges == sorted(edges) and len(edges) == len(counts) + 1 <= 65
    assert (edges[0], edges[-1], sum(counts)) == (min(values), max(values), len(values))
    bins = np.repeat(np.arange(len(counts)), counts)
    assert all(edges[i] <= x <= edges[i + 1] for i, x in zip(bins, sorted(values), strict=True))

"""A compiled graph holds no number that its device or its integers cannot."""

import shutil

import pytest
import torch

import truetally as tt


@pytest.mark.skipif(not shutil.which("g++"), reason="Inductor needs a C++ compiler")
def test_integers_beyond_int64_stay_exact_under_inductor():
    torch.compiler.reset()
    tally, sizes = tt.Tally(sinks=[]), [2, 30, 4000]

    @torch.compile(fullgraph=True, dynamic=True)
    def forward(x):
        tally.flops(6 * 10**17 * x.numel() + 1, peak=1.0)
        tally.sum("constant", 2**63 + 5)
        tally.sum("negative", 3 - 10**30 * x.numel())

    for size in sizes:
        forward(torch.ones(size))
    report = tally.flush(1)
    assert report["flops"] == sum(6 * 10**17 * size + 1 for size in sizes)
    assert report["constant"] == 3 * (2**63 + 5)
    assert report["negative"] == sum(3 - 10**30 * size for size in sizes)


def test_a_norm_puts_no_float64_in_the_graph():
    """Apple's GPUs have none."""
    tally, dtypes = tt.Tally(sinks=[]), set()

    def backend(graph, _):
        values = (node.meta.get("example_value") for node in graph.graph.nodes)
        dtypes.update(value.dtype for value in values if isinstance(value, torch.Tensor))
        return graph

    @torch.compile(fullgraph=True, backend=backend)
    def forward(x):
        tally.norm("norm", {"a": x * 3, "b": [None, (x * 4).bfloat16()]})

    forward(torch.tensor([2.0**100]))
    assert tally.flush(1)["norm"] == 5 * 2.0**100
    assert torch.bfloat16 in dtypes and torch.float64 not in dtypes

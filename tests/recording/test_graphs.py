"""Recording in a captured graph, whose replays run none of the Python around its operators."""

import gc
import shutil
import weakref

import numpy as np
import pytest
import torch
from devices import Graph, on_cuda, pretend_that_graphs_are_cudas

import truetally as tt
from truetally.recording import compiled


@pytest.fixture
def tally(monkeypatch):
    pretend_that_graphs_are_cudas(monkeypatch)
    return tt.Tally(sinks=[])


def captured(tally, record):
    """Return what replays `record(x)` with a new value in `x`."""
    x = on_cuda(0.0)
    with tally.paused():
        record(x)
        with Graph() as graph:
            record(x)

    def replay(value):
        x.fill_(value)
        graph.replay()

    return replay


def test_each_replay_counts(tally):
    replay = captured(tally, lambda x: tally.mean("x", x))
    assert not tally.flush(0)
    for value in (1, 2, 9):
        replay(value)
    assert tally.flush(1).to_dict() == {"x": 4.0, "x/weight": 3}
    replay(5)
    assert tally.flush_async(2).result()["x"] == 5
    assert not tally.flush(3)


def test_a_replay_counts_where_the_loop_stands(tally):
    replay = captured(tally, lambda x: (tally.sum("x", x), tally.rate("rate", x)))
    replay(1)
    with tally.phase("valid"):
        replay(10)
        with tally.paused():
            replay(100)
    for value in (1e3, 1e4):
        with tally.step() as step:
            with tally.phase("inner"):
                replay(2 * value)
            replay(value)
            step.discard("overflow", when=on_cuda(value > 1e3))
    report = tally.flush(1)
    assert [report[key] for key in ("x", "valid/x", "inner/x")] == [1001, 10, 2000]
    assert [report[key] for key in ("rate", "valid/rate", "inner/rate")] == [11001, 10, 22000]


def test_the_latest_value_is_the_replays_or_the_hosts_whichever_came_last(tally):
    replay = captured(tally, lambda x: tally.last("x", x))
    tally.last("x", 7)
    replay(1)
    assert tally.flush(1)["x"] == 1
    replay(2)
    tally.last("x", 7)
    assert tally.flush(2)["x"] == 7


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda t, x: t.mean("x", 1.0), "on the host"),
        (lambda t, x: t.sum("n", 1), "on the host"),
        (lambda t, x: t.last("last", 1), "on the host"),
        (lambda t, x: t.mean("x", x, np.ones(2)), "on the host"),
        (lambda t, x: t.mean("x", x, mask=[1, 0]), "on the host"),
        (lambda t, x: t.norm("norm", [x, np.ones(2)]), "on the host"),
        (lambda t, x: t.add("bleu", tt.text.bleu(["a"], ["a"])), "on the host"),
        (lambda t, x: t.timer("timer").__enter__(), "on the host"),
        (lambda t, x: t.phase("valid").__enter__(), "on the host"),
        (lambda t, x: t.paused().__enter__(), "on the host"),
        (lambda t, x: t.step().__enter__(), "on the host"),
        (lambda t, x: t.flush(1), "on the host"),
        (lambda t, x: t.mean("new", x), "before the capture"),
        (lambda t, x: t.sum("by", x, by=x.long(), labels=["b", "a"]), "with the same labels"),
    ],
)
def test_what_a_replay_would_leave_out_raises_at_the_capture(tally, call, message):
    x = on_cuda([0.0, 1.0])
    tally.mean("x", x)
    tally.last("last", x[0])
    tally.sum("by", x, by=x.long(), labels=["a", "b"])
    tally.sum("n", 1)
    expected = tally.peek()
    with Graph(), pytest.raises(RuntimeError, match=message):
        call(tally, x)
    assert tally.flush(1) == expected


def test_a_graph_may_outlive_its_tally(monkeypatch):
    pretend_that_graphs_are_cudas(monkeypatch)
    tally, x = tt.Tally(sinks=[]), on_cuda(1.0)
    tally.sum("x", x)
    with Graph() as graph:
        tally.sum("x", x)
    cells = weakref.ref(graph.calls[-1][1][0]._base)
    del tally, graph  # a real graph holds addresses, and no references
    gc.collect()
    assert cells() is not None


def test_a_compiled_graph_on_a_gpu_holds_nothing_that_bars_its_capture():
    tally, graphs = tt.Tally(sinks=[]), []

    def backend(graph, _):
        graphs.append(graph)
        return graph

    @torch.compile(fullgraph=True, backend=backend, dynamic=True)
    def forward(x):
        tally.loss("loss", x.mean(), weight=len(x))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(compiled, "GRAPH_DEVICES", {"meta"})
        forward(torch.ones(3, device="meta"))
    (call,) = graphs[0].graph.find_nodes(op="call_function", target=torch.ops.truetally.record)
    token, _, _, parts, _ = call.args
    assert {node.meta["example_value"].device.type for node in (token, *parts)} == {"meta"}
    assert compiled._TOKENS.meta._dynamo_static_input_type


@pytest.mark.skipif(not shutil.which("g++"), reason="Inductor needs a C++ compiler")
def test_a_gpus_way_through_the_compiler_records_in_the_right_tally(monkeypatch):
    monkeypatch.setattr(compiled, "GRAPH_DEVICES", {"cpu"})

    @torch.compile(fullgraph=True, mode="reduce-overhead")
    def forward(tally, x):
        tally.mean("x", x, weight=2)

    tallies = [tt.Tally(sinks=[]) for _ in range(12)]  # more than the limit of recompilations
    for value in (1.0, 2.0, 9.0):
        for index, tally in enumerate(tallies):
            forward(tally, torch.tensor([value * index]))
    assert [tally.flush(1)["x"] for tally in tallies] == [4 * index for index in range(12)]

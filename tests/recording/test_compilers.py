"""Recording inside `torch.compile` and under activation checkpointing."""

import shutil

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import truetally as tt


def forward(tally, weight, x, ids):
    losses = (x * weight).square()
    tally.loss("loss", losses, mask=ids >= 0, by=ids, labels=["a", "b"])
    tally.loss("scalar", total=losses.sum(), weight=len(x))
    tally.mean("constant", 0.1, 3)
    tally.sum("calls", 1)
    tally.rate("tokens", x.numel())
    tally.min("min", losses)
    tally.max("max", ids)
    tally.last("last", losses[0])
    tally.distribution("distribution", losses)
    tally.norm("norm", [x, weight])
    tally.flops(2 * x.numel(), peak=100.0)
    return losses.sum()


def train(wrap, sizes=(3, 3, 3, 3)):
    tally = tt.Tally(sinks=[], clock=lambda: 0.0)
    weight = torch.tensor(2.0, requires_grad=True)
    run = wrap(lambda weight, x, ids: forward(tally, weight, x, ids))
    for step, size in enumerate(sizes):
        with tally.phase("warm" if step < 1 else "main"), tally.step(), tally.paused(step == 2):
            run(weight, torch.arange(size) + float(step), torch.arange(size) % 3 - 1).backward()
        tally.flush(step)
    return tally.total().to_dict(), weight.grad.item()


@pytest.fixture
def compilations():
    torch.compiler.reset()
    counters = torch._dynamo.utils.counters
    counters.clear()
    return lambda: counters["stats"]["unique_graphs"]


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_a_whole_graph_records_and_compiles_once(compilations, backend):
    if backend == "inductor" and not shutil.which("g++"):
        pytest.skip("Inductor needs a C++ compiler")
    assert train(lambda f: torch.compile(f, fullgraph=True, backend=backend)) == train(lambda f: f)
    assert compilations() == 1


def test_sizes_may_change_without_a_recompilation(compilations):
    def compiled(f):
        return torch.compile(f, fullgraph=True, dynamic=True, backend="aot_eager")

    assert train(compiled, range(3, 9)) == train(lambda f: f, range(3, 9))
    assert compilations() == 1


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_recomputed_forward_pass_is_not_recorded_again(reentrant):
    def checkpointed(f):
        return lambda *args: checkpoint(f, *args, use_reentrant=reentrant)

    assert train(checkpointed) == train(lambda f: f)


def test_checkpointing_inside_a_compiled_graph_records_once(compilations):
    def both(f):
        def checkpointed(*args):
            return checkpoint(f, *args, use_reentrant=False)

        return torch.compile(checkpointed, fullgraph=True, backend="aot_eager")

    assert train(both) == train(lambda f: f)


@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_hooks_still_record_under_checkpointing(reentrant):
    tally = tt.Tally(sinks=[])

    def block(x):
        y = x.sin()
        with torch.no_grad():
            tally.sum("forward", 1)
            tally.add("bleu", tt.text.bleu(["a"], ["a"]))
        if y.requires_grad:
            y.register_hook(lambda _: tally.sum("backward", 1))
        return y.cos()

    checkpoint(block, torch.ones(2, requires_grad=True), use_reentrant=reentrant).sum().backward()
    report = tally.flush(1)
    assert (report["forward"], report["bleu/sys_len"], report["backward"]) == (1, 1, 1)

"""A flush is right, and the run goes on, whichever of torch.distributed's private names is gone."""

import importlib
import warnings
from contextlib import contextmanager
from functools import reduce

import torch.distributed as dist
from ranks import on_ranks

import truetally as tt
from truetally.distributed import c10d, rendezvous
from truetally.private import Private
from truetally.testing import collectives


@contextmanager
def removed(name):
    try:
        owner = importlib.import_module(name.owner)
    except ImportError:
        owner = reduce(getattr, name.owner.split(".")[2:], dist)
    holders = [c for c in getattr(owner, "__mro__", [owner]) if name.path in vars(c)]
    originals = [vars(holder)[name.path] for holder in holders]
    assert holders, f"{name} is not in this torch"
    for holder in holders:
        delattr(holder, name.path)
    name.forget()
    try:
        yield
    finally:
        for holder, original in zip(holders, originals, strict=True):
            setattr(holder, name.path, original)
        name.forget()


def run_without_each_name(rank):
    names = [name for name in vars(c10d).values() if isinstance(name, Private)]
    own_connect, outcomes = rendezvous.connect, {}
    for name in names:
        with removed(name), warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            figures, counts = [], []
            for rendezvous.connect in (own_connect, lambda *_: ""):  # or on the training's group
                tally = tt.Tally(sinks=[])
                tally.mean("x", 1 + 2 * rank)
                figures.append(tally.flush(1)["x"])
                tally.sum("n", 1)
                figures.append(tally.flush_async(2).result()["n"])
                figures.append(len(list(tt.lockstep(range(1 + rank)))))
                counts.append(collectives(tally))
        assert counts[0] == (0 if "store" in name.path else 2) or "sequence" in name.path
        assert isinstance(counts[0], tt.Undefined) == ("sequence" in name.path)
        said = [str(warning.message) for warning in caught]
        assert len(said) == bool(name.cost) and all(repr(name) in line for line in said), said
        outcomes[name.path] = figures
    return outcomes


def test_each_private_name_may_go():
    for outcomes in on_ranks(2, run_without_each_name):
        assert len(outcomes) == 5 and all(figures == [2] * 6 for figures in outcomes.values())

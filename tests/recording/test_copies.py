"""What only the ranks together can see: copies taken for shards, and states that a rank lacks."""

import math
import warnings

import pytest
import torch
import torch.distributed as dist
from devices import Clock
from ranks import on_ranks

import truetally as tt


def told(function, *args):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        return function(*args), [str(warning.message) for warning in caught]


def norms(rank):
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 1, bias=False))
    model(torch.tensor([[rank + 1.5, 4.0]])).sum().backward()  # the ranks' mean is 3, 4
    tally = tt.Tally(sinks=[])
    gradients = [p.grad for p in model.parameters()]
    tally.norm("ddp", gradients)
    tally.norm("said", gradients, replicated=True)
    tally.norm("said equal shards", gradients, replicated=False)
    tally.norm("copies of two shards", torch.tensor([3.0 + rank % 2]))
    tally.norm("copies on one stage", gradients if rank < 2 else [])
    tally.norm("two shards tie", torch.tensor([[2.0, 2.0, 1.0, 4.0][rank]]))
    tally.norm("zeros", torch.zeros(4))
    tally.norm("signs", torch.tensor([1.0, -1.0, 1.0, 1.0]).roll(rank))
    with tally.phase("valid"):
        tally.norm("ddp", gradients)
    return told(tally.flush, 1)


def labels(rank):
    tally = tt.Tally(sinks=[])
    if rank == 0:
        tally.loss("loss", [1.0, 1.0], by=[0, 1], labels=["aux", "later"])
    tally.loss("loss", [3.0], by=[0], labels=["shared"])
    if rank == 1:
        tally.loss("loss/aux", [100.0])
    first = told(tally.flush, 1)
    if rank == 2:
        tally.loss("loss/later", [100.0])
    return first, told(tally.flush, 2)


def saves(rank):
    clock = Clock()
    tally, said = tt.Tally(sinks=[], clock=clock), {}
    for when in ("first window", "later window"):
        if rank == 1:
            tally.loss("loss", 5.0, weight=1)
        said[when] = told(tally.state_dict)[1]
        tally.share()
        clock.now += 10  # as while the model is saved
        saved, said[f"{when}, shared"] = told(tally.state_dict)
        tally.flush(1)
        said[f"{when}, flushed"] = told(tally.state_dict)[1]
        clock.now += 10
    resumed = tt.Tally(sinks=[])
    resumed.load_state_dict(saved)
    dist.barrier()
    return said, resumed.peek()["loss"]


@pytest.fixture(scope="module")
def results():
    def everything(rank):
        return {part.__name__: part(rank) for part in (norms, labels, saves)}

    ranks = on_ranks(4, everything)
    return {name: [each[name] for each in ranks] for name in ranks[0]}


def test_a_norm_of_copies_is_undefined_until_the_call_says_what_they_are(results):
    for report, messages in results["norms"]:
        for key in ("ddp", "valid/ddp", "copies of two shards", "copies on one stage"):
            assert "replicated=True" in report[key].reason
            assert sum(message.startswith(repr(key)) for message in messages) == 1
        assert (report["said"], report["said equal shards"]) == (5, 10)


def test_shards_whose_tie_shows_nothing_are_summed(results):
    for report, messages in results["norms"]:
        assert (report["two shards tie"], report["zeros"], report["signs"]) == (5, 0, 4)
        assert len(messages) == 5 and "'signs' is summed as shards" in messages[-1]
        assert "" not in report.states


def test_a_name_that_is_a_label_on_one_rank_and_a_key_on_another_is_undefined(results):
    for (first, said), (second, said_later) in results["labels"]:
        assert "a label" in first["loss/aux"].reason and "a label" in second["loss/later"].reason
        assert (first["loss/shared"], first["loss"]) == (3, 14 / 6)
        assert len(said) == len(said_later) == 1


def test_a_rank_that_records_nothing_warns_that_its_state_may_lack_the_others(results):
    for said, resumed in results["saves"]:
        assert [when for when in said if said[when]] == ["first window", "later window"]
        assert all("call share()" in message for messages in said.values() for message in messages)
        assert resumed == 5


def test_a_norm_takes_a_dicts_values(tally, tensor):
    shards = {0: tensor([1.0] * 4), 7: tensor([1.0] * 5), 9: None}
    parameters = torch.nn.ParameterDict({"w": torch.nn.Parameter(torch.tensor([3.0, 4.0]))})
    tally.norm("dict", shards)
    tally.norm("items", shards.items())
    tally.norm("nested", [{"layer": shards}, {"other": [shards]}])
    tally.norm("parameters", parameters)
    with pytest.raises(TypeError, match="the tensors alone"):
        tally.norm("groups", torch.optim.SGD(parameters.parameters(), lr=0.1).param_groups)
    expected = {"dict": 3, "items": 3, "nested": math.sqrt(18), "parameters": 5}
    assert tally.flush(1).to_dict() == pytest.approx(expected)

"""Which ranks must agree, in layouts beyond the scorecard's, and stopping on all of them."""

import warnings

import pytest
import torch
import torch.distributed as dist
from ranks import on_ranks
from renames import renamed
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.nn.parallel import DistributedDataParallel

import truetally as tt
from truetally.private import Private

UNPLACED = [
    "process_group",
    "parameters_to_ignore",
    "_st_info",
    "tensor_model_parallel",
    "allreduce",
]


def found(rank, model, *, data, flipped=None, **options):
    """Train for 3 steps, and return the findings. On rank 3, `flipped` names a weight to change."""
    stop = options.pop("stop", False)
    optimizer, tally = torch.optim.SGD(model.parameters(), 0.1), tt.Tally(sinks=[], **options)
    guard = tt.guard(model, optimizer, tally, stop=stop)
    if flipped and rank == 3:
        model.get_parameter(flipped).data.view(torch.int32).view(-1)[0] ^= (
            1 << 12
        )  # an update may round a low bit away
    generator = torch.Generator().manual_seed(data)
    for _ in range(3):
        optimizer.zero_grad()
        model(torch.randn(2, 4, generator=generator)).sum().backward()
        optimizer.step()
    try:
        tally.flush(3)
    except tt.GuardError as error:
        return str(error)
    return [finding.evidence for finding in guard.findings]


def layers(seed):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))


class RowParallelLinear(nn.Linear):
    """Has a rank's own weights, with Megatron's marks."""

    __module__ = "megatron.core.tensor_parallel.layers"

    def __init__(self, rank):
        torch.manual_seed(rank)
        super().__init__(4, 4, bias=False)
        self.weight.tensor_model_parallel = self.weight.allreduce = True


def without(path, model):
    """Return the findings, keys and warnings of ranks that share a batch, with a name renamed."""
    optimizer, tally = torch.optim.SGD(model.parameters(), 0.1), tt.Tally(sinks=[])
    guard = tt.guard(model, optimizer, tally)
    (name,) = (name for name in Private.declared if name.path == path and "guard" in name.cost)
    with renamed(name), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for step in range(3):
            optimizer.zero_grad()
            model(torch.full((2, 4), step + 1.0)).sum().backward()
            optimizer.step()
    said = [path in str(w.message) for w in caught if w.category is tt.TallyWarning]
    return list(tally.flush(3)), guard.findings, said


def layouts(rank):
    from torch.distributed.tensor import parallel

    results = {}
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "pp"))
    for flipped in (None, "module.0.bias"):
        stage = DistributedDataParallel(layers(rank % 2), process_group=mesh.get_group("dp"))
        results["stages", flipped] = found(rank, stage, data=rank // 2, flipped=flipped, mesh=mesh)
    stage = DistributedDataParallel(layers(rank % 2), process_group=mesh.get_group("dp"))
    results["groups"] = found(rank, stage, data=rank // 2)

    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "model"))
    plan = {"0": parallel.ColwiseParallel(), "1": parallel.RowwiseParallel()}
    for flipped in (None, "module.0.bias"):
        model = parallel.parallelize_module(layers(0), mesh["model"], plan)
        model = DistributedDataParallel(model, device_mesh=mesh["dp"])
        results["ddp+tp", flipped] = found(rank, model, data=rank // 2, flipped=flipped)
    for path in UNPLACED[:3]:
        model = parallel.parallelize_module(layers(0), mesh["model"], plan)
        results[path] = without(path, DistributedDataParallel(model, device_mesh=mesh["dp"]))
    for path in UNPLACED[3:]:
        results[path] = without(path, RowParallelLinear(rank))

    marked = layers(rank)
    for parameter in marked[0].parameters():
        parameter.tensor_model_parallel = True
    for parameter in marked[1].parameters():
        parameter.allreduce = False
    results["marked"] = found(rank, marked, data=rank)
    experts = nn.Sequential()
    experts.add_module("experts", layers(rank))
    results["experts"] = found(rank, experts, data=rank)
    results["stopped"] = found(rank, layers(rank), data=rank, stop=True)
    dist.barrier()
    return results


@pytest.fixture(scope="module")
def results():
    first, *others = on_ranks(4, layouts, timeout=300)
    assert others == [first] * 3
    return first


@pytest.mark.parametrize(
    "layout", [("stages", None), ("ddp+tp", None), "groups", "marked", "experts"]
)
def test_weights_that_differ_and_batches_that_are_shared_by_design_are_no_fault(results, layout):
    assert results[layout] == []


@pytest.mark.parametrize("layout", ["stages", "ddp+tp"])
def test_a_flipped_bit_is_compared_with_the_right_rank(results, layout):
    (evidence,) = results[layout, "module.0.bias"]
    assert evidence.startswith("After step 1, 0.bias on rank 3 differs from its copy on rank 1.")


@pytest.mark.parametrize("path", UNPLACED)
def test_without_a_name_that_places_the_weights_it_warns_once_and_claims_nothing(results, path):
    assert results[path] == ([], [], [True])


def test_stop_raises_the_same_error_on_every_rank(results):
    assert results["stopped"].startswith("error: replica-drift: After step 1, 0.weight")

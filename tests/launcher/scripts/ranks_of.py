"""Loops on two ranks. It is started by torchrun, by `mp.spawn`, or as one node of two."""

import os
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
import torch.nn.functional as F
from parts import Truth, run_forked, seed, sentences, tagger, tell
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, Subset


def share(count, data_seed, **options):
    """The first rank has the long rows, so that the ranks' weights differ."""
    half = range(count // 2 * dist.get_rank(), count // 2 * (dist.get_rank() + 1))
    return DataLoader(Subset(sentences(count, data_seed), half), 4, **options)


def summed(*numbers):
    dist.all_reduce(totals := torch.tensor(numbers, dtype=torch.float64))
    return totals.tolist()


def fit(case, model, shown=None, forward=None, before_step=lambda step: None):
    optimizer, truth, step = torch.optim.Adam(model.parameters(), lr=0.01), Truth(), 0
    train_loader, val_loader = share(64, 1, shuffle=True), share(20, 2)
    for _ in range(3):
        for words, labels in train_loader:
            before_step(step := step + 1)
            logits = (forward or model)(words)
            truth.add(logits, labels)
            optimizer.zero_grad()
            F.cross_entropy(logits.flatten(0, 1), labels.flatten()).backward()
            optimizer.step()
        own = Truth()
        with torch.no_grad():
            for words, labels in val_loader:
                own.add(logits := model(words), labels)
                F.cross_entropy(logits.flatten(0, 1), labels.flatten())
        total, weight, means = summed(own.total, own.weight, own.mean)
        figures = {"whole": total / weight, "share": own.mean, "means": means / 2}
        if shown and not dist.get_rank():
            print(f"validation loss: {figures[shown]:.4f}", flush=True)
    total, weight = summed(truth.total, truth.weight)
    collectives = dist.group.WORLD._get_sequence_number_for_group()
    if not dist.get_rank():
        told = {"loss": total / weight, "weight": weight, "collectives": collectives}
        tell(case, model, valid=figures["whole"], **told)


def whole():
    fit("whole", DistributedDataParallel(tagger()), "whole")


def one_share():
    fit("one_share", DistributedDataParallel(tagger()), "share")


def mean_of_ranks():
    fit("mean_of_ranks", DistributedDataParallel(tagger()), "means")


def sharded():
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    fit("sharded", fully_shard(tagger(), mesh=init_device_mesh("cpu", (2,))), "whole")


def unreduced():
    model = DistributedDataParallel(tagger())
    fit("unreduced", model, forward=model.module)


def raises():
    def before_step(step):
        if (step, dist.get_rank()) == (7, 1):
            raise ValueError("a bad batch for s3cr3t-of-mine")

    fit("raises", DistributedDataParallel(tagger()), before_step=before_step)


def hangs():
    def before_step(step):
        if (step, dist.get_rank()) == (7, 1):
            time.sleep(600)  # the line that the others wait for

    fit("hangs", DistributedDataParallel(tagger()), before_step=before_step)


def in_a_group(case, rank):
    def run():
        store = dist.FileStore(str(Path(f"{case.__name__}.store").absolute()), 2)
        dist.init_process_group("gloo", store=store, rank=rank, world_size=2)
        case()
        dist.barrier()
        dist.destroy_process_group()

    run.__name__ = case.__name__
    return run


def spawned(rank, name):
    seed()
    in_a_group(globals()[name], rank)()


if __name__ == "__main__":
    if "RANK" in os.environ:
        cases = [globals()[name] for name in sys.argv[1].split(",")]
        run_forked([in_a_group(case, int(os.environ["RANK"])) for case in cases])
    else:
        torch.multiprocessing.spawn(spawned, (sys.argv[1],), nprocs=2)

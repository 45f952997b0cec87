"""The cost of recording and of flushing, beside torchmetrics' MeanMetric in the same run."""

import os
import sys
import tempfile
from functools import partial

import torch
import torch.distributed as dist
from timing import medians, print_table
from torchmetrics import MeanMetric

import truetally as tt

CALLS, FLUSH_EVERY, KEYS, REPEATS = 2000, 100, 200, 20


def record_with_truetally(tally, value):
    for step in range(CALLS // FLUSH_EVERY):
        for _ in range(FLUSH_EVERY):
            tally.mean("loss", value, 3)
        tally.flush(step)["loss"]


def record_with_torchmetrics(metric, value):
    for _ in range(CALLS // FLUSH_EVERY):
        for _ in range(FLUSH_EVERY):
            metric.update(value, 3)
        float(metric.compute())
        metric.reset()


def recording():
    cases = [("float", 1.7, "cpu"), ("0-d tensor", torch.tensor(1.7), "cpu")]
    if torch.cuda.is_available():
        cases.append((torch.cuda.get_device_name(), torch.tensor(1.7, device="cuda"), "cuda"))
    rows = []
    for name, value, device in cases:
        recorder = partial(record_with_truetally, tt.Tally(sinks=[]), value)
        ours, theirs = medians(
            {
                "truetally": partial(repeat, recorder, REPEATS),
                "torchmetrics": partial(record_with_torchmetrics, MeanMetric().to(device), value),
            }
        ).values()
        ours /= REPEATS
        times = (f"{1e6 * seconds / CALLS:.2f} µs" for seconds in (ours, theirs))
        rows.append([name, *times, f"{theirs / ours:.0f}×"])
    title = f"One recording, with its share of a flush every {FLUSH_EVERY}"
    print_table(title, ["value", "truetally", "torchmetrics", "ratio"], rows)


def flushing(rank, folder):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", init_method=f"file://{folder}/store", rank=rank, world_size=2)
    values = {f"key{index}": rank + index / 7 for index in range(KEYS)}
    metrics = {name: MeanMetric() for name in values}
    totals_and_weights = torch.zeros(2 * KEYS, dtype=torch.float64)

    def with_truetally(tally):
        for name, value in values.items():
            tally.mean(name, value, 3)
        tally.flush(1).to_dict()

    def with_torchmetrics():
        for name, value in values.items():
            metrics[name].update(value, 3)
        for metric in metrics.values():
            float(metric.compute())
            metric.reset()

    contenders = {
        "torchmetrics": (with_torchmetrics, 1),
        "truetally": (partial(with_truetally, tt.Tally(sinks=[])), REPEATS),
        "truetally, with its run log": (
            partial(with_truetally, tt.Tally(folder, sinks=[])),
            REPEATS,
        ),
        "a bare all_reduce": (partial(dist.all_reduce, totals_and_weights), REPEATS),
    }
    timed = medians({name: partial(repeat, *job) for name, job in contenders.items()}, 15)
    seconds = {name: timed[name] / times for name, (_, times) in contenders.items()}
    rows = [
        [
            name,
            collectives(function),
            f"{1e3 * seconds[name]:.2f} ms",
            f"{seconds['torchmetrics'] / seconds[name]:.0f}×",
            f"{seconds[name] / seconds['a bare all_reduce']:.1f}×",
        ]
        for name, (function, _) in contenders.items()
    ]
    if rank == 0:
        header = [
            "",
            "collectives",
            "time",
            "speed against torchmetrics",
            "time against all_reduce",
        ]
        print_table(f"Recording and flushing {KEYS} keys on two gloo ranks", header, rows)
    dist.destroy_process_group()


def repeat(function, times):
    for _ in range(times):
        function()


def collectives(function):
    before = dist.group.WORLD._get_sequence_number_for_group()
    function()
    return dist.group.WORLD._get_sequence_number_for_group() - before


if __name__ == "__main__":
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    torch.set_num_threads(1)
    recording()
    with tempfile.TemporaryDirectory() as scratch:
        torch.multiprocessing.spawn(flushing, args=(scratch,), nprocs=2)

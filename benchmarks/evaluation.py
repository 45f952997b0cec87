"""`classify` and `auroc` beside torchmetrics and torcheval, and what their states take.

python benchmarks/evaluation.py
"""

import gc
import json
import tracemalloc

import torch
from timing import minima, print_table
from torcheval import metrics as torcheval
from torchmetrics import classification as torchmetrics

import truetally as tt
from truetally.states import codec


def ours(call, batches, **options):
    tally = tt.Tally(sinks=[])

    def run():
        for batch in batches:
            getattr(tally, call)("x", *batch, **options)
        return tally.flush(1)["x"]

    return run


def theirs(metric, batches):
    def run():
        metric.reset()
        for batch in batches:
            metric.update(*batch)
        return float(metric.compute())

    return run


def contenders(call, scores, targets, batch_size, **options):
    """The peers compute one figure and skip their checks. Ours gives all its readings."""
    batches = list(zip(scores.split(batch_size), targets.split(batch_size), strict=True))
    if call == "auroc":
        peers = torchmetrics.BinaryAUROC(validate_args=False), torcheval.BinaryAUROC()
    else:
        k = options.get("top_k", 1)
        peers = (
            torchmetrics.MulticlassAccuracy(scores.shape[1], k, "micro", validate_args=False),
            torcheval.MulticlassAccuracy(k=k),
        )
    return {
        "truetally": ours(call, batches, **options),
        "torchmetrics": theirs(peers[0], batches),
        "torcheval": theirs(peers[1], batches),
    }


def speed():
    logits, classes = torch.randn(4096, 1000), torch.randint(1000, (4096,))
    logits[torch.arange(4096), classes] += 3
    binary = torch.randint(2, (1_000_000,))
    scores = (torch.randn(1_000_000) + binary).sigmoid()
    cases = {
        "classify, 4,096 x 1,000": contenders("classify", logits, classes, 4096),
        "the same in batches of 256": contenders("classify", logits, classes, 256),
        "the same with top_k=5": contenders("classify", logits, classes, 4096, top_k=5),
        "auroc, 1,000,000": contenders("auroc", scores, binary, 1_000_000),
        "the same in batches of 4,096": contenders("auroc", scores, binary, 4096),
    }
    rows = []
    for name, each in cases.items():
        figures = [run() for run in each.values()]
        assert "top_k" in name or max(figures) - min(figures) < 1e-4, figures
        own, *others = minima(each, rounds=5 if "auroc" in name else 15).values()
        rows.append(
            [name, *(f"{s * 1e3:.1f}" for s in (own, *others)), f"{min(others) / own:.2f}x"]
        )
    header = ["case", *each, "against the quicker"]
    print_table("Recording and computing, in ms of CPU time on one thread", header, rows)


def held(call, *inputs, **options):
    gc.collect()
    tracemalloc.start()
    tally = tt.Tally(sinks=[])
    for step in (1, 2):
        getattr(tally, call)("x", *inputs, **options)
        report = tally.flush(step)
    size = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    logged = json.dumps(codec.encode(report.states["x"]), separators=(",", ":"))
    error = f"{report['x/error']:.1e}" if "x/error" in report else ""
    return [f"{size / 1e6:.1f}", f"{len(logged) / 1e3:,.0f}", error]


def memory():
    ids, binary = torch.randint(128_000, (2, 1_000_000)), torch.randint(2, (1_000_000,))
    ids[0, ::2] = ids[1, ::2]
    logits, problems = torch.randn(1_000_000) + binary, torch.arange(100_000) // 10
    rows = [
        ["classify, 128,000 classes, all in use", *held("classify", *ids, classes=128_000)],
        ["auroc, 1,000,000 logits", *held("auroc", logits, binary)],
        ["auroc, 1,000,000 probabilities", *held("auroc", logits.sigmoid(), binary)],
        ["score, 10,000 problems", *held("score", binary[:100_000], ids=problems, k=5)],
    ]
    header = ["case", "MB held", "kB in the log", "error"]
    print_table("A Tally after two windows, with its total and the last report", header, rows)


if __name__ == "__main__":
    torch.set_num_threads(1)
    torch.manual_seed(0)
    speed()
    memory()

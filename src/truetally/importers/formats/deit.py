"""The image classifiers that descend from PyTorch's ImageNet example: DeiT, MAE and timm."""

from collections.abc import Iterator
from dataclasses import replace

from truetally.importers.formats.loops import TEXT, means
from truetally.importers.records import Format, Records, Sample


def _summaries(records: list[Records]) -> Iterator[Records]:
    """An epoch's closing line has its means in brackets. A line with a star is the test's."""
    for rows in records:
        is_test = any("@1" in name for name in rows.keys) and "lr" not in rows
        yield replace(rows.of_split("test") if is_test else means(rows), format=TEXT)


SUMMARIES = Format(
    "text",
    signs=(r"(?:^| )\* (?=(?:Acc|Prec)@1)", r"Averaged stats:"),
    correct=_summaries,
    samples=(
        Sample(
            "Epoch: [0]  [10/20]  loss: 2.5 (3.5)\nEpoch: [0]  [20/20]  loss: 1.5 (2.25)\n"
            "Averaged stats: lr: 0.1 (0.1)  loss: 1.5 (2.25)\n* Acc@1 50.5 Acc@5 70.5 loss 1.75",
            {20: {"loss": 1.5, "epoch/loss": 2.25, "test/acc@1": 50.5}},
        ),
    ),
)
DEIT = Format(
    "DeiT",
    marks=[("train_lr", "train_loss", "epoch")],
    is_alone=True,
    samples=(Sample('{"train_lr": 0.1, "train_loss": 2.5, "epoch": 0}', {0: {"loss": 2.5}}),),
)
TIMM = Format(
    "timm",
    headers=[("epoch", "train_loss", "eval_top1")],
    samples=(Sample("epoch,train_loss,eval_top1\n0,2.5,50.5", {0: {"valid/top1": 50.5}}),),
)

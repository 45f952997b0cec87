"""The YOLO family: Ultralytics' `results.csv` and console, and the `results.txt` of v5 and v7."""

import re
from collections.abc import Iterator

from truetally.importers.names import usual_key
from truetally.importers.records import Format, Records, Row, Sample
from truetally.importers.syntax import columns
from truetally.keys import Role

_SCORES = [f"metrics/{name}(B)" for name in ("precision", "recall", "mAP50", "mAP50-95")]
_LOSSES = ("box_loss", "obj_loss", "cls_loss")
_NO_LOSSES = re.compile(r"(?:GPU|gpu)_mem|instances|labels|targets|size|img_size")
_RESULTS = ["epoch", "gpu_mem", *_LOSSES, "loss", "labels", "img_size", *_SCORES]
_RESULTS += [f"val/{name}" for name in _LOSSES]


def _key(name: str) -> str:
    return usual_key(re.sub(r"^metrics/", "val/", name))


def _line(sign: re.Match[str]) -> Row:
    if sign[0].lstrip().startswith("all"):
        return dict(zip(_SCORES, map(float, sign.groups()), strict=True))
    # Older releases call the losses "box", "obj" and "cls".
    named = re.sub(r"\b(box|obj|cls|GIoU)\b", r"\1_loss", sign[0]).replace(" total ", " loss ")
    return columns.header(named) or columns.cells(sign[0])


def _console(records: list[Records]) -> Iterator[Records]:
    for rows in columns.under_headers(records):
        yield rows.without(*filter(_NO_LOSSES.fullmatch, rows.columns))
    yield from (rows for rows in records if _SCORES[0] in rows)


TABLE = Format(
    "Ultralytics",
    headers=[("epoch", "train/box_loss"), ("epoch", "metrics/accuracy_top1")],
    key=_key,
    samples=(
        Sample(
            "epoch,train/box_loss,metrics/mAP50(B),val/box_loss\n1,2.5,0.25,2.75",
            {1: {"box_loss": 2.5, "valid/mAP50(B)": 0.25, "valid/box_loss": 2.75}},
        ),
    ),
)
CONSOLE = Format(
    "Ultralytics",
    signs=(
        r"^ *Epoch +(?:GPU|gpu)_mem .*",
        r"^ *\d+/\d+ +[\d.]+G [^:]*(?=: +\d+%)",
        r"^ *all +[\d.e+]+ +[\d.e+]+" + r" +(\d[\d.]*(?:e-\d\d)?)(?!\S)" * 4,
    ),
    fields=_line,
    correct=_console,
    is_redrawn=True,
    key=_key,
    is_alone=True,
    samples=(
        Sample(
            "  Epoch  GPU_mem  box_loss  cls_loss  Instances  Size\n"
            "    1/9     2.5G       9.5       9.5         40   640:  50%|# | 4/8 [00:01<00:01]\n"
            "    1/9     2.5G       2.5       3.5         40   640: 100%|##| 8/8 [00:02<00:00]\n"
            "    all      128       929       0.5       0.5  0.25  0.125",
            {1: {"box_loss": 2.5, "cls_loss": 3.5, "valid/mAP50(B)": 0.25}},
        ),
    ),
)
RESULTS = Format(
    "YOLO",
    signs=(r"^ *\d+/\d+ +[\d.]+G(?: +[\d.enaif+-]+){13}$",),
    fields=lambda sign: columns.cells(sign[0]),
    correct=lambda records: (
        columns.titled(rows, _RESULTS).without("labels", "img_size") for rows in records
    ),
    key=_key,
    roles=dict.fromkeys(_LOSSES, Role.LOSS_PART),
    samples=(
        Sample(
            "  0/29  4.1G  0.5  0.25  0.125  0.875  40  416  0.1  0.2  0.3  0.4  0.75  0.5  0.25",
            {0: {"loss": 0.875, "box_loss": 0.5, "valid/mAP50(B)": 0.3, "valid/box_loss": 0.75}},
        ),
    ),
)

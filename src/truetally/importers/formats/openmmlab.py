"""mmengine and mmcv: their consoles, `scalars.json` and `log.json`."""

from collections.abc import Iterator

from truetally.importers import names
from truetally.importers.names import TOTAL, usual_key
from truetally.importers.records import Format, Records, Sample
from truetally.importers.syntax.pairs import cells

_COUNT = r" +\[ *(?P<epoch>\d+)\]\[ *(?P<batch>\d+)(?:/(?P<batch_of>\d+))?\]"
_ITER = r" +\[ *(?P<iter>\d+)(?:/(?P<iter_of>\d+))?\]"
_SPLIT = r"\((?P<split>train|val|test)\)"


def _correct(records: list[Records]) -> Iterator[Records]:
    """A validation counts its own batches, which are no steps."""
    for rows in records:
        if not any(map(names.is_held_out, rows.columns)):
            yield rows
        else:
            yield rows.without("batch", "batch" + TOTAL, "iter", "iter" + TOTAL)


def _scalars(records: list[Records]) -> Iterator[Records]:
    """A validation's `step` may be the epoch, and its names do not tell of their split."""
    for rows in records:
        if any(name == "lr" or name.endswith(("_lr", "/lr")) for name in rows.columns):
            yield rows.without("iter")
        else:
            yield rows.without("step").of_split("valid")


MMENGINE = Format(
    "mmengine",
    signs=(rf"Epoch{_SPLIT}{_COUNT}(?=  )", rf"Iter{_SPLIT}{_ITER}(?=  )"),
    fields=lambda sign: (
        {}
        if sign["split"] != "train" and "eta: " in sign.string
        else cells(sign.string[sign.end() :], "  ")
    ),
    correct=_correct,
    key=usual_key,
    is_alone=True,
    samples=(
        Sample(
            "mmengine - INFO - Epoch(train)  [2][10/20]  lr: 1.0e-02  eta: 0:01:00  loss: 2.5\n"
            "mmengine - INFO - Epoch(val)  [2][2/5]    eta: 0:00:01  time: 0.5  loss: 99\n"
            "mmengine - INFO - Epoch(val) [2][5/5]    coco/bbox_mAP: 0.25  time: 0.5",
            {30: {"loss": 2.5, "valid/coco/bbox_mAP": 0.25}},
        ),
    ),
)
MMCV = Format(
    "mmcv",
    signs=(rf"Epoch(?:{_SPLIT})?{_COUNT}\t(?=\S+: )", rf"Iter(?:{_SPLIT})?{_ITER}\t(?=\S+: )"),
    fields=lambda sign: cells(sign.string[sign.end() :], ", "),
    correct=_correct,
    is_alone=True,
    samples=(
        Sample(
            "INFO - Iter [50/80]\tlr: 1e-02, loss: 2.5\nINFO - Iter(val) [500]\tmIoU: 0.25",
            {50: {"loss": 2.5, "valid/mIoU": 0.25}},
        ),
    ),
)
SCALARS = Format(
    "mmengine",
    marks=[("data_time", "time", "step")],
    correct=_scalars,
    key=usual_key,
    is_alone=True,
    samples=(
        Sample(
            '{"lr": 0.1, "data_time": 1, "loss": 2.5, "time": 2, "iter": 69, "step": 69}\n'
            '{"accuracy/top1": 75.0, "data_time": 1, "time": 2, "step": 1}',
            {69: {"loss": 2.5, "valid/accuracy/top1": 75}},
        ),
    ),
)
MMCV_JSON = Format(
    "mmcv", marks=[("epoch", "iter", "valid/lr")], correct=_correct, key=usual_key, is_alone=True
)

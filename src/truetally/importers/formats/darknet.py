"""Darknet, which puts each name after its number."""

from collections.abc import Iterator

from truetally.importers.names import RANK
from truetally.importers.records import Format, Records, Sample


def _correct(records: list[Records]) -> Iterator[Records]:
    """The iteration stands where srun would put a rank. The other lines repeat the loss's terms."""
    for rows in records:
        if "loss" in rows and RANK in rows:
            yield rows.plus({"iteration": rows[RANK]}).without(RANK)


DARKNET = Format(
    "Darknet",
    signs=(
        r"^ *(?P<loss>\S+), (?P<running_loss>\S+) avg(?: loss)?, (?P<lr>\S+) rate, ",
        r"\bRegion (?P<region>\d+) Avg \(",
        r"(?P<shown>\d+)/\d+: loss=\S+ .*hours left=",
    ),
    fields=lambda sign: {},
    correct=_correct,
    is_alone=True,
    samples=(
        Sample(
            "v3 (mse loss) Region 82 Avg (IOU: 0.5), count: 8, total_loss = 3.25\n"
            " 26: 1.5, 1.75 avg loss, 0.000100 rate, 9.5 seconds, 832 images",
            {26: {"loss": 1.5, "lr": 0.0001}},
        ),
    ),
)

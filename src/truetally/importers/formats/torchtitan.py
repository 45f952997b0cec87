"""torchtitan's console, and its names in TensorBoard."""

from collections.abc import Iterator

from truetally.importers.records import Format, Records, Sample


def _correct(records: list[Records]) -> Iterator[Records]:
    """A pipeline stage that does not have the loss prints a negative number in its place."""
    for rows in records:
        yield rows.where(~((rows.get("loss") < 0) | (rows.get("valid/loss") < 0)))


TORCHTITAN = Format(
    "torchtitan",
    signs=(
        r"(?:(?P<split>validate) )?step: +(?P<step>\d+)(?= +loss: +\S+ +(?:grad_norm|memory):)",
    ),
    tags={
        r"^loss_metrics/global_avg_loss$": "loss",
        r"^loss_metrics/global_max_loss$": "max_loss",
        r"^validation_metrics/": "valid/",
    },
    correct=_correct,
    samples=(
        Sample(
            "[rank0]:step: 10  loss: -2.0000  grad_norm: 1.5  memory: 9.5GiB(12.5%)  tps: 2,944\n"
            "[rank1]:step: 10  loss:  4.5000  grad_norm: 1.5  memory: 9.5GiB(12.5%)  tps: 2,944\n"
            "[rank1]:validate step: 10  loss:  4.7500  memory: 9.5GiB(12.5%)",
            {10: {"loss": 4.5, "tps": 2944, "valid/loss": 4.75}},
        ),
    ),
)

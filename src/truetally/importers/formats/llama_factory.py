"""LLaMA-Factory's `trainer_log.jsonl`."""

from collections.abc import Iterator

from truetally.importers.names import TOTAL, usual_key
from truetally.importers.records import Format, Records, Sample


def _correct(records: list[Records]) -> Iterator[Records]:
    for rows in records:
        total = {"current_steps" + TOTAL: rows["total_steps"]}
        yield rows.plus(total).without("total_steps", "percentage")


LLAMA_FACTORY = Format(
    "LLaMA-Factory",
    marks=[("current_steps", "total_steps")],
    correct=_correct,
    key=usual_key,
    is_alone=True,
    samples=(
        Sample(
            '{"current_steps": 10, "total_steps": 80, "loss": 2.5, "eval_loss": null}\n'
            '{"current_steps": 10, "total_steps": 80, "loss": null, "eval_loss": 2.75}',
            {10: {"loss": 2.5, "valid/loss": 2.75}},
        ),
    ),
)

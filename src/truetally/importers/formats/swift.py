"""ms-swift's `logging.jsonl` and console. A finished file ends with the Trainer's own history."""

from truetally.importers.formats.huggingface import closed
from truetally.importers.names import TOTAL, usual_key
from truetally.importers.records import Format, Sample

SWIFT = Format(
    "ms-swift",
    marks=[("global_step" + TOTAL,)],
    correct=closed,
    key=usual_key,
    is_alone=True,
    samples=(
        Sample(
            '{"loss": 2.5, "epoch": 0.5, "global_step/max_steps": "10/80"}\n'
            '{"eval_loss": 2.75, "epoch": 0.5, "global_step/max_steps": "10/80"}',
            {10: {"loss": 2.5, "valid/loss": 2.75}},
        ),
    ),
)

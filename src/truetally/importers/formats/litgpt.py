"""LitGPT's pretraining and fine-tuning lines."""

import math
import re
from collections.abc import Iterator

from truetally.importers.records import Format, Records, Row, Sample
from truetally.importers.syntax.pairs import pairs

_STEPPED = "\0stepped"


def _rest(sign: re.Match[str]) -> Row:
    rest = sign.string[sign.end() :]
    return pairs(rest) | ({_STEPPED: math.nan} if rest.count("step)") else {})


def _correct(records: list[Records]) -> Iterator[Records]:
    """Each micro-batch has a line, under the number of the step before. A mark ends a step."""
    stepped = [rows for rows in records if _STEPPED in rows]
    yield from stepped or records


LITGPT = Format(
    "LitGPT",
    signs=(
        # The `val:` of a training line repeats the last validation.
        r"iter (?P<iter>\d+) step (?P<step>\d+) \| loss train: (?P<loss>[^,]+), val: \S+",
        r"^iter (?P<iter>\d+) step (?P<step>\d+): loss (?P<loss>[^,]+),(?= iter time)",
    ),
    fields=_rest,
    correct=_correct,
    step="step",
    samples=(
        Sample(
            "Epoch 1 | iter 1 step 0 | loss train: 2.75, val: n/a | iter time: 9.5 ms\n"
            "Epoch 1 | iter 2 step 1 | loss train: 2.5, val: n/a | iter time: 9.5 ms (step)\n"
            "iter 2: val loss 2.25, val time: 80.5 ms\n"
            "Epoch 1 | iter 3 step 1 | loss train: 9.5, val: 2.25 | iter time: 9.5 ms\n"
            "Epoch 1 | iter 4 step 2 | loss train: 1.5, val: 2.25 | iter time: 9.5 ms (step)\n"
            "Final evaluation | val loss: 1.75 | val ppl: 5.75",
            {1: {"loss": 2.5, "valid/loss": 2.25}, 2: {"loss": 1.5, "valid/loss": 1.75}},
        ),
    ),
)

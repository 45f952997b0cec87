"""Megatron's iteration lines and validation lines, and its names in TensorBoard."""

import re

from truetally.importers.records import Format, Row, Sample
from truetally.importers.syntax.numbers import number

_NOT_A_WORD = re.compile(r"[\W_]+")
_MAIN_LOSS = {"lm_loss": "loss", "lm_loss_ppl": "ppl"}


def _cells(sign: re.Match[str]) -> Row:
    prefix, row = "", {}
    if "validation" in sign[0]:
        prefix = "test/" if "test" in sign[3] else "valid/"
        prefix += f"{sign[1][1:]}/" if sign[1] else ""  # one of several sets
    for cell in sign.string[sign.end() :].split("|"):
        name, _, printed = cell.rpartition(":")
        if name and (value := number(printed)) is not None:
            key = _NOT_A_WORD.sub("_", name.lower()).strip("_").removesuffix("_value")
            row[prefix + _MAIN_LOSS.get(key, key)] = value
    return row


MEGATRON = Format(
    "Megatron",
    signs=(
        r"\biteration +(?P<iteration>\d{1,15}) */ *(?P<iteration_of>\d{1,15}) \|(?=.*: )",
        r"\bvalidation(-\S{1,80})? (?:loss|results) at "
        r"(?:iteration (?P<iteration>\d{1,15}))?([^|]{0,80})\|",
    ),
    fields=_cells,
    tags={
        r".* vs (?:samples|tokens|gigaflos)$": "",  # the same curves, with another axis as the step
        r"^lm[- ]loss(?:-training/lm loss)?$": "loss",
        r"^(?:lm-loss-validation/)?lm loss validation(?:-(\w+))?$": r"valid/\1/loss",
        r"^(?:lm-loss-validation/)?lm loss validation(?:-(\w+))? ppl$": r"valid/\1/ppl",
        r"^valid//": "valid/",
        r"^(grad|learning|loss)-(norm|rate|scale)(?:/\1-\2)?$": r"\1_\2",
    },
    key=str,
    step="iteration",
    is_explicit=True,
    units={r"(valid/(.+/)?)?loss": "nats"},
    samples=(
        Sample(
            " [2025-01-01 10:00:00] iteration   10/  100 | lm loss: 9.5E+00 | grad norm: 1.5 |\n"
            " validation loss at iteration 10 | lm loss value: 8.5E+00 | lm loss PPL: 4.9E+03 |",
            {10: {"loss": 9.5, "grad_norm": 1.5, "valid/loss": 8.5, "valid/ppl": 4900}},
        ),
    ),
)

"""The statistics log of Transformer Engine's debug features: one figure on each line."""

import re

from truetally.importers.records import Format, Row, Sample
from truetally.importers.syntax.numbers import number

_TENSOR = re.compile(r"(.+)_(activation|weight|output|gradient|dgrad|wgrad)_(.+)")


def _figure(sign: re.Match[str]) -> Row:
    name, value = sign.string[: sign.start()].split()[-1:], number(sign[2])
    if not name or value is None:
        return {}
    parts = _TENSOR.fullmatch(name[0])
    return {"numerics/" + ("/".join(parts.groups()) if parts else name[0]): value}


TRANSFORMER_ENGINE = Format(
    "Transformer Engine",
    signs=(r"\siteration=(?P<iteration>\d{1,15})\s{1,40}value=(\S*)",),
    fields=_figure,
    key=str,
    step="iteration",
    is_explicit=True,
    units={r".*flows%.*": "% of all elements"},
    samples=(
        Sample(
            "INFO - blocks.0.fc_weight_l1_norm \t\t iteration=000100 \t\t value=0.1250",
            {100: {"numerics/blocks.0.fc/weight/l1_norm": 0.125}},
        ),
    ),
)

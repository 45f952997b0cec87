"""Caffe's solver."""

from truetally.importers.records import Format, Row, Sample
from truetally.importers.syntax.numbers import number


def _output(split: str, name: str, printed: str) -> Row:
    value = number(printed)
    return {} if value is None else {f"{'valid' if split == 'Test' else 'output'}/{name}": value}


CAFFE = Format(
    "Caffe",
    signs=(
        r"\] Iteration (?P<iter>\d+)(?: \([^)]*\))?, (?:loss = (?P<loss>\S+)|lr = (?P<lr>\S+))",
        r"\] +(Train|Test) net output #\d+: (\S+) = (\S+)",
    ),
    fields=lambda sign: _output(*sign.groups()) if "output" in sign[0] else {},
    # The solver's own line has the training loss, smoothed.
    correct=lambda records: (rows.without("output/loss") for rows in records),
    is_alone=True,
    samples=(
        Sample(
            "I0101 solver.cpp:218] Iteration 100 (9.5 iter/s, 10.5s/100 iters), loss = 2.5\n"
            "I0101 solver.cpp:237]     Train net output #0: loss = 2.25 (* 1 = 2.25 loss)\n"
            "I0101 solver.cpp:397]     Test net output #1: loss = 2.75 (* 1 = 2.75 loss)",
            {100: {"loss": 2.5, "valid/loss": 2.75}},
        ),
    ),
)

"""Scores as lines, tables and JSON, laid out as sacreBLEU's are."""

import json
import math
import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from truetally.errors import printable
from truetally.text.metric import TextMetric
from truetally.text.significance import Estimate

_SIGNIFICANT = 0.05
_LATEX = {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "[": "{[}",
    "*": "{*}",
    "μ": r"$\mu$",
    "±": r"$\pm$",
    **{special: f"\\{special}" for special in "&%$#_{}"},
}


@dataclass(frozen=True)
class Result:
    """One system's score under one metric, to `width` decimals."""

    state: TextMetric
    width: int
    estimate: Estimate | None = None
    resampling: str = ""  # the signature's part about it

    @property
    def signature(self) -> str:
        return self.state.signature.replace("|", f"|{self.resampling}", 1)

    def figure(self) -> str:
        """Return the score, with its confidence interval if there is one."""
        score = f"{self.state.score:.{self.width}f}"
        return f"{score} ({self._interval(self.estimate)})" if self.estimate else score

    def line(self, indent: int = 0) -> str:
        """Return the signature and the score, with `=` no further left than `indent`."""
        signed = f"{self.state.name}|{self.signature}"
        return f"{signed:>{indent}} = {self.figure()} {self.state.details}".rstrip()

    def cell(self) -> str:
        """Return the figure, with its p-value if there is one."""
        if not self.estimate or math.isnan(p_value := self.estimate.p_value):
            return self.figure()
        return f"{self.figure()} p = {p_value:.4f}{'*' * (p_value < _SIGNIFICANT)}"

    def record(self) -> dict[str, Any]:
        """Return data for strict JSON, in which what is undefined is null."""
        record = {
            "name": self.state.name,
            "score": self._rounded(self.state.score),
            "signature": self.signature,
        }
        if self.estimate:
            record["confidence_mean"] = self._rounded(self.estimate.mean)
            record["confidence_var"] = self._rounded(self.estimate.ci)
            record["confidence"] = self._interval(self.estimate)
            if not math.isnan(self.estimate.p_value):
                record["p_value"] = self.estimate.p_value
        if self.state.details:
            record["verbose_score"] = self.state.details
        return record | dict(part.split(":", 1) for part in self.signature.split("|"))

    def _rounded(self, value: float) -> float | None:
        return None if math.isnan(value) else round(value, self.width)

    def _interval(self, estimate: Estimate) -> str:
        return f"μ = {estimate.mean:.{self.width}f} ± {estimate.ci:.{self.width}f}"


Systems = Sequence[tuple[str, Sequence[Result]]]


def as_json(systems: Systems) -> str:
    """Return an object for one score, or a list of them. With several systems, each names its."""
    records = [
        {"system": name, **result.record()} if len(systems) > 1 else result.record()
        for name, results in systems
        for result in results
    ]
    return json.dumps(records if len(records) > 1 else records[0], indent=1, allow_nan=False)


def as_lines(results: Sequence[Result]) -> str:
    """Return one system's scores, aligned at their equals signs."""
    indent = max(result.line().index(" = ") for result in results)
    return "\n".join(result.line(indent) for result in results)


def as_table(systems: Systems) -> str:
    """Return a row for each system, with the signatures below."""
    rows = _rows(systems)
    widths = [max(map(_columns, column)) for column in zip(*rows, strict=True)]
    rows.insert(1, ["-" * width for width in widths])
    lines = [
        "  ".join(c + " " * (w - _columns(c)) for c, w in zip(row, widths, strict=True)).rstrip()
        for row in rows
    ]
    return "\n".join([*lines, "", *_notes(systems)])


def as_latex(systems: Systems) -> str:
    """Return the table for the booktabs package, with the signatures as comments."""
    header, *body = (
        " & ".join(re.sub(".", lambda c: _LATEX.get(c[0], c[0]), cell) for cell in row) + r" \\"
        for row in _rows(systems)
    )
    begin = rf"\begin{{tabular}}{{l{'r' * len(systems[0][1])}}}"
    table = [begin, r"\toprule", header, r"\midrule", *body, r"\bottomrule", r"\end{tabular}"]
    return "\n".join([*table, *(f"% {note}" for note in _notes(systems))])


def _rows(systems: Systems) -> list[list[str]]:
    header = ["System", *(result.state.name for result in systems[0][1])]
    return [header, *([printable(name), *map(Result.cell, row)] for name, row in systems)]


def _notes(systems: Systems) -> list[str]:
    notes = [f"{result.state.name}|{result.signature}" for result in systems[0][1]]
    last = systems[-1][1][0].estimate
    if last and not math.isnan(last.p_value):
        notes.append(f"* differs from the first system, with p < {_SIGNIFICANT} (paired bootstrap)")
    return notes


def _columns(text: str) -> int:
    """Return the width on a terminal, where Chinese characters take two columns."""
    return sum(1 + (unicodedata.east_asian_width(character) in "WF") for character in text)

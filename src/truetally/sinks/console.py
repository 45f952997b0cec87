"""One aligned line for each flush, above a progress bar when the output is a terminal."""

import sys
from collections.abc import Sequence
from typing import Any, Literal, TextIO

from truetally.errors import printable_on
from truetally.report import Report
from truetally.report.finding import Finding
from truetally.sinks.fairseq_lines import fairseq_lines
from truetally.sinks.headlines import headlines, large_errors
from truetally.sinks.sink import Sink

_NARROWEST = 7


class Console(Sink):
    """Prints reports.

    `total` is the last step, for the progress bar; by default it is the Tally's `total_steps`.
    `keys` picks and orders the columns; by default they are every metric's value and headline
    readings. `stream` is standard output unless given. The styles `simple` and `json` are
    fairseq's, with losses in bits; they count epochs by `steps_per_epoch`.

    >>> from truetally.states import Loss
    >>> Console(total=500).write(Report({"loss": Loss(6, 3)}, step=20))
    step  20 | loss   2.000 | loss/ppl   7.389
    """

    def __init__(
        self,
        total: int | None = None,
        keys: Sequence[str] | None = None,
        stream: TextIO | None = None,
        *,
        style: Literal["aligned", "simple", "json"] = "aligned",
        steps_per_epoch: int | None = None,
    ) -> None:
        if style not in ("aligned", "simple", "json"):
            raise ValueError(f"style is 'aligned', 'simple' or 'json', not {style!r}")
        if steps_per_epoch is not None and steps_per_epoch < 1:
            raise ValueError(f"steps_per_epoch is 1 or more, not {steps_per_epoch!r}")
        self._style = style
        self._steps_per_epoch = steps_per_epoch
        self._total = self._own_total = total
        self._keys = [keys] if isinstance(keys, str) else keys
        self._stream = stream
        self._step_width = _NARROWEST if total is None else len(str(total))
        self._widths: dict[str, int] = {}
        self._distances: dict[str, bool] = {}
        self._bar: Any = None

    def write(self, report: Report) -> None:
        chosen = headlines(report, self._distances) if self._keys is None else self._keys
        keys = [key for key in chosen if key in report]
        for key, bound in large_errors(report).items():
            if key in keys and bound not in keys:
                keys.insert(keys.index(key) + 1, bound)
        if self._style == "aligned":
            self.print(self._aligned(report, keys))
        else:
            for line in fairseq_lines(
                report, keys, self._style, self._steps_per_epoch, self._total
            ):
                self.print(line)
        self.advance(report.step)

    def alert(self, finding: Finding) -> None:
        self.print(f"truetally {finding}")

    def note_run(self, name: str, total_steps: int | None) -> None:
        if self._own_total is None and total_steps is not None:
            self._total, self._step_width = total_steps, len(str(total_steps))

    def note_loss(self, name: str, is_distance: bool) -> None:
        """Learn whether a loss is a distance, such as a squared error, which has no perplexity."""
        self._distances[name] = is_distance

    def print(self, text: str) -> None:
        """Print one line without breaking the progress bar."""
        stream = self._stream or sys.stdout
        line = printable_on(stream, text)
        if self._bar is None:
            stream.write(line + "\n")
        else:
            self._bar.write(line, file=stream)
        stream.flush()

    def advance(self, step: int) -> None:
        """Move the progress bar, which is cheap enough to do on every step."""
        stream = self._stream or sys.stdout
        if self._bar is not None:
            self._bar.update(step - self._bar.n)
        elif stream.isatty():
            from tqdm import tqdm

            self._bar = tqdm(
                total=self._total,
                initial=step,
                file=stream,
                unit="step",
                leave=False,
                dynamic_ncols=True,
                miniters=1,
            )

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
            self._bar = None

    def _aligned(self, report: Report, keys: Sequence[str]) -> str:
        cells = [f"step {report.step:{self._step_width}}"]
        for key in keys:
            text = format_figure(report[key])
            # A column only ever widens, so that lines stay aligned.
            width = self._widths[key] = max(self._widths.get(key, _NARROWEST), len(text))
            cells.append(f"{key} {text:>{width}}")
        return " | ".join(cells)


def format_figure(value: float) -> str:
    """Show an integer whole, and a float to four digits.

    >>> [format_figure(v) for v in (1234567, 2.0, 0.12345, 98765.4, 5e-4, float("inf"))]
    ['1,234,567', '2.000', '0.1235', '98,765', '5.00e-04', 'inf']
    """
    if isinstance(value, int):
        return f"{value:,}"
    if 999.95 <= abs(value) < 1e9:
        return f"{value:,.0f}"
    if value == 0 or 0.01 <= abs(value) < 999.95:
        return f"{value:#.4g}"
    return f"{value:.2e}"

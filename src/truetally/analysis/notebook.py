"""A Run as a notebook shows it: the verdict, the findings, and the main curves.

The curves are small images, with no script, so a saved notebook shows them wherever it is opened.
"""

import base64
from collections.abc import Iterator, Sequence

import numpy as np

from truetally.analysis.checks import findings_in
from truetally.analysis.checks.coverage import judged
from truetally.analysis.curves import Curve, Curves, stretches
from truetally.analysis.finding import Finding, counted
from truetally.analysis.page.links import Links
from truetally.analysis.page.thinning import thin
from truetally.analysis.summary import best_of, figure_text, in_reading_order, is_headline
from truetally.analysis.verdict import reservation, verdict
from truetally.keys import Role
from truetally.report.display import FRAME, as_html
from truetally.runlog import Run

_MOST_CURVES = 9
_WIDTH, _HEIGHT, _LEFT, _EDGE, _BOTTOM = 280, 130, 62, 8, 20  # pixels
# These can be read on a light page and on a dark one.
_TONES = {"error": "#e5484d", "warning": "#d98200", "info": "#888"}
_LINE = "#4a7fe8"


def run_html(run: Run) -> str:
    curves = Curves(run)
    findings = findings_in(curves)
    marks = [(f, main.key) for f in findings if (main := Links(curves, f).main) and main.key]
    usual = [key for key in in_reading_order(curves) if _is_drawn(curves, key)]
    keys = list(dict.fromkeys([*usual[:1], *(key for _, key in marks), *usual]))
    with np.errstate(all="ignore"):  # a diverged run's figures may overflow in any arithmetic
        figures = [
            _figure(curves, key, [finding for finding, own in marks if own == key])
            for key in keys[:_MOST_CURVES]
        ]
    more = len(keys) - len(figures)
    rest = f"write_report() draws {counted(more, 'more curve')}." * bool(more)
    return FRAME.format(
        f"<p><b>{as_html(verdict(curves, findings))}.</b> {as_html(repr(run))}</p>"
        + "".join(
            f'<p><b style="color: {_TONES[f.severity]}">{f.severity}: {as_html(f.kind)}</b> '
            f"{as_html(f.message)}</p>"
            for f in findings
        )
        + f"<div>{''.join(figures)}</div>"
        + f"<p><small>{as_html(f'{judged(curves)} {reservation(curves)} {rest}')}</small></p>"
    )


def _is_drawn(curves: Curves, key: str) -> bool:
    role = curves.roles[key]
    is_minor = role.is_of_the_machine and role is not Role.THROUGHPUT
    is_minor |= role in (Role.COUNTER, Role.PERPLEXITY) or curves.roles.is_summary(key)
    return is_headline(curves, key) and not is_minor


def _figure(curves: Curves, key: str, findings: Sequence[Finding]) -> str:
    figures = f"last {figure_text(curves.figure(key, -1))}"
    if best := best_of(curves, key):
        figures += f", best {figure_text(best.value)} at {best.step:,}"
    marks = "".join(_marks(curves[key], int(curves.steps[0]), int(curves.steps[-1]), findings))
    image = (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{_WIDTH}" height="{_HEIGHT}" '
        f'font-family="sans-serif" font-size="11" fill="#888">{marks}</svg>'
    )
    source = f"data:image/svg+xml;base64,{base64.b64encode(image.encode()).decode()}"
    return (
        f'<div style="display: inline-block; width: {_WIDTH}px; margin: 0 12px 8px 0; '
        f'overflow-wrap: anywhere"><b>{as_html(key)}</b> <small>{figures}</small><br>'
        f'<img alt="The curve of {as_html(key)}" src="{source}"></div>'
    )


def _marks(curve: Curve, first: int, last: int, findings: Sequence[Finding]) -> Iterator[str]:
    """Yield the axes, a line for each finding, the curve, and a cross for NaN or inf."""
    right, floor = _WIDTH - _EDGE, _HEIGHT - _BOTTOM
    span = (first, last) if first < last else (first - 1, last + 1)
    kept, finite = thin(curve.values, 2 * _WIDTH), curve.finite.values
    x = np.interp(curve.steps[kept], span, (_LEFT, right))
    yield f'<path d="M{_LEFT} {_EDGE}V{floor}H{right}" fill="none" stroke="#8886"/>'
    yield f'<text x="{_LEFT}" y="{floor + 14}">{span[0]:,}</text>'
    yield f'<text x="{right}" y="{floor + 14}" text-anchor="end">{span[1]:,}</text>'
    for finding in findings:
        at = np.interp(finding.step, span, (_LEFT, right))
        yield f'<path d="M{at:.1f} {_EDGE}V{floor}" stroke="{_TONES[finding.severity]}"/>'
    spoiled = np.interp(curve.steps[curve.nonfinite], span, (_LEFT, right))
    for at in np.unique(spoiled.round()):
        yield f'<path d="M{at - 3} {_EDGE - 3}l6 6m0-6l-6 6" stroke="{_TONES["error"]}"/>'
    if not len(finite):
        return
    low, high, values = float(finite.min()), float(finite.max()), curve.values[kept]
    shares = np.nan_to_num((values / 2 - low / 2) / (high / 2 - low / 2), nan=0.5)
    y = floor - shares * (floor - _EDGE)
    labels = {low: floor, high: _EDGE} if low < high else {low: (floor + _EDGE) // 2}
    for value, height in labels.items():
        place = f'x="{_LEFT - 4}" y="{height + 3}" text-anchor="end"'
        yield f"<text {place}>{figure_text(value)}</text>"
    for start, stop in stretches(np.isfinite(values)):
        points = " ".join(f"{x[i]:.1f},{y[i]:.1f}" for i in (start, *range(start, stop)))
        width = 1.4 if stop - start > 1 else 4  # a lone point is a dot
        style = f'fill="none" stroke="{_LINE}" stroke-width="{width}" stroke-linecap="round"'
        yield f'<polyline points="{points}" {style}/>'

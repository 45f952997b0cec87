"""Each run's card, in plain HTML: its findings, and a few headline figures."""

import html
from collections.abc import Iterator, Sequence
from itertools import count
from urllib.parse import urlencode

import numpy as np

from truetally.analysis.checks.coverage import judged
from truetally.analysis.curves import Curves, Ints
from truetally.analysis.finding import SEVERITIES, Finding, counted
from truetally.analysis.page.charts import COLOURS, losses_of
from truetally.analysis.page.runs import ShownRun
from truetally.analysis.summary import best_of, figure_text, is_headline
from truetally.analysis.verdict import CLEAN, reservation, verdict
from truetally.errors import printable

_MOST_PARTS = 6
_MOST_SETS = 12  # a chart's caption has the best of any other


def run_card(runs: Sequence[ShownRun], index: int) -> str:
    shown = runs[index]
    run, findings = shown.curves.run, shown.findings
    summary = verdict(shown.curves, findings)
    quiet = "fine" if summary.startswith(CLEAN) else "info"
    gravest = next((s for s in SEVERITIES[:2] if any(f.severity == s for f in findings)), quiet)
    seen = f"{judged(shown.curves)} {reservation(shown.curves)}".rstrip()
    facts = [
        f"{run.source.format} log",
        counted(len(run), "window" if run.exact else f"logged {run.source.step_unit}"),
    ]
    if shown.attempts:
        facts.append(f"attempt {max(shown.attempts) + 1}")
    elif run.source.runs > 1:
        facts.append(f"run {run.source.index} of 0 to {run.source.runs - 1} in its log")
    tiles = "".join(
        f"<div><dt>{as_html(label)}</dt><dd>{as_html(value)} <small>{as_html(note)}</small></dd>"
        "</div>"
        for label, value, note in _tiles(shown.curves)
    )
    return (
        f'<article class="card run" style="--run: var(--series-{index % COLOURS})"><header>'
        f'<h3>{as_html(shown.name)}</h3><span class="facts">{as_html(" · ".join(facts))}</span>'
        f'<span class="verdict {gravest}">{as_html(summary)}</span></header>'
        f'<p class="judged">{as_html(seen)}</p>'
        f'<ul class="findings">{"".join(map(_finding, findings, _links(runs, index)))}'
        f'</ul><dl class="tiles">{tiles}</dl></article>'
    )


def as_html(text: str) -> str:
    """Return HTML that shows this text, whatever is in it."""
    return html.escape(printable(text))


def _finding(finding: Finding, link: str) -> str:
    return (
        f'<li class="finding {finding.severity}"><p class="what"><b>{finding.severity}</b> '
        f"{as_html(finding.kind)}{link}</p><p>{as_html(finding.evidence)} "
        f'<span class="advice">{as_html(finding.advice)}</span></p></li>'
    )


def _links(runs: Sequence[ShownRun], index: int) -> Iterator[str]:
    """Yield a link for each finding, to its key's chart around its step."""
    shown, attempts = runs[index], count(1)
    unit = shown.curves.run.source.step_unit
    for finding in shown.findings:
        key = shown.key_for(finding)
        if finding.kind == "restart" and not finding.step:
            place = shown.attempts.get(number := next(attempts))
            if place is None or not len(steps := runs[place].curves.steps):
                yield ""
            else:
                yield _link(f"attempt {number}", place, "", 0, int(steps[-1]) * 21 // 20 + 1)
        elif key:
            reach = _reach(shown.curves[key].steps, shown.curves.steps)
            start, stop = max(0, finding.step - reach), finding.step + reach
            chart = "" if key in losses_of(shown.curves, len(runs)) else key
            yield _link(f"{unit} {finding.step:,}", index, chart, start, stop)
        else:
            yield ""


def _reach(points: Ints, steps: Ints) -> int:
    """Return a twentieth of the run's steps, or as many as hold about eight of a key's points."""
    span = int(steps[-1]) - int(steps[0])
    return max(1, round(span * max(1 / 20, min(1 / 2, 8 / len(points)))))


def _link(text: str, run: int, key: str, start: int, stop: int) -> str:
    view = {"from": start, "to": stop} | ({"key": printable(key)} if key else {})
    return f'<a href="#{html.escape(urlencode(view))}" data-run="{run}">{text}</a>'


def _tiles(curves: Curves) -> list[tuple[str, str, str]]:
    """Return a few headline figures: each one's label, its value and a note."""
    run, unit, tiles = curves.run, curves.run.source.step_unit, []
    if len(run):
        seconds = float(curves.seconds.sum())
        tiles.append(
            (f"last {unit}", f"{curves.steps[-1]:,}", f"in {_duration(seconds)}" * bool(seconds))
        )
    for curve in filter(None, [curves.reward, *curves.training_losses[:_MOST_PARTS]]):
        last = figure_text(curves.figure(curve.key, -1))
        tiles.append((f"last {curve.key}", last, run.units.get(curve.key, "")))
    if curves.speed is not None and len(speed := curves.speed.finite):
        tiles.append((f"median {speed.key}", figure_text(float(np.median(speed.values))), ""))
    losses = [curve.key for curve in curves.validation_losses]
    scores = [key for key in curves if curves.roles[key].is_score and is_headline(curves, key)]
    held_out = list(filter(curves.roles.is_held_out, scores))
    for key in losses[:_MOST_SETS] + (held_out[:_MOST_SETS] or scores[:1]):
        if best := best_of(curves, key):
            tiles.append((f"best {key}", figure_text(best.value), f"at {unit} {best.step:,}"))
    return tiles


def _duration(seconds: float) -> str:
    size, unit = (1, "s") if seconds < 120 else (60, "min") if seconds < 7200 else (3600, "h")
    return f"{seconds / size:,.1f} {unit}"

"""Each run's card, in plain HTML: its record, its findings, and a few headline figures."""

import html
from collections.abc import Iterator, Mapping, Sequence
from itertools import count
from urllib.parse import urlencode

import numpy as np

from truetally.analysis.checks.coverage import judged
from truetally.analysis.curves import Curves, Ints
from truetally.analysis.finding import SEVERITIES, counted
from truetally.analysis.page.charts import COLOURS, losses_of
from truetally.analysis.page.explanations import explanation_link
from truetally.analysis.page.links import Target
from truetally.analysis.page.runs import ShownRun
from truetally.analysis.record import record_of
from truetally.analysis.settings import spelled
from truetally.analysis.summary import best_of, figure_text, is_headline
from truetally.analysis.verdict import CLEAN, reservation, verdict
from truetally.errors import printable
from truetally.report.display import as_html
from truetally.runlog import Run

_MOST_OPEN_SETTINGS = 24  # a trainer has over a hundred, which would bury the findings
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
    facts += [run.ending] * (run.ending != "unknown")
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
        f'<article class="card run" data-of="{index}" '
        f'style="--run: var(--series-{index % COLOURS})"><header>'
        f'<h3>{as_html(shown.name)}</h3><span class="facts">{as_html(" · ".join(facts))}</span>'
        f'<span class="verdict {gravest}">{as_html(summary)}</span></header>'
        f"{_record(run, is_open=sum(not other.earlier for other in runs) == 1)}"
        f'<p class="judged">{as_html(seen)}</p>'
        f'<ul class="findings">{"".join(_findings(runs, index))}'
        f'</ul><dl class="tiles">{tiles}</dl></article>'
    )


def _record(run: Run, *, is_open: bool) -> str:
    """Return what was run and how it ended. Beside other runs it is folded away."""

    def part(kind: str, title: str, rows: Sequence[tuple[str, str]], is_open: bool) -> str:
        pairs = "".join(f"<div><dt>{as_html(k)}</dt><dd>{as_html(v)}</dd></div>" for k, v in rows)
        start = f'<details class="{kind}"{" open" * is_open}><summary>{title}</summary>'
        return f"{start}<dl>{pairs}</dl></details>" if rows else ""

    settings = [(name, spelled(run.config, name)) for name in run.config]
    is_short = is_open and len(settings) <= _MOST_OPEN_SETTINGS
    return part("record", "Record", record_of(run), is_open) + part(
        "record settings", counted(len(settings), "setting"), settings, is_short
    )


def _findings(runs: Sequence[ShownRun], index: int) -> Iterator[str]:
    """Yield each finding, with a link from its heading and from each thing that it names."""
    shown, attempts = runs[index], count(1)
    for finding, links in zip(shown.findings, shown.links, strict=True):
        place, heading = index, ""
        if finding.kind == "restart" and not finding.step:
            place = shown.attempts.get(number := next(attempts), index)
            if place != index and len(steps := runs[place].curves.steps):
                view = {"from": 0, "to": int(steps[-1]) * 21 // 20 + 1}
                heading = _link(f"attempt {number}", place, view)
        elif links.main:
            # What is wrong with a layer shows against the rest of the run.
            main = links.main if links.main.layer else links.main._replace(step=finding.step)
            text = f"{shown.curves.run.source.step_unit} {finding.step:,}"
            heading = _link(text, index, _view(runs, index, main))
        evidence = "".join(
            _link(text, place, _view(runs, index, target)) if target else as_html(text)
            for text, target in links.parts
        )
        yield (
            f'<li class="finding {finding.severity}"><p class="what"><b>{finding.severity}</b> '
            f"{as_html(finding.kind)}{heading}</p><p>{evidence} "
            f'<span class="advice">{as_html(finding.advice)}</span></p>'
            f"{explanation_link(finding.kind)}</li>"
        )


def _view(runs: Sequence[ShownRun], index: int, target: Target) -> dict[str, int | str]:
    """Return the fields of the address that shows a target."""
    curves = runs[index].curves
    view: dict[str, int | str] = {}
    if target.step is not None and len(curves.steps):
        reach = _reach(curves[target.key].steps if target.key else curves.steps, curves.steps)
        view = {"from": max(0, target.step - reach), "to": target.step + reach}
    if target.layer:
        return view | {"run": index, "layer": printable(target.layer)}
    is_leading = not curves.reward and target.key in losses_of(curves, len(runs))
    return view if is_leading else view | {"key": printable(target.key)}


def _reach(points: Ints, steps: Ints) -> int:
    """Return a twentieth of the run's steps, or as many as hold about eight of a key's points."""
    span = int(steps[-1]) - int(steps[0])
    return max(1, round(span * max(1 / 20, min(1 / 2, 8 / len(points)))))


def _link(text: str, run: int, view: Mapping[str, int | str]) -> str:
    return f'<a href="#{html.escape(urlencode(view))}" data-run="{run}">{as_html(text)}</a>'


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

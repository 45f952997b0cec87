"""The ranking that leads a page of several runs. A row's button shows its runs alone."""

from collections.abc import Sequence

from truetally.analysis.page.runs import ShownRun
from truetally.analysis.ranking import Table, remarks, summary, tables
from truetally.analysis.sweep import Mode, ranked, trial_of
from truetally.report.display import as_html


def ranking(runs: Sequence[ShownRun], key: str | None, mode: Mode | None) -> str:
    trials = [trial_of(run.name, run.curves, run.findings, key) for run in runs]
    sweep = ranked(trials, key, mode)
    places = {run.name: index for index, run in enumerate(runs)}
    hint = " ".join([summary(sweep), *remarks(sweep), "Click a row's name to see it alone."])
    return (
        f'<section id="ranking"><div class="heading"><h2>Ranking</h2><p class="hint">'
        f"{as_html(hint)}</p></div>"
        f"{''.join(_table(table, places) for table in tables(sweep))}</section>"
    )


def _table(table: Table, places: dict[str, int]) -> str:
    head = "".join(f'<th scope="col">{as_html(name)}</th>' for name in table.header[:-1])
    rows = []
    for (first, *cells), trials in zip(table.rows, table.trials, strict=True):
        only = ",".join(map(str, sorted(places[trial.path] for trial in trials)))
        button = f'<button type="button" data-only="{only}" title="Show alone">'
        rest = "".join(f"<td>{as_html(cell)}</td>" for cell in cells)
        rows.append(f'<tr><th scope="row">{button}{as_html(first)}</button></th>{rest}</tr>')
    return (
        f'<div class="card"><table><thead><tr>{head}<td></td></tr></thead>'
        f"<tbody>{''.join(rows)}</tbody></table></div>"
    )

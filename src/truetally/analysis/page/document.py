"""Puts the page together. Findings are plain HTML, and the scripts beside it draw charts."""

import json
import os
from collections.abc import Iterable, Sequence
from importlib import resources, util
from pathlib import Path
from string import Template
from typing import Any

import numpy as np

from truetally.analysis.page.cards import run_card
from truetally.analysis.page.charts import curve_data
from truetally.analysis.page.explanations import explanation_section
from truetally.analysis.page.maps import layer_data
from truetally.analysis.page.numerics import format_data, numerics_data
from truetally.analysis.page.ranking import ranking
from truetally.analysis.page.runs import ShownRun, shown_runs
from truetally.analysis.page.timing import time_data
from truetally.analysis.sweep import Mode
from truetally.errors import InputError, printable
from truetally.importers.reader import RunOrPath, as_run
from truetally.report.display import as_html
from truetally.runlog import Run
from truetally.version import __version__

_MOST_RUNS = 100
_MOST_RESTARTS = 50
# Each uses only those before it.
_SCRIPTS = (
    *("labels", "plots", "view", "pointer", "keyboard", "curves", "legend", "charts"),
    *("timing", "maps", "layers", "numerics", "links"),
)


def write_report(
    runs: RunOrPath | Iterable[RunOrPath],
    path: str | os.PathLike[str],
    *,
    key: str | None = None,
    mode: Mode | None = None,
) -> Path:
    """Write one or several runs, or the runs at these paths, as a page that works offline.

    Several are ranked by `key`, whose `mode` is "min" or "max", as by `truetally runs`.

    >>> import tempfile
    >>> from truetally.report import Report
    >>> run = Run(Report(values={"loss": 1 / step}, step=step) for step in range(1, 20))
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     "No problems found" in write_report(run, f"{folder}/report.html").read_text("utf-8")
    True
    """
    given = [runs] if isinstance(runs, Run | str | os.PathLike) else list(runs)
    if not 0 < len(given) <= _MOST_RUNS:
        raise InputError(f"a report shows 1 to {_MOST_RUNS} runs, not {len(given)}")
    with np.errstate(all="ignore"):  # a diverged run's figures may overflow in any arithmetic
        page = _page(list(map(as_run, given)), key, mode)
    file = Path(path)
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(page, encoding="utf-8")
    except OSError as error:
        raise InputError(f"cannot write {file}: {error.strerror}") from None
    return file


def _page(given: Sequence[Run], key: str | None, mode: Mode | None) -> str:
    runs = shown_runs(given)
    data = curve_data(runs) | {
        "formats": format_data(),
        "runs": [_run_data(run, len(given)) for run in runs],
    }
    files = resources.files(__package__)
    return Template(files.joinpath("page.html").read_text("utf-8")).substitute(
        title=as_html(runs[0].name if len(given) == 1 else f"{len(given)} runs"),
        version=__version__,
        ranking=ranking(runs[: len(given)], key, mode) if len(given) > 1 else "",
        runs="\n".join(run_card(runs, index) for index in range(len(given))),
        why=explanation_section(f.kind for run in runs[: len(given)] for f in run.findings),
        # No text can end the script, or open a comment in it, without a `<`.
        data=json.dumps(data, allow_nan=False, separators=(",", ":")).replace("<", "\\u003c"),
        style=files.joinpath("page.css").read_text("utf-8"),
        plotly=_plotly(),
        script="\n".join(files.joinpath(f"{name}.js").read_text("utf-8") for name in _SCRIPTS),
    )


def _plotly() -> str:
    """Return plotly.js, from the Python package that ships it, which need not be imported."""
    package = util.find_spec("plotly")
    if package is None or package.origin is None:
        raise InputError("the report's charts need plotly: run `pip install plotly`")
    return (Path(package.origin).parent / "package_data" / "plotly.min.js").read_text("utf-8")


def _run_data(shown: ShownRun, runs: int) -> dict[str, Any]:
    curves = shown.curves
    restarts = sorted({restart.step for restart in curves.run.restarts} - {0})
    data = {
        "name": printable(shown.name),
        "earlier": shown.earlier,
        "stepUnit": curves.run.source.step_unit,
        # A resume's step does not say where it lies once the counter has come to it twice.
        "restarts": [] if curves.run.steps_back else restarts[-_MOST_RESTARTS:],
        "givenUp": [r.reached for r in curves.run.restarts if not r.step][-_MOST_RESTARTS:],
        "findings": [
            {
                "kind": finding.kind,
                "step": finding.step,
                "severity": finding.severity,
                "key": printable(links.main.key),
                "layers": [printable(target.layer) for target in links.targets if target.layer],
            }
            for finding, links in zip(shown.findings, shown.links, strict=True)
            if finding.kind != "restart" and links.main
        ],
    }
    if shown.earlier:
        return data
    return data | {
        "time": time_data(curves),
        "layers": layer_data(curves, runs, [t.layer for t in shown.targets if t.layer]),
        "numerics": numerics_data(curves, runs),
    }

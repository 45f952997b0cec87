"""A Report and a Run in a notebook."""

import base64
import math
import re
from pathlib import Path
from xml.etree import ElementTree

import nbformat
import pytest

import truetally as tt

EXAMPLE = Path(__file__).parents[2] / "examples" / "notebook.ipynb"
HOSTILE = '"><img src=x onerror=alert(1)>$a$'


def drawings(html):
    images = re.findall(r'src="data:image/svg\+xml;base64,([^"]*)"', html)
    return [ElementTree.fromstring(base64.b64decode(image)) for image in images]


def test_the_example_runs_in_a_real_kernel(tmp_path, monkeypatch):
    nbclient = pytest.importorskip("nbclient")
    for name in ("IPYTHONDIR", "JUPYTER_DATA_DIR"):  # so that no other Python's kernel is found
        monkeypatch.setenv(name, str(tmp_path / "jupyter"))
    notebook = nbformat.read(EXAMPLE, as_version=4)
    nbclient.execute(notebook, cwd=tmp_path, startup_timeout=300)
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    table, diverged, resumed = (o.data["text/html"] for o in outputs if "data" in o)
    run = tt.read(tmp_path / "runs" / "first")
    assert f"valid/mse</td><td>{run[19]['valid/mse']:.6g}<" in table and "at step 100" in table
    assert "error: divergence" in diverged and len(drawings(diverged)) >= 2
    assert "steps 5 to 200" in resumed and "divergence" not in resumed
    printed = "".join(output.text for output in outputs if "text" in output)
    assert printed == "['restart']\n{'lr': (0.01, 0.03)}\nreport.html\n"


def test_a_curve_shows_its_figures_its_gaps_and_its_finding():
    losses = {1: 5.0, 2: 3.0, 3: math.nan, 4: 2.0, 5: 1.0}
    run = tt.Run(tt.Report(values={"loss": loss}, step=step) for step, loss in losses.items())
    (drawing,) = drawings(run._repr_html_())
    lines = [line.get("points").split()[1:] for line in drawing.findall("{*}polyline")]
    (x0, y0), *_, (x1, y1) = points = [tuple(map(float, p.split(","))) for ps in lines for p in ps]
    shares = [((x - x0) / (x1 - x0), (y - y1) / (y0 - y1)) for x, y in points]
    assert len(lines) == 2 and shares == [(0, 1), (0.25, 0.5), (0.75, 0.25), (1, 0)] and y0 < y1
    assert [text.text for text in drawing.findall("{*}text")] == ["1", "5", "1.000", "5.000"]
    assert drawing.findall("{*}path")[1].get("d").startswith(f"M{(x0 + x1) / 2} ")


@pytest.mark.parametrize("value", [math.nan, -1e308, 10**5000, tt.Undefined(HOSTILE)], ids=type)
def test_any_key_stays_text_beside_any_figure(value):
    reports = [tt.Report(values={HOSTILE: v}, step=n) for n, v in enumerate([1e308, value])]
    for html in (reports[1]._repr_html_(), tt.Run(reports)._repr_html_()):
        assert "<img src=x" not in html and "&lt;img src=x" in html and "mathjax_ignore" in html
    assert "Nothing is logged yet" in tt.Run([])._repr_html_()

"""The report, as a browser shows it."""

import json
import math
import re
import time

import numpy as np
from analysis.pages import lines, of_chart

import truetally as tt
from truetally.analysis import write_report
from truetally.analysis.page.thinning import thin
from truetally.cli import main
from truetally.states import Timer
from truetally.states.tensor_stats import NamedStats, TensorStats

HOSTILE = "</script><img src=x onerror=alert(1)><b>%{x}$title"


def log_a_run(folder, level=2.0):
    tally, saved = tt.Tally(folder, sinks=[]), None
    for step in [*range(1, 31), *range(21, 61)]:
        if step == 21 and saved:
            tally = tt.Tally(folder, sinks=[])
            tally.load_state_dict(saved)
        elif step == 21:
            saved = tally.state_dict()
        tally.loss("loss", math.nan if step == 40 else level + 5 / step, weight=int(step != 50))
        tally.last(HOSTILE, math.inf if step == 7 else step)
        tally.add("forward", Timer({0: (1e-5, 1), 1: (1.1e-5, 1)}))
        with tally.phase("valid"):
            tally.loss("loss", level + 6 / step, weight=1)
        for layer, lost in [("fc1", 1), (HOSTILE, step)]:
            exponents = {-14: lost, -2: 100 - lost}
            stats = TensorStats("e4m3", "e4m3", finite=100, underflows=lost, exponents=exponents)
            tally.add(f"numerics/{layer}/gradient", stats)
        tally.flush(step)
    return folder


def test_the_page_of_one_run(show, tmp_path):
    page = show(log_a_run(tmp_path / "run"))
    assert page.locator("h2").all_inner_texts() == [
        *("Findings", "Curves", "Where the time went", "Numerics", "Why this happens")
    ]
    assert "loss had NaN or inf values at step 40" in page.inner_text("#findings")

    loss, crosses, _ = of_chart(page, ".wide", "data")
    assert [x for x, y in zip(loss["x"], loss["y"], strict=True) if y is None] == [40, 50]
    assert crosses["x"] == [40]  # an Undefined is a gap, and no more
    shapes = of_chart(page, ".wide", "layout.shapes")
    assert [shape["x0"] for shape in shapes if shape["line"]["dash"] == "dash"] == [20]

    page.click("#log")
    assert of_chart(page, ".wide", "layout.yaxis.type") == "log"
    area = page.locator(".wide .nsewdrag").first
    area.hover(position={"x": 300, "y": 99})
    page.mouse.down()
    page.mouse.move(area.bounding_box()["x"] + 600, area.bounding_box()["y"] + 99, steps=2)
    page.mouse.up()
    page.wait_for_selector("#reset:enabled")
    start, stop = of_chart(page, "[data-key='valid/loss']", "layout.xaxis.range")
    assert 10 < start < stop < 40

    assert of_chart(page, "#heat", "data[0].z") == [[1] * 60, list(range(1, 61))]
    assert page.input_value("#exponents select") == f"{HOSTILE}/gradient"
    page.locator("#heat .nsewdrag").click(position={"x": 50, "y": 20}, force=True)
    page.wait_for_function("document.querySelector('#exponents select').value == 'fc1/gradient'")
    shares = of_chart(page, "#exponents", "data[0].y")
    assert (shares[0], shares[-1]) == (1, 99) and "e5m2" in page.text_content("#exponents .plot")

    assert HOSTILE in page.inner_text("#findings") and HOSTILE in page.inner_text("#curves")
    assert HOSTILE[-15:] in page.text_content("#heat .plot") and not page.locator("img").count()


def test_several_runs_are_overlaid_and_fit_a_phone(show, tmp_path):
    (tmp_path / "metrics.csv").write_text("step,train_loss\n1,9\n60,8\n")
    page = show([log_a_run(tmp_path / "<i>a"), tmp_path / "metrics.csv", tt.Run([])], width=360)
    assert page.locator(".run h3").all_inner_texts() == ["<i>a", tmp_path.name, "run"]
    curves = of_chart(page, "[data-key=loss]", "data.filter(trace => !trace.yaxis)")
    assert [curve["y"][0] for curve in curves] == [7, 9]
    assert page.evaluate("document.documentElement.scrollWidth") <= 360


def data_of(page):
    return json.loads(re.search(r'application/json">(.*?)</script>', page.read_text("utf-8"))[1])


def test_statistics_under_transformer_engines_names_get_a_map_and_a_histogram(tmp_path):
    stats = TensorStats("e4m3", "e4m3", finite=4, underflows=1, exponents={-12: 1, -10: 3})
    with tt.Tally(tmp_path, sinks=[]) as tally:
        tally.add("numerics/fc/gradient", NamedStats({"mxfp8_underflows%": stats.fields()}))
        tally.flush(1)
    numerics = data_of(write_report(tmp_path, tmp_path / "report.html"))["runs"][0]["numerics"]
    assert [(heat["target"], heat["cells"]) for heat in numerics["maps"]] == [("mxfp8", [[25]])]
    assert numerics["histograms"][0]["snapshots"][0]["shares"] == [25, 0, 75]


def test_thinning_keeps_every_spike_dip_and_gap():
    values = np.random.default_rng(0).normal(size=100_003)
    planted = {7: 50.0, 20_000: -50.0, 61_234: np.nan, 99_999: np.inf, 100_001: 60.0}
    values[list(planted)] = list(planted.values())
    kept = thin(values, 300)
    assert len(kept) <= 300 and {0, len(values) - 1, *planted} <= set(kept.tolist())


def test_a_long_and_wide_run_makes_a_small_page(tmp_path):
    keys = ["loss", *(f"numerics/{i}/weight/underflow_pct" for i in range(1000))]
    rows = np.random.default_rng(0).random((1000, len(keys)))
    rows[617, 1] = 99
    values = (dict(zip(keys, row, strict=True)) for row in rows.tolist())
    run = tt.Run(tt.Report(values=row, step=100 * i) for i, row in enumerate(values))
    page = write_report(run, tmp_path / "report.html")
    assert page.stat().st_size < 10e6
    data = data_of(page)
    (series,) = data["charts"][1]["series"]
    assert series["thinned"] and series["x"][series["y"].index(99)] == 61_700
    assert len(data["charts"]) + data["leftOut"] == len(keys)


def test_several_runs_lead_with_the_ranking_where_a_row_is_shown_alone(show, tmp_path, capsys):
    for n in range(4):
        config = {HOSTILE: n // 2, "seed": n % 2, "api_key": "abc123"}
        with tt.Tally(tmp_path / "sweep" / str(n), sinks=[], config=config) as tally:
            for step in range(1, 13):
                tally.loss("loss", 9 - 4 * (n // 2) + n % 2 / 8 + 12 / step, weight=1)
                tally.flush(step)
    page = show(sorted((tmp_path / "sweep").iterdir()))
    assert page.locator("h2").all_inner_texts()[:2] == ["Ranking", "Findings"]
    assert main(["runs", str(tmp_path / "sweep")]) == 0
    printed = [line.split() for line in capsys.readouterr().out.splitlines()[2:-2] if line]
    assert [row.split() for row in page.locator("#ranking tr").all_inner_texts()] == printed

    def shown():
        cards = page.locator(".run:visible h3").all_inner_texts()
        return cards, [line[12] for line in lines(page, "#loss")]

    page.click("#ranking button:text-is('best')")
    assert shown() == (["2", "3"], [6, 6.125])
    page.press("#ranking button:text-is('1')", "Enter")
    page.reload()
    page.wait_for_selector("#loss .nsewdrag")
    assert shown() == (["1"], [10.125])
    page.click("#all")
    assert shown() == (["0", "1", "2", "3"], [10, 10.125, 6, 6.125])
    assert "abc123" not in page.content() and not page.locator("img").count()


def test_a_run_leads_with_its_record(show, tmp_path):
    config = {"note": HOSTILE, "data": "https://ann:abc123@host/a", "hub_token": "abc123"}
    with tt.Tally(tmp_path / "run", sinks=[], config=config, total_steps=9) as tally:
        tally.flush(3)
    page, run = show(tmp_path / "run"), tt.read(tmp_path / "run")
    labels, texts = (
        page.locator(f".record {tag}:visible").all_inner_texts() for tag in ("dt", "dd")
    )
    record = dict(zip(labels, texts, strict=True))
    assert (record["ending"], record["note"]) == ("finished; step 3 of 9", HOSTILE)
    assert time.strftime("%H:%M", time.localtime(run.times[0])) in record["time"]
    assert record["command"] == run.origin["command"] and "abc123" not in page.content()

"""All that a finding names can be reached from it, with the pointer or the keyboard alone."""

import math
import re

import pytest
import torch
from analysis.pages import (
    chart,
    focused,
    is_on_screen,
    is_uncovered,
    lines,
    of_chart,
    place,
    run_of,
    settle,
    tick_labels,
    tip,
    uprights,
)

import truetally as tt
from truetally.analysis import check
from truetally.numerics import measure

NORMS = "#layer figure:nth-of-type(1)"
STEPS = range(1, 121)


@pytest.fixture(scope="module")
def faulty(tmp_path_factory):
    """Two layers are in no optimizer, `late` is cut off halfway, and three figures go wrong."""
    torch.manual_seed(0)
    folder = tmp_path_factory.mktemp("faulty")
    names = ("first", "stray", "other", "late")
    model = torch.nn.ModuleDict({name: torch.nn.Linear(4, 4, bias=False) for name in names})
    optimizer = torch.optim.SGD([model[name].weight for name in ("first", "late")], 0.02)
    with tt.Tally(folder, sinks=[]) as tally:
        tt.guard(model, optimizer, tally, every=10)
        for step in STEPS:
            x = torch.randn(64, 4)
            fed = names[: 4 if step <= 60 else 3]
            y = sum(model[n](x) if n in fed else model[n](x).detach() for n in names)
            loss = (y - x).square().mean()
            loss.backward()
            optimizer.step()
            model.zero_grad()
            tally.loss("loss", loss, weight=64)
            tally.last("aux term", math.nan if step in (30, 90) else 1.0)
            for layer, size in (("first", 1e-9), ("other", 1e-8)):
                tally.add(f"numerics/{layer}/gradient", measure(torch.full((8,), size), "e4m3"))
            tally.flush(step)
    return folder


def test_every_layer_key_and_step_that_a_finding_names_is_a_link_to_it(show, faulty):
    page, run = show(faulty), tt.read(faulty)
    findings, reached = check(faulty), set()
    assert {"not-optimized", "no-gradient", "nonfinite", "underflow"} <= {f.kind for f in findings}
    for finding, item in zip(findings, page.locator(".finding").all(), strict=True):
        evidence = item.locator("p + p")
        assert evidence.text_content().strip() == finding.message
        links = {link.text_content(): link for link in evidence.locator("a").all()}
        for name in re.findall(r"\w+\.weight|\w+/gradient|aux term", finding.evidence):
            links[name].click()
            if name.endswith(".weight"):
                assert page.input_value("#layer select") == name.removesuffix(".weight")
                assert is_uncovered(page, NORMS) and finding.step in uprights(page, NORMS)
            else:
                key = name if name in run[0] else f"numerics/{name}/underflow_pct"
                assert is_uncovered(page, chart(key)) and lines(page, chart(key))
            reached.add(name)
        for steps in re.findall(r"steps? (\d+)(?: and (\d+))?", finding.evidence):
            for step in filter(None, steps):
                links[step].click()
                low, high = page.evaluate("document.activeElement.layout.xaxis.range")
                assert low <= int(step) <= high and high - low < len(STEPS) / 2
                reached.add(int(step))
    assert reached >= {"stray.weight", "other.weight", "late.weight", "other/gradient", 30, 90}


def test_a_not_optimized_findings_link_shows_that_layers_norms(show, faulty):
    page = show(faulty)
    page.click(".what:has-text('not-optimized') a")
    logged = {r.step: r["layers/stray/grad_norm"] for r in tt.read(faulty)}
    (line,) = lines(page, NORMS)
    drawn = {step: norm for step, norm in line.items() if norm is not None}
    assert drawn and drawn == {step: pytest.approx(logged[step], rel=1e-5) for step in drawn}
    assert page.input_value("#layer select") == "stray" and page.is_disabled("#reset")


def test_a_layer_that_stops_getting_gradients_shows_the_gap_over_the_whole_run(show, faulty):
    page = show(faulty)
    page.click("a:text-is('late.weight')")
    assert uprights(page, NORMS) == [f.step for f in check(faulty) if f.kind == "no-gradient"]
    (line,) = lines(page, NORMS)
    logged = {r.step: r.get("layers/late/grad_norm") for r in tt.read(faulty)}
    assert line == {step: logged[step] and pytest.approx(logged[step], rel=1e-5) for step in line}
    assert max(line) > 100 and all(bool(norm) == (step <= 60) for step, norm in line.items())
    assert of_chart(page, NORMS, "layout.xaxis.range") == of_chart(
        page, "#loss", "layout.xaxis.range"
    )


def test_a_layers_long_curve_has_its_lows_and_highs_to_six_digits(show):
    odd = {333: 98.7654321, 777: 0.00123456789}
    keys = {f"layers/{n}/grad_norm": lambda step: odd.get(step, 1.23456789) for n in range(100)}
    page = show(run_of("a", range(1, 1001), **keys))
    (line,) = lines(page, NORMS)
    assert (line[1], line[333], line[777]) == (1.23457, 98.7654, 0.00123457) and len(line) < 1000
    assert "Thinned" in page.inner_text("#layer")


@pytest.mark.parametrize("width", [1366, 360])
def test_after_a_link_the_controls_are_in_view_and_the_focus_is_on_the_chart(show, faulty, width):
    page = show([faulty, run_of("other", STEPS, loss=lambda s: 1 / s)], width)
    for kind, selector in [("nonfinite", chart("aux term")), ("not-optimized", NORMS)]:
        page.press(f".what:has-text('{kind}') a", "Enter")
        settle(page)
        assert focused(page, selector)
        assert all(is_uncovered(page, s) for s in (selector, "#log", "#runs button:first-child"))


def test_the_keyboard_alone_reads_curves_maps_and_bars(show, faulty):
    page, run = show(faulty), tt.read(faulty)

    def after(*keys):
        for key in keys:
            page.keyboard.press(key)
        settle(page)
        return tip(page)

    page.press(".what:has-text('nonfinite') a", "Enter")
    assert after("ArrowRight") == [("aux term", "NaN", "step 30")]
    assert after("ArrowLeft") == [("aux term", "1", "step 29")]
    page.press("#reset", "Enter")
    page.press("#loss figcaption button", "Tab")
    ((_, figure, step),) = after("End", "ArrowLeft")
    assert (float(figure), step) == (pytest.approx(run[118]["loss"], rel=1e-5), "step 119")
    after("+")
    assert of_chart(page, "#loss", "layout.xaxis.range") == [88, 150]
    after("-", "-")
    assert page.is_disabled("#reset")

    page.press("#norms select", "Tab")
    ((layer, figure, step),) = after("Home", "ArrowDown", "Enter")
    assert page.input_value("#layer select") == layer == tick_labels(page, "#norms")[1]
    logged = run[int(step.removeprefix("step ")) - 1][f"layers/{layer}/grad_norm"]
    assert float(figure) == pytest.approx(logged, rel=1e-3)
    page.press("#exponents select", "Tab")
    assert not after("ArrowRight") and "100% from" in page.text_content("#exponents .hoverlayer")


def test_a_reload_keeps_the_layer_and_the_histogram(show, faulty):
    page = show(faulty)
    page.select_option("#norms select", "weight_norm")
    page.select_option("#layer select", "late")
    page.reload()
    page.wait_for_selector("#layer .plot:focus")
    assert is_on_screen(page, NORMS)
    page.mouse.click(*place(page, "#heat", 77, down=0.75))
    page.reload()
    page.wait_for_selector("#layer .plot:focus")
    page.evaluate("dispatchEvent(new Event('beforeprint'))")
    chosen = [page.input_value(f"#{name} select") for name in ("norms", "layer", "exponents")]
    assert chosen == ["weight_norm", "late", "other/gradient"]
    assert abs(int(page.inner_text("#exponents .last").removeprefix("step ")) - 77) <= 3


def test_the_reward_comes_first_in_reinforcement_learning(show):
    page = show(run_of("a", range(1, 30), loss=lambda s: (-1) ** s / 99, reward=lambda s: s / 2))
    assert page.locator("#charts figcaption > :first-child").all_inner_texts()[:3] == [
        *("Reward", "Loss", "reward")
    ]
    assert lines(page, "#reward") == [{step: step / 2 for step in range(1, 30)}]

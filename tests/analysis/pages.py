"""Reading the report's charts in a browser, and working them as a reader does."""

from pathlib import Path

import truetally as tt
from truetally.runlog import Source


def run_of(path, steps, **keys):
    """A run whose keys are functions of the step. One that returns None is not logged there."""
    rows = ((s, {key: v for key, f in keys.items() if (v := f(s)) is not None}) for s in steps)
    reports = (tt.Report(values=values, step=step) for step, values in rows)
    return tt.Run(reports, source=Source("made-up", Path(path)))


def chart(key):
    return f"[data-key='{key}']"


def of_chart(page, selector, expression):
    return page.eval_on_selector(f"{selector} .plot", f"chart => chart.{expression}")


def lines(page, selector):
    """Return each curve that is drawn, as its values by step."""
    traces = of_chart(page, selector, "data.filter(trace => !trace.yaxis && !trace.fill)")
    return [dict(zip(trace["x"], trace["y"], strict=True)) for trace in traces]


def tick_labels(page, selector, axis="y"):
    return page.locator(f"{selector} .{axis}tick text").all_text_contents()


def settle(page):
    page.evaluate("new Promise(r => requestAnimationFrame(() => requestAnimationFrame(r)))")


def place(page, selector, step, down=0.5):
    """Bring a chart into view, and return where a step lies on the screen."""
    page.eval_on_selector(selector, "chart => chart.scrollIntoView({block: 'center'})")
    settle(page)
    area = page.locator(f"{selector} .nsewdrag").first.bounding_box()
    start, stop = of_chart(page, selector, "layout.xaxis.range")
    across = (step - start) / (stop - start)
    return area["x"] + area["width"] * across, area["y"] + area["height"] * down


def hover(page, selector, step, down=0.5):
    """Return the rows that the pointer brings up: each a label, a figure and its step."""
    page.mouse.move(*place(page, selector, step, down))
    return tip(page)


def tip(page):
    cells = "rows => rows.map(row => [...row.children].map(cell => cell.textContent))"
    return [tuple(row) for row in page.eval_on_selector_all("#tip:not([hidden]) p", cells)]


def zoom(page, selector, start, stop):
    ends = place(page, selector, start), place(page, selector, stop)
    page.mouse.move(*ends[0])
    page.mouse.down()
    page.mouse.move(*ends[1], steps=2)
    page.mouse.up()


def is_on_screen(page, selector):
    box = page.locator(selector).bounding_box()
    return box is not None and 0 <= box["y"] <= page.viewport_size["height"] - box["height"]


def tiles(page):
    labels, figures = (page.locator(f".tiles {tag}").all_text_contents() for tag in ("dt", "dd"))
    return dict(zip(labels, map(str.strip, figures), strict=True))


def is_uncovered(page, selector):
    """Whether a thing is on the screen, and under none of the bars that stay at the top."""
    settle(page)
    on_top = """thing => {
        const { left, top, width } = thing.getBoundingClientRect();
        return thing.contains(document.elementFromPoint(left + width / 2, top + 2));
    }"""
    return is_on_screen(page, selector) and page.eval_on_selector(selector, on_top)


def focused(page, selector):
    return page.eval_on_selector(selector, "thing => thing.contains(document.activeElement)")


def uprights(page, selector):
    return [shape["x0"] for shape in of_chart(page, selector, "layout.shapes")]

"""The page's main jobs in Firefox, which Mozilla's own client drives."""

import math
import shutil

import pytest
from analysis.pages import run_of

from truetally.analysis import write_report

TIP = "[...document.querySelectorAll('#tip:not([hidden]) p > *')].map(cell => cell.textContent)"


class Reader:
    def __init__(self, driver, client):
        self.driver, self.client, self.keys = driver, client, driver.keys.Keys

    def open(self, address):
        self.client.navigate(address)
        self.value("(window.errors = []) && addEventListener('error', e => errors.push(e.message))")

    def value(self, expression):
        return self.client.execute_script(f"return {expression}", sandbox=None)

    def wait_for(self, expression):
        return self.driver.Wait(self.client, 120).until(lambda _: self.value(expression))

    def find(self, selector):
        self.wait_for(f"!!document.querySelector({selector!r})")
        return self.client.find_element("css selector", selector)

    def of_chart(self, selector, expression):
        self.find(f"{selector} .nsewdrag")
        return self.value(f"document.querySelector({selector + ' .plot'!r}).{expression}")

    def place(self, selector, step):
        self.value(f"document.querySelector({selector!r}).scrollIntoView()")
        start, stop = self.of_chart(selector, "layout.xaxis.range")
        area = self.value(f"document.querySelector('{selector} .nsewdrag').getBoundingClientRect()")
        across = (step - start) / (stop - start)
        return round(area["x"] + area["width"] * across), round(area["y"]) + 50

    def mouse(self):
        return self.client.actions.sequence("pointer", "mouse", {"pointerType": "mouse"})

    def press(self, *keys):
        self.client.actions.sequence("key", "keyboard").send_keys("".join(keys)).perform()


@pytest.fixture
def reader(tmp_path):
    program = next(filter(None, map(shutil.which, ("firefox-esr", "firefox"))), None)
    if program is None:
        pytest.skip("there is no Firefox on PATH")
    driver = pytest.importorskip("marionette_driver")
    options = {"gecko_log": str(tmp_path / "firefox.log"), "workspace": str(tmp_path)}
    client = driver.marionette.Marionette(bin=program, headless=True, port=0, **options)
    try:
        client.start_session()
        client.set_window_rect(width=1366, height=900)
        yield Reader(driver, client)
    finally:
        client.cleanup()


def test_a_reader_ranks_reads_zooms_follows_a_link_and_reloads(reader, tmp_path):
    steps, norms = range(1, 41), {f"layers/{name}/grad_norm": float for name in ("a", "b")}
    sound = run_of("sound", steps, loss=lambda s: 100 / s, **norms)
    spoiled = run_of("spoiled", steps, loss=lambda s: 200 / s, aux=lambda s: s % 25 or math.nan)
    reader.open(write_report([spoiled, sound], tmp_path / "report.html").as_uri())
    assert reader.find("#ranking tbody button").text == "sound"

    reader.mouse().pointer_move(*reader.place("#loss", 20)).perform()
    assert reader.value(TIP) == ["spoiled: loss", "10", "step 20", "sound: loss", "5", "step 20"]
    start, stop = reader.place("#loss", 10.5), reader.place("#loss", 29.5)
    reader.mouse().pointer_move(*start).pointer_down().pointer_move(*stop).pointer_up().perform()
    reader.find("#log").click()
    assert reader.of_chart("#loss", "layout.xaxis.range") == [10, 30]
    assert reader.of_chart("#loss", "layout.yaxis.type") == "log"

    reader.find(".what a").send_keys(reader.keys.ENTER)
    reader.find("[data-key=aux] .plot:focus")
    reader.press(reader.keys.ARROW_RIGHT)
    assert reader.value(TIP) == ["spoiled", "NaN", "step 25"]
    assert 0 < reader.value("document.querySelector('#log').getBoundingClientRect().top") < 100

    reader.find("#ranking tbody button").send_keys(reader.keys.ENTER)
    reader.find("#layer select").send_keys("b")
    assert reader.value("errors") == []
    reader.client.refresh()
    reader.find("#layer .plot:focus")
    assert reader.value("document.querySelector('#layer select').value") == "b"
    assert reader.of_chart("#norms", "querySelectorAll('image').length") == 1
    reader.place("#loss", 25)
    assert reader.of_chart("#loss", "data.map(line => line.y[line.x.indexOf(25)])") == [4]

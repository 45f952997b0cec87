"""Every kind of finding is explained, in the manual and on the report page."""

import ast
from pathlib import Path

import truetally as tt
from docs import curves, findings
from truetally.analysis import check, write_report
from truetally.analysis.checks import LIVE_KINDS
from truetally.analysis.page.explanations import explanations


def kinds_in_the_source():
    """The detectors' and the casts' kinds are live. Any other is spelled where it is made."""
    trees = (ast.parse(path.read_text()) for path in Path(tt.__file__).parent.rglob("*.py"))
    calls = [node for tree in trees for node in ast.walk(tree) if isinstance(node, ast.Call)]
    firsts = [call.args[0] for call in calls if getattr(call.func, "id", "") == "Finding"]
    return {first.value for first in firsts if isinstance(first, ast.Constant)} | set(LIVE_KINDS)


def test_every_kind_has_a_section_and_every_section_a_kind():
    assert set(explanations()) == kinds_in_the_source()


def test_the_page_and_its_pictures_are_current():
    """Drawing a picture raises unless `check` finds that kind in its curve."""
    stale = [path.name for path, text in findings.files().items() if path.read_text() != text]
    assert not stale, "run `make reference`"


def test_each_finding_links_to_its_explanation_on_the_page_itself(browser, tmp_path):
    figures = zip(curves.STEPS.tolist(), curves.CURVES["spike"].drawn["loss"].tolist(), strict=True)
    run = tt.Run(tt.Report(values={"loss": v, "grad_norm": 4e4}, step=s) for s, v in figures)
    kinds = [finding.kind for finding in check(run)]
    assert sorted(kinds) == ["gradient-norm", "spike"]
    page = browser.new_page(offline=True)
    page.set_default_timeout(60_000)
    page.goto(address := write_report(run, tmp_path / "report.html").as_uri() + "#log=1")
    for kind, link in zip(kinds, page.locator(".finding .why").all(), strict=True):
        link.click()
        shown, explanation = page.evaluate("document.activeElement.innerText"), explanations()[kind]
        for text in (explanation.means, *explanation.causes, explanation.cure):
            assert text.replace("`", "") in shown
    assert page.url == address and page.locator("#why .card").count() == 2

"""The manual's Python samples run, page by page and in order, and it builds as a site."""

import importlib
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from docs import reference

ROOT = Path(__file__).resolve().parents[1]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").rglob("*.md"))]
# A sample may be preceded by `<!-- setup: ... -->`, code that it needs and that readers do not.
CODE = re.compile(r"^```python\n(.*?)^```|^<!-- setup:\n(.*?)^-->", re.MULTILINE | re.DOTALL)
OUTPUT = re.compile(r'^```text title="output"\n(.*?)^```', re.MULTILINE | re.DOTALL)


def name(page):
    return str(page.relative_to(ROOT))


@pytest.mark.parametrize("page", [p for p in PAGES if CODE.search(p.read_text())], ids=name)
def test_samples_run(page, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    text, scope = page.read_text(), {"__name__": __name__}
    for match in CODE.finditer(text):
        lines_before = "\n" * (text.count("\n", 0, match.start()) + 1)
        exec(compile(lines_before + (match[1] or match[2]), str(page), "exec"), scope)
    for shown in OUTPUT.findall(text):
        assert shown in capsys.readouterr().out


def build_site(root, site):
    command = [sys.executable, "-m", "mkdocs", "build", "--site-dir", site]
    return subprocess.run(command, cwd=root, capture_output=True, text=True)


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    built = build_site(ROOT, folder := tmp_path_factory.mktemp("site"))
    assert built.returncode == 0, built.stderr
    return folder


def test_the_site_builds_and_loads_nothing_from_the_network(site):
    loads = re.compile(r"""<(?:script|link|img)\b[^>]*(?:src|href)=["'](?:https?:)?//[^>]*""")
    pages = list(site.rglob("*.html"))
    assert len(pages) > len(PAGES)
    assert [found for page in pages for found in loads.findall(page.read_text())] == []


def test_the_sites_search_works_from_a_file(site, browser):
    page = browser.new_page(offline=True)
    page.set_default_timeout(120_000)
    page.goto((site / "integrations" / "lightning.html").as_uri())
    page.locator(".md-search__input").press_sequentially("lockstep")
    page.locator(".md-search-result a[href*='distributed.html']").first.click()
    page.wait_for_url("**/distributed.html*")


def test_a_broken_link_or_anchor_fails_the_build(tmp_path):
    (tmp_path / "docs").mkdir()
    (tmp_path / "examples").mkdir()
    shutil.copy(ROOT / "docs" / "hooks.py", tmp_path / "docs")
    settings = (ROOT / "mkdocs.yml").read_text().partition("\nnav:")[0]
    (tmp_path / "mkdocs.yml").write_text(settings)
    for outside in ("README.md", "CHANGELOG.md", "CONTRIBUTING.md"):
        (tmp_path / outside).write_text("# Title\n")
    links = "../README.md#title", "../README.md#no-heading", "no-page.md", "../no-file.txt"
    (tmp_path / "docs" / "a.md").write_text(" ".join(f"[text]({link})" for link in links))
    built = build_site(tmp_path, tmp_path / "site")
    assert built.returncode and "3 warnings in strict mode" in built.stdout + built.stderr


def test_the_reference_is_current_and_lacks_no_public_name():
    text = reference.PAGE.read_text()
    assert text == reference.page(), "run `make reference`"
    for module in map(importlib.import_module, reference.MODULES):
        for name in reference.public_names(module):
            thing = getattr(module, name)
            assert re.search(rf"`{name}[`(]", text), name
            assert not (callable(thing) and reference.is_ours(thing)) or reference.prose(thing), (
                name
            )

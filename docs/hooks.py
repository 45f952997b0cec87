"""MkDocs hooks. Links are written for a git host, and this makes them work on the site too."""

import json
import posixpath
import re
from pathlib import Path

from mkdocs.structure.files import File

ROOT = Path(__file__).resolve().parents[1]
EXAMPLES = sorted(path for path in (ROOT / "examples").iterdir() if path.is_file())
# The files outside docs/ that pages may link to, and their places on the site.
OUTSIDE = {
    "README.md": "index.md",
    "CHANGELOG.md": "changelog.md",
    "CONTRIBUTING.md": "contributing.md",
    "examples": "examples/index.md",
} | {
    f"examples/{path.name}": f"examples/{path.stem}.md"
    if path.suffix == ".py"
    else f"examples/{path.name}"
    for path in EXAMPLES
}
CODE_OR_LINK = re.compile(
    r"^```.*?^```|`[^`\n]+`|(?<=\]\()(?P<path>[^)#:\s]+)(?=[)#])", re.M | re.S
)
# A page that is opened from a file may start no worker from a file, but may from its own text.
WORKER = """const searchWorker = URL.createObjectURL(new Blob([%s]));
window.Worker = class extends Worker { constructor() { super(searchWorker); } };
"""


def as_page(path):
    if path.is_dir():
        links = (f"- [{example.name}](examples/{example.name})\n" for example in EXAMPLES)
        return "# Examples\n\n" + "".join(links)
    text = path.read_text("utf-8")
    return f"# {path.name}\n\n```python\n{text}```\n" if path.suffix == ".py" else text


def on_files(files, config):
    for path, place in OUTSIDE.items():
        files.append(File.generated(config, place, content=as_page(ROOT / path)))
    (worker,) = (f for f in files if re.search(r"workers/search.*\.js$", f.src_uri))
    script = WORKER % json.dumps(worker.content_string)
    files.append(File.generated(config, "assets/iframe-worker.js", content=script))


def on_page_markdown(markdown, page, **_):
    place = page.file.src_uri
    source = next((path for path in OUTSIDE if OUTSIDE[path] == place), f"docs/{place}")

    def on_the_site(match):
        if not match["path"]:
            return match[0]
        path = posixpath.normpath(posixpath.join(posixpath.dirname(source), match["path"]))
        # Any other file outside docs/ stays outside the site, and so fails the build.
        target = OUTSIDE.get(path) or posixpath.relpath(path, "docs")
        return posixpath.relpath(target, posixpath.dirname(place) or ".")

    return CODE_OR_LINK.sub(on_the_site, markdown)

"""What each kind of finding means. The manual's "My run went wrong" is built from the same text."""

import re
from collections.abc import Iterable
from functools import cache
from importlib import resources
from typing import NamedTuple

import yaml

from truetally.report.display import as_html


class Explanation(NamedTuple):
    topic: str
    means: str
    causes: list[str]
    cure: str = ""


@cache
def explanations() -> dict[str, Explanation]:
    """Return each kind's explanation, topic by topic."""
    text = resources.files(__package__).joinpath("explanations.yaml").read_text("utf-8")
    return {
        kind: Explanation(topic, **fields)
        for topic, kinds in yaml.safe_load(text).items()
        for kind, fields in kinds.items()
    }


def explanation_link(kind: str) -> str:
    """A log from a later release may have a kind that this one cannot explain."""
    is_known = kind in explanations()
    return f'<a class="why" href="#why-{kind}">Why this happens</a>' if is_known else ""


def explanation_section(kinds: Iterable[str]) -> str:
    cards = "".join(_card(kind) for kind in dict.fromkeys(kinds) if kind in explanations())
    return cards and f'<section id="why"><h2>Why this happens</h2>{cards}</section>'


def _card(kind: str) -> str:
    _, means, causes, cure = explanations()[kind]
    items = "".join(f"<li>{_with_code(cause)}</li>" for cause in causes)
    return (
        f'<section class="card" id="why-{kind}"><h3>{kind}</h3><p>{_with_code(means)}</p>'
        f"<p><b>Usual causes</b></p><ul>{items}</ul>"
        f"{cure and f'<p><b>The cure.</b> {_with_code(cure)}</p>'}</section>"
    )


def _with_code(text: str) -> str:
    return re.sub("`(.+?)`", r"<code>\1</code>", as_html(text))

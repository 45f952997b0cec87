"""A Report as a notebook shows it, and HTML in which users' text stays text."""

import html
from collections.abc import Mapping

from truetally.errors import printable
from truetally.states import Undefined

# A notebook would typeset whatever stands between two dollar signs, but for these classes.
FRAME = '<div class="tex2jax_ignore mathjax_ignore">{}</div>'
LEFT = 'style="text-align: left"'

_MOST_ROWS = 40  # a watched model has thousands of keys, and further ones are folded away


def as_html(text: str) -> str:
    """Return HTML that shows this text, whatever is in it."""
    return html.escape(printable(text))


def table(figures: Mapping[str, float], step: int) -> str:
    """Return a row for each figure, with the reason of any that is `Undefined`."""
    rows = [f"<tr><td {LEFT}>{as_html(k)}</td><td>{_text(v)}</td></tr>" for k, v in figures.items()]
    head = f"<thead><tr><th {LEFT}>key</th><th>at step {step:,}</th></tr></thead>"
    shown = f"<table>{head}{''.join(rows[:_MOST_ROWS])}</table>"
    if rest := rows[_MOST_ROWS:]:
        more = f"<summary>{len(rest):,} more</summary><table>{''.join(rest)}</table>"
        shown += f"<details>{more}</details>"
    return FRAME.format(shown)


def _text(value: float) -> str:
    if isinstance(value, Undefined):
        return f"n/a <small>({as_html(value.reason)})</small>"
    if isinstance(value, int):
        return f"{value:,}" if value.bit_length() <= 128 else f"about 2^{value.bit_length()}"
    return f"{value:,.6g}"

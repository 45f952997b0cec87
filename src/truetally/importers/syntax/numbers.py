"""Numbers as logs print them."""

import re

NUMBER = (
    r"[-+]?(?:(?:\d{1,3}(?:,\d{3}){1,6}|\d{1,310})(?:\.\d{0,60})?|\.\d{1,60})(?:[eE][-+]?\d{1,3})?"
    r"|[-+]?(?i:nan|inf(?:inity)?)"
)
WRAPPER = r"\b(?:np\.\w{1,9}|tensor|array|Array|tf\.Tensor)\(\[?"

_PLAIN = re.compile(r"[-+]?(?:(\d{1,15})|(?:\d+\.\d*|\.\d+|\d+)(?:e[-+]?\d+)?|nan|inf|infinity)")
_FULL_WIDTH = {code: code - 0xFEE0 for code in range(0xFF01, 0xFF5F)}
_LONGEST = 400


def number(text: str) -> float | None:
    """Return the number that a text is, if it is one.

    >>> number("12"), number(" 1.1E+01 "), number("-INF"), number("1_0")
    (12, 11.0, -inf, None)
    """
    match = _PLAIN.fullmatch(text.strip().lower()) if len(text) < _LONGEST else None
    return None if match is None else int(match[0]) if match[1] else float(match[0])


def value_of(text: str) -> float:
    """Return the value of a text that fits `NUMBER`."""
    text = text.replace(",", "")
    return int(text) if len(text) < 16 and text.lstrip("+-").isdigit() else float(text)


def narrow(text: str) -> str:
    """Return a text with the digits and punctuation of an East Asian keyboard as ASCII's."""
    return text if text.isascii() else text.translate(_FULL_WIDTH)

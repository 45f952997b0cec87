"""A line of someone's log, as it may be shown: short, and without its secrets."""

import re

from truetally.errors import without_secrets

_LONGEST = 240
_HIDDEN = "***"
_SECRETS = re.compile(
    # A URL's user and password, where the line was cut short before their end.
    r"(?<=://)[^\s/:@]+:(?!\d*(?:[/\W]|$))\S+"
    # Any value in a query may be a signature, and `requests` prints queries without their host.
    r"|(?P<query>[?&#][\w.%-]+=)[^\s&'\"]+"
    r"|(?P<name>(?:(?<![a-z])(?:token|passw(?:or)?d|secret|signature)|(?:api|access|secret)[_-]?key)"
    r"['\"]?(?:=|: ?|(?<=['\"]), )['\"]?|\b(?:bearer|basic) (?=\S{16}))[^\s,'\"]+"
    r"|\b(?:hf_|gh[pousr]_|sk-)[\w-]{20,}",
    re.IGNORECASE,
)


def redacted(line: str) -> str:
    """Return a line to be shown. People share pages, so credentials are hidden.

    >>> redacted("403 for https://ann:hunter2@host/data.bin?sig=abc&v=2")
    '403 for https://***@host/data.bin?sig=***&v=***'
    """
    text = without_secrets(line.strip()[:4096])
    text = _SECRETS.sub(lambda m: (m["query"] or m["name"] or "") + _HIDDEN, text)
    return text[:_LONGEST] + "..." * (len(text) > _LONGEST)

"""Text and settings without their secrets, as people share logs and pages."""

import os
import re
from collections.abc import Iterable

from truetally.errors import HIDDEN, without_secrets

_LONGEST = 240
_SECRETS = re.compile(
    # A URL's user and password, where the line was cut short before their end.
    r"(?<=://)[^\s/:@]+:(?!\d*(?:[/\W]|$))\S+"
    # Any value in a query may be a signature, and `requests` prints queries without their host.
    r"|(?P<query>[?&#][\w.%-]+=)[^\s&'\"]+"
    r"|(?P<name>(?:(?<![a-z])(?:token|passw(?:or)?d|secret|signature)|(?:api|access|secret)[_-]?key)"
    r"['\"]?(?:=|: ?|(?<=['\"]), )['\"]?|\b(?:bearer|basic) (?=\S{16}))[^\s,'\"]+"
    # A webhook's path is its password.
    r"|(?P<hook>://(?:hooks\.slack\.com|[^\s'\"]{0,200}?/(?:web)?hooks?\w?)/"
    r"|\b(?:slack|discord|tgram|ntfys?|pover|msteams|gchat|feishu|dingtalk)://)[^\s'\"]+"
    r"|\b(?:hf_|gh[pousr]_|sk-|xox[abp]-)[\w-]{20,}",
    re.IGNORECASE,
)
_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
_SECRET_WORD = re.compile(
    r"[a-z]*(?:token|passw(?:or)?ds?|passphrase|secrets?|credentials?|webhooks?)"
    r"|(?:api|access|secret|private|wandb)?key|apikeys|pwd|pass|auth|authorization|cookie|dsn"
)
_SECRET_ENDING = re.compile(
    r"(?:^|_)(?:(?:api|access|auth|secret)_(?:keys|tokens)|key_id|(?:webhook|notify)_urls?|notify)$"
)
# These are a vocabulary's, or count something.
_NO_SECRET = re.compile(
    r"(?:^|_)(?:(?:pad|eos|bos|unk|sep|cls|mask|per|image|start|end|stop)_token|\w+_pass)$"
    r"(?<!db_pass)(?<!user_pass)(?<!smtp_pass)"
)
_LOOKS_RANDOM = re.compile(r"(?=\D*\d)[\w+/=-]{16,}")
_SHORTEST_VARIABLE = 8  # a shorter value, such as "true" or "1", stands in many other places


def redacted(line: str, known: Iterable[str] = (), longest: int = _LONGEST) -> str:
    """Return a line to be shown or stored: short, without credentials or these `known` secrets.

    >>> redacted("403 for https://ann:hunter2@host/data.bin?sig=abc&v=2")
    '403 for https://***@host/data.bin?sig=***&v=***'
    """
    text = without_secrets(line.strip()[: longest + 4096], known)
    text = _SECRETS.sub(lambda m: (m["query"] or m["name"] or m["hook"] or "") + HIDDEN, text)
    return text[:longest] + "..." * (len(text) > longest)


def is_secret(name: str, value: object = "") -> bool:
    """Say whether a setting, a flag or a variable of this name holds a secret.

    >>> [is_secret(name) for name in ("hub_token", "--apiKey", "secrets.openai", "db.password")]
    [True, True, True, True]
    >>> [is_secret(name) for name in ("max_new_tokens", "tokenizer", "eos_token", "key_dim")]
    [False, False, False, False]
    """
    if value is None or isinstance(value, bool):
        return False
    is_random = isinstance(value, str) and _LOOKS_RANDOM.fullmatch(value) is not None
    for part in name.split("."):
        words = [word.lower() for word in _WORD.findall(part)]
        joined = "_".join(words)
        is_named = any(map(_SECRET_WORD.fullmatch, words if is_random else words[-1:]))
        if (is_named or _SECRET_ENDING.search(joined)) and (
            is_random or not _NO_SECRET.search(joined)
        ):
            return True
    return False


def secret_variables() -> list[str]:
    """Return the environment's secrets, which a command or an error's text may repeat."""
    variables = ((name, value) for name, value in os.environ.items() if "PWD" not in name)
    return [v for name, v in variables if len(v) >= _SHORTEST_VARIABLE and is_secret(name)]

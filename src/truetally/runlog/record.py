"""What was run: its settings, its plan and its origin, without any secret."""

import dataclasses
import math
import numbers
import operator
import os
import platform
import re
import shlex
import subprocess
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from enum import Enum
from functools import cache
from types import SimpleNamespace
from typing import Any

from truetally.errors import HIDDEN, reraise_interruption
from truetally.redaction import is_secret, redacted, secret_variables
from truetally.version import __version__

_DEEPEST = 12
_MOST_SETTINGS = 10_000
_MOST_ITEMS = 1000  # of a list, beyond which it is data and no setting
_LONGEST_TEXT = 4000
_GIT_SECONDS = 5
_LIBRARIES = (
    *("torch", "numpy", "transformers", "trl", "peft", "accelerate", "deepspeed"),
    *("lightning", "pytorch_lightning"),
)
_ADDRESS = re.compile(r" at 0x[0-9a-f]+(?=>)")  # which would tell equal settings apart
_ASSIGNMENT = re.compile(r"([-+~\w.]+)=(.*)", re.DOTALL)


class Record:
    """What a log's header says of a run. `command` is this program's own unless given.

    >>> Record({"optim": {"lr": 0.1}, "hub_token": "abcdef"}).config
    {'optim.lr': 0.1, 'hub_token': '***'}
    """

    def __init__(
        self,
        config: Any = None,
        total_steps: int | None = None,
        command: Sequence[str] | None = None,
        secrets: Iterable[str] = (),
    ) -> None:
        self.secrets = {*secret_variables(), *secrets}
        self.config: dict[str, Any] = {}
        self.planned_steps: int | None = None
        self.origin: dict[str, Any] = {"world_size": 1}  # overrides what this process knows
        self._command = list(sys.orig_argv if command is None else command)
        self._folder = _folder_of_the_program() if command is None else "."
        with suppress(OSError):  # the working folder may be gone
            self._folder = os.path.abspath(self._folder)
        self._hide_flags()
        self.update(config, total_steps)

    def update(self, config: Any = None, total_steps: int | None = None) -> None:
        """Take further settings, or another plan."""
        if total_steps is not None:
            if not hasattr(total_steps, "__index__") or operator.index(total_steps) < 0:
                raise ValueError(f"total_steps is a whole number of steps, not {total_steps!r}")
            self.planned_steps = operator.index(total_steps)
        if config is not None:
            self.config = self.config | flat(config, self.secrets)

    def hide(self, text: str) -> str:
        """Return a line without this run's secrets."""
        return redacted(text, self.secrets, _LONGEST_TEXT)

    def fields(self) -> dict[str, Any]:
        """Return the header's fields. The seed and the device are those of this moment."""
        torch: Any = sys.modules.get("torch")
        seeds = (value for key, value in self.config.items() if key.rpartition(".")[2] == "seed")
        modules = {name: sys.modules.get(name) for name in _LIBRARIES}
        versions = {name: getattr(module, "__version__", None) for name, module in modules.items()}
        seed, device = None, "cpu"
        with suppress(AttributeError, RuntimeError):  # there is no torch, or its device has failed
            seed = torch.initial_seed()
            device = torch.cuda.get_device_name() if torch.cuda.is_initialized() else device
        commit, dirty = git_state(self._folder)
        origin = {
            "command": shlex.join(map(self.hide, self._command)),
            "commit": commit,
            "dirty": dirty,
            "seed": next(seeds, seed),
            "versions": {"python": platform.python_version(), "truetally": __version__}
            | {name: str(version) for name, version in versions.items() if version},
            "device": device,
            "host": platform.node(),
        }
        plan = {"planned_steps": self.planned_steps}
        return {"config": self.config, "origin": origin | self.origin} | plan

    def look_at_the_code(self) -> None:
        """Ask git now, before anyone commits again."""
        git_state(self._folder)

    def _hide_flags(self) -> None:
        """Hide `--token X`, `key=X` and `VARIABLE=X`, also within an argument for a shell."""

        def hidden(words: Sequence[str]) -> Iterator[str]:
            for before, word in zip(["", *words], words, strict=False):
                name, value = match.groups() if (match := _ASSIGNMENT.fullmatch(word)) else ("", "")
                is_flag = before.startswith("-") and "=" not in before and not word.startswith("--")
                if is_flag and is_secret(before, word):
                    self.secrets |= _to_hide_elsewhere(before, word)
                    yield HIDDEN
                elif name and (is_secret(name, value) or re.fullmatch(r"[A-Z][A-Z\d_]+", name)):
                    self.secrets |= _to_hide_elsewhere(name, value)
                    yield f"{name}={HIDDEN}"
                else:
                    yield " ".join(hidden(word.split(" "))) if " " in word else word

        self._command = list(hidden(self._command))


def flat(config: Any, secrets: set[str] | None = None) -> dict[str, Any]:
    """Return settings under dotted keys, as JSON can hold them. Hidden values join `secrets`."""
    if _parts(config) is None:
        raise TypeError(
            "config is a mapping, a dataclass or an argparse.Namespace, not "
            f"{type(config).__name__}"
        )
    known = set(secret_variables()) if secrets is None else secrets
    leaves = dict(zip(range(_MOST_SETTINGS), _leaves("", config, 0), strict=False)).values()
    hidden = {key for key, value in leaves if is_secret(key, value)}
    known.update(*(_to_hide_elsewhere(key, value) for key, value in leaves if key in hidden))
    return {key: HIDDEN if key in hidden else _plain(value, known) for key, value in leaves}


def _to_hide_elsewhere(name: str, value: object) -> set[str]:
    """A key that is a plain word, as in `sort_key="length"`, stands in other places by chance."""
    if not (isinstance(value, str) and is_secret(name, value)):
        return set()
    return set() if name.endswith("key") and re.fullmatch(r"[a-z_/.]{0,15}", value) else {value}


def _parts(value: Any) -> Mapping[Any, Any] | None:
    """Return the named parts of a group of settings, or `None` for a single one."""
    if isinstance(value, Mapping):
        return {} if _is_environment(value) else value
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {f.name: getattr(value, f.name, None) for f in dataclasses.fields(value)}
    is_namespace = any(cls.__name__ == "Namespace" for cls in type(value).__mro__)
    return vars(value) if is_namespace or isinstance(value, SimpleNamespace) else None


def _is_environment(mapping: Mapping[Any, Any]) -> bool:
    return mapping is os.environ or ("PATH" in mapping and mapping["PATH"] == os.getenv("PATH"))


def _leaves(key: str, value: Any, depth: int) -> Iterator[tuple[str, Any]]:
    parts = _parts(value)
    if _is_list(value) and any(_parts(item) is not None for item in value):
        parts = dict(enumerate(value))
    if parts is None or depth > _DEEPEST:
        yield key, value if parts is None else "..."
        return
    for name in parts:
        try:
            part = parts[name]
        except Exception as error:  # OmegaConf's, for a value that is missing or unresolved
            reraise_interruption(error)
            part = "???"
        yield from _leaves(f"{key}.{name}" if key else str(name), part, depth + 1)


def _is_list(value: Any) -> bool:
    is_text = isinstance(value, str | bytes | bytearray | range)
    return isinstance(value, Sequence) and not is_text and len(value) <= _MOST_ITEMS


def _plain(value: Any, secrets: set[str], depth: int = 0) -> Any:
    if isinstance(value, Enum):
        value = value.value
    if getattr(value, "shape", None) == () and type(value).__module__ == "numpy":
        value = value.item()
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, numbers.Integral) and int(value).bit_length() <= 1000:
        return int(value)
    if isinstance(value, float) and math.isfinite(value):
        return float(value)
    if isinstance(value, set | frozenset):
        value = sorted(value, key=str)
    if _is_list(value) and depth < _DEEPEST:
        return [_plain(item, secrets, depth + 1) for item in value]
    try:
        text = str(value) if _parts(value) is None else str(flat(value, secrets))
    except Exception as error:  # an object's own `__str__` may raise anything
        reraise_interruption(error)
        text = f"<{type(value).__name__}>"
    shown = redacted(_ADDRESS.sub("", text), secrets, _LONGEST_TEXT)
    return text if shown == text.strip() else shown


def _folder_of_the_program() -> str:
    """An installed command has its settings and data in the working folder instead."""
    script = getattr(sys.modules.get("__main__"), "__file__", None)
    is_own = script and not script.startswith((sys.prefix + os.sep, sys.base_prefix + os.sep))
    return os.path.dirname(script) if script and is_own else "."


@cache
def git_state(folder: str) -> tuple[str | None, bool | None]:
    """Return a folder's commit, and whether its tracked files differ from that."""

    def ask(*arguments: str) -> str | None:
        command = ["git", "--no-optional-locks", "-C", folder, *arguments]
        try:
            done = subprocess.run(command, capture_output=True, check=True, timeout=_GIT_SECONDS)
        except (OSError, subprocess.SubprocessError):
            return None
        return done.stdout.decode(errors="replace").strip()

    commit = ask("rev-parse", "HEAD")
    changes = ask("status", "--porcelain", "--untracked-files=no") if commit else None
    return commit, None if changes is None else bool(changes)

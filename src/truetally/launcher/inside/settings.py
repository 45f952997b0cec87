"""Finds the script's settings, for the run's record."""

import dataclasses
import re
import sys
from argparse import Namespace
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from truetally.analysis.stalls import is_users
from truetally.launcher.inside import callers
from truetally.runlog.record import Record

_SETTINGS = re.compile(r"(\w+_)?(args|cfg|config|flags|hparams|opt|opts|options)", re.IGNORECASE)
_OF_AN_OPTIMIZER = "lr", "betas", "momentum", "weight_decay"


def of_the_run(
    record: Record, optimizers: Iterable[Any], rank: int
) -> tuple[dict[str, Any], dict[str, Any], int | None]:
    """Return the settings, the origin and the planned steps, without secrets.

    The script's settings are those of its outermost variable that is named as such.
    """
    for optimizer in list(optimizers)[:1]:
        given = {k: v for k, v in optimizer.defaults.items() if k in _OF_AN_OPTIMIZER}
        numbers = {k: v for k, v in given.items() if isinstance(v, int | float | tuple)}
        record.update({"optimizer": {"class": type(optimizer).__name__, **numbers}})
    record.update(next(_of_the_script(), None))
    if rank:  # it has learnt its secrets, and need not ask git as well
        return {}, {}, None
    fields = record.fields()
    origin = {k: v for k, v in fields["origin"].items() if k != "command" and v is not None}
    return fields["config"], origin, fields["planned_steps"]


def _of_the_script() -> Iterator[Any]:
    main = vars(sys.modules["__main__"]) if "__main__" in sys.modules else {}
    own = (frame for frame in callers.frames()[::-1] if is_users(frame.f_code.co_filename))
    frames = (callers.variables(frame, object) for frame in own)
    for variables in (main, *frames):
        for name, value in list(variables.items()):
            is_a_group = isinstance(value, Namespace | Mapping) or dataclasses.is_dataclass(value)
            if _SETTINGS.fullmatch(name) and is_a_group and not isinstance(value, type) and value:
                yield value

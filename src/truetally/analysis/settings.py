"""How runs' settings differ, and which are mere seeds or say only where the output goes."""

import json
import re
from collections.abc import Mapping, Sequence
from pathlib import PurePath
from typing import Any

Config = Mapping[str, Any]

NOT_SET = "-"

_SEED = re.compile(r"seed(_?(everything|val|value|id))?$|random_?state$", re.IGNORECASE)
_SEED_IN_A_NAME = re.compile(r"seed[-_= ]?(\d+)", re.IGNORECASE)
_OUTPUT = re.compile(
    r"(^|[._])(out|outputs?|save|logs?|logging|runs?|results?|work|exp|experiment|dump|"
    r"default_root|tensorboard|tb|wandb)[._]?(dir|directory|path|folder|file|root)$"
    r"|(^|[._])(run[._]?(name|id)|job_?id|hub_model_id|timestamp)$"
    r"|(^|\.)(wandb|logger)[._](.*\.)?(name|id|version)$|^(out|output)$",
    re.IGNORECASE,
)
_LABEL = re.compile(r"(name|id|tag|dir|path|folder|file)$", re.IGNORECASE)
_INPUT = re.compile(
    r"model|data|arch|net|optim|sched|task|env|config|init|pretrain|base", re.IGNORECASE
)


def is_seed(name: str, value: Any) -> bool:
    return _SEED.search(name) is not None and not isinstance(value, bool)


def seed_in(name: str) -> tuple[str, ...]:
    """Return the seeds that a name or a path spells out."""
    return tuple(_SEED_IN_A_NAME.findall(name))


def without_seed(value: Any) -> Any:
    """Return a setting or a path that is the same for all seeds.

    >>> without_seed("runs/lr3e-4_seed2"), without_seed(0.5)
    ('runs/lr3e-4_seed*', 0.5)
    """
    return _SEED_IN_A_NAME.sub("seed*", value) if isinstance(value, str) else value


def spelled(config: Config, name: str) -> str:
    """Write a setting in full, so that equal ones, such as 1 and 1.0, read the same."""
    if name not in config:
        return NOT_SET
    value = config[name]
    if isinstance(value, float) and value.is_integer() and abs(value) < 1e15:
        value = int(value)
    return value if isinstance(value, str) and value else json.dumps(value, ensure_ascii=False)


def differing(configs: Sequence[Config]) -> list[str]:
    """Return the settings that are not the same in all. A run without any has no say."""
    known = [config for config in configs if config]
    names = dict.fromkeys(name for config in known for name in config)
    return [
        name for name in names if any(name not in c or c[name] != known[0][name] for c in known)
    ]


def outputs(runs: Sequence[tuple[str, Config]]) -> set[str]:
    """Return the settings that only name a run or its output, among runs at these paths.

    Beyond the usual names, they are those that differ for every run and name its own folder.
    """
    found = set()
    for name in {name for _, config in runs for name in config}:
        if _OUTPUT.search(name):
            found.add(name)
        elif _LABEL.search(name):
            own = [(PurePath(path), PurePath(str(c[name]))) for path, c in runs if name in c]
            is_own = all(
                value.name in path.parts or path.name in value.parts for path, value in own
            )
            # A model or a data set may give its name to the folder too.
            is_input = _INPUT.search(name) and any(v.parts[-2:] != p.parts[-2:] for p, v in own)
            if is_own and not is_input and len({value for _, value in own}) == len(own) > 1:
                found.add(name)
    return found

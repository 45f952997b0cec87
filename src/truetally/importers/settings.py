"""The settings that other tools keep in a file beside a log. Reading one never runs its code."""

import io
import json
import os
import pickle
import re
import zipfile
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import Any

import yaml

from truetally.errors import InputError, reraise_interruption, warn
from truetally.files import open_text
from truetally.runlog.record import flat

# Lightning, Ultralytics and timm, YOLOv5, ms-swift, the Trainer, Ray Tune, and many a loop.
_BESIDE = (
    *("hparams.yaml", "args.yaml", "opt.yaml", "args.json", "training_args.bin", "params.json"),
    *("config.yaml", "config.json"),
)
_HYDRA = Path(".hydra", "config.yaml")
_HYDRA_DEPTH = 4  # a logger makes folders of its own within a job's, as in csv/version_0
_LARGEST = 1 << 24  # bytes; Lightning writes a whole model there if it was an argument
_NUMBER = re.compile(r"-?(0|[1-9]\d{0,17})(\.\d+)?([eE][-+]?\d{1,3})?")
_WORDS = {"True": True, "False": False, "None": None}


def settings_beside(log: Path, is_usual: bool) -> dict[str, Any]:
    """Return a log's settings, without secrets. A file that cannot be read gives a warning.

    A log that `is_usual` has its tool's own name, and so is the one log of its folder.
    """
    found: dict[str, Any] = {}
    for file in _files(log.absolute(), is_usual):
        try:
            if os.path.getsize(file) <= _LARGEST:
                found = typed(_load(file) or {}) | found
                continue
            cause = f"it is larger than {_LARGEST >> 20} MB"
        except InputError as error:
            cause = str(error).rpartition(": ")[2]
        except Exception as error:  # a parser's own message may quote a secret
            reraise_interruption(error)
            mark = getattr(error, "problem_mark", None)
            cause = "it holds no names with values that can be read"
            cause += f" (see line {mark.line + 1})" if mark else ""
        warn(f"the settings in {file} are left out: {cause}")
    return found


def typed(config: Any) -> dict[str, Any]:
    """Return flat settings. MLflow keeps all as text, and YAML takes 1e-3 for text too.

    >>> typed({"optim": {"lr": "1e-3", "fused": "True"}, "zip": "007", "api_key": "12345"})
    {'optim.lr': 0.001, 'optim.fused': True, 'zip': '007', 'api_key': '***'}
    """
    found = flat(config)
    for name, value in found.items():
        if isinstance(value, str):
            is_number = _NUMBER.fullmatch(value) and abs(float(value)) < float("inf")
            found[name] = json.loads(value) if is_number else _WORDS.get(value, value)
    return found


def _files(log: Path, is_usual: bool) -> Iterator[Path]:
    folder = log if os.path.isdir(log) else log.parent
    beside = [folder / name for name in _BESIDE if os.path.isfile(folder / name)]
    # Among several logs, a file of settings may be any one's.
    if beside and (is_usual or [*folder.glob(f"*{log.suffix}")] == [log]):
        yield beside[0]
        # The Trainer's arguments say nothing of the model.
        yield from (file for file in beside[1:] if file.name == "config.json")
    jobs = [folder, *folder.parents][:_HYDRA_DEPTH]
    yield from [job / _HYDRA for job in jobs if os.path.isfile(job / _HYDRA)][:1]


def _load(file: Path) -> Any:
    if file.suffix == ".bin":
        with zipfile.ZipFile(file) as archive:
            name = next((n for n in archive.namelist() if n.endswith("/data.pkl")), "data.pkl")
            with archive.open(name) as member:
                return _plain(_Unpickler(io.BytesIO(member.read(_LARGEST))).load())
    with open_text(file) as text:
        return json.load(text) if file.suffix == ".json" else yaml.load(text, _Loader)


class _Loader(getattr(yaml, "CSafeLoader", yaml.SafeLoader)):  # type: ignore[misc]
    """Reads the Python objects that `yaml.dump` writes as data, or else as their class's name."""


def _tagged(loader: Any, tag: str, node: yaml.Node) -> Any:
    name = tag.rpartition(":")[2]
    if isinstance(node, yaml.ScalarNode):
        return node.value or name
    if isinstance(node, yaml.SequenceNode) and name.endswith(("tuple", "Path")):
        items = loader.construct_sequence(node, deep=True)
        return items if name.endswith("tuple") else str(PurePosixPath(*items))
    if isinstance(node, yaml.MappingNode):
        parts = {key.value: value for key, value in node.value if isinstance(key.value, str)}
        if "dictitems" in parts:
            return loader.construct_object(parts["dictitems"], deep=True)
        if not any(key.startswith("_") for key in parts):  # as a module has, with its weights
            return {"class": name} | loader.construct_mapping(node, deep=True)
    return name


_Loader.add_multi_constructor("", _tagged)


class _Inert:
    """Stands for every class and function that a pickle names."""

    arguments: tuple[Any, ...] = ()
    state: Any = None

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments

    def __setstate__(self, state: Any) -> None:
        self.state = state


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        return type(name, (_Inert,), {})


def _plain(value: Any) -> Any:
    """An enum's member is pickled as a call with its value, and most else as attributes."""
    if isinstance(value, _Inert):
        if type(value).__name__.endswith("Path"):
            return str(PurePosixPath(*value.arguments))
        is_call = value.state is None and len(value.arguments) == 1
        value = value.arguments[0] if is_call else value.state
    if isinstance(value, dict):
        hidden = ("_", "distributed_state", "local_rank")
        return {k: _plain(v) for k, v in value.items() if not str(k).startswith(hidden)}
    return [_plain(item) for item in value] if isinstance(value, list | tuple) else value

"""MLflow's runs, in a folder or in an SQLite database.

Its client is not used: it refuses folders, and databases of another release, and writes to both.
"""

import math
import sqlite3
from collections import Counter
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

import yaml

from truetally.errors import InputError
from truetally.importers.records import LINE, Collector, Log, Record
from truetally.importers.settings import typed
from truetally.importers.stores.series import store, tagged
from truetally.runlog.lines import Damage
from truetally.runlog.run import Failure

FORMAT = store("MLflow", step="_step")
MAGIC = b"SQLite format 3\0"

_STATUSES = {3: "FINISHED", 4: "FAILED", 5: "KILLED"}
_DEAD = ("FAILED", "KILLED")
_RUNS = (
    "SELECT run_uuid, name, status FROM runs WHERE lifecycle_stage = 'active' ORDER BY start_time"
)
_METRICS = "SELECT timestamp, step, key, value, is_nan FROM metrics WHERE run_uuid = ?"
_PARAMS = "SELECT key, value FROM params WHERE run_uuid = ?"
_LARGEST = 1.7976931348623157e308  # what a database holds in the place of inf


class _Metric(NamedTuple):
    time: int
    step: int
    key: str
    value: float


class _Run(NamedTuple):
    id: str
    name: str
    status: str
    metrics: list[_Metric]
    params: dict[str, str]


def run_folders(folder: Path) -> list[Path]:
    """Return the runs in a run's own folder, an experiment's or a whole store's."""
    found = (meta.parent for depth in range(3) for meta in folder.glob("*/" * depth + "meta.yaml"))
    return [run for run in found if (run / "metrics").is_dir() and run.parent.name != ".trash"]


def read(path: Path, damage: Damage) -> list[Log]:
    try:
        runs = list(_in_folder(path, damage) if path.is_dir() else _in_database(path))
    except (sqlite3.Error, yaml.YAMLError, AttributeError) as error:
        reason = " ".join(str(error).split())
        raise InputError(f"cannot read {path} as MLflow's: {reason}") from None
    # One that died before its first figure is a run of a sweep too.
    runs = [run for run in runs if run.metrics or run.status in _DEAD] or runs[-1:]
    counts = Counter(run.name for run in runs)
    return [
        _log(run, run.name if counts[run.name] == 1 else f"{run.name}-{run.id[:8]}") for run in runs
    ]


def _in_database(path: Path) -> Iterator[_Run]:
    with closing(sqlite3.connect(f"{path.resolve().as_uri()}?mode=ro", uri=True)) as database:
        for run, name, status in database.execute(_RUNS).fetchall():
            metrics = [
                _Metric(
                    time,
                    step,
                    key,
                    math.nan if is_nan else value * (2 if abs(value) == _LARGEST else 1),
                )
                for time, step, key, value, is_nan in database.execute(_METRICS, (run,))
            ]
            yield _Run(run, name or run, status, metrics, dict(database.execute(_PARAMS, (run,))))


def _in_folder(path: Path, damage: Damage) -> Iterator[_Run]:
    metas = {run: yaml.safe_load((run / "meta.yaml").read_bytes()) for run in run_folders(path)}
    for run, meta in sorted(metas.items(), key=lambda item: item[1].get("start_time") or 0):
        if meta.get("lifecycle_stage") != "deleted" or run == path:
            name, status = (
                str(meta.get("run_name") or run.name),
                _STATUSES.get(meta.get("status"), ""),
            )
            params = {key: text.decode(errors="replace") for key, text in _files(run / "params")}
            yield _Run(run.name, name, status, list(_metrics(run / "metrics", damage)), params)


def _files(folder: Path) -> Iterator[tuple[str, bytes]]:
    for file in sorted(filter(Path.is_file, folder.rglob("*"))):
        yield file.relative_to(folder).as_posix(), file.read_bytes()


def _metrics(folder: Path, damage: Damage) -> Iterator[_Metric]:
    for key, text in _files(folder):
        for number, line in enumerate(text.splitlines(), start=1):
            try:
                time, value, step, *_ = line.split()
                yield _Metric(int(time), int(step), key, float(value))
            except ValueError:
                damage.note(number)


def _log(run: _Run, name: str) -> Log:
    collector, log = Collector(), Log([], name=name, config=typed(run.params))
    metrics = sorted(run.metrics, key=lambda metric: metric[:2])
    for number, metric in enumerate(metrics, start=1):
        if row := tagged({metric.key: metric.value}):
            collector.add(number * LINE, Record(FORMAT, {"_step": metric.step} | row))
    log.records, end = collector.records(), len(metrics) + 1
    if run.status == "FINISHED":
        log.notices.endings.append(end)
    elif run.status in _DEAD:
        text = f"MLflow marks the run as {run.status}"
        log.notices.errors.append(
            Failure("killed" if run.status == "KILLED" else "traceback", text, end)
        )
    return log

"""Scalars in an MLflow run."""

import os
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any
from urllib.parse import quote, unquote, urlparse

from truetally.errors import without_secrets
from truetally.sinks.courier import Destination, Parcel
from truetally.sinks.series import Series
from truetally.sinks.service import TIMEOUT, ServiceSink, client
from truetally.states.arithmetic import as_float

RESUMED_TAG = "truetally.resumed_from"
# MLflow allows 250 characters, and `Series` may add 9. Counted in bytes, this also keeps a
# request of 1,000 metrics under the server's 1 MB.
_LONGEST_NAME = 240
_LONGEST_TAG = 5000


class MLflow(ServiceSink):
    """Logs scalars to an MLflow run, in batches, in the background.

    The run is `run_id`; or, unless `experiment` or `run_name` is given, the active run or that of
    `MLFLOW_RUN_ID`; or else a new one, which `close` ends. After a resume, the experiment's latest
    run called `run_name` is continued. `separator` stands for the slashes in keys: a file store
    cannot hold both `loss` and `loss/ppl`, so there it is a dot by default. `keys` are shell-style
    patterns that pick what is logged. `close` waits at most `timeout` seconds.

    >>> sink = MLflow("en-de", run_name="baseline", tracking_uri="sqlite:///mlflow.db")
    >>> sink.run_id is None  # nothing is opened before the first report
    True
    """

    def __init__(
        self,
        experiment: str | None = None,
        *,
        run_name: str | None = None,
        run_id: str | None = None,
        tracking_uri: str | os.PathLike[str] | None = None,
        tags: Mapping[str, object] | None = None,
        separator: str | None = None,
        keys: Iterable[str] | None = None,
        timeout: float = TIMEOUT,
    ) -> None:
        super().__init__(keys, timeout)
        if run_id is not None and (experiment is not None or run_name is not None):
            raise ValueError("run_id names a run that exists; leave out experiment and run_name")
        client("mlflow")
        uri = None if tracking_uri is None else os.fspath(tracking_uri)
        labels = {key: str(value) for key, value in (tags or {}).items()}
        self._run = _Run(uri, experiment, run_name, labels, run_id)
        self._follows = experiment is None and run_name is None and run_id is None
        self._separator = separator
        self._series: Series | None = None

    @property
    def run_id(self) -> str | None:
        """The run's id, or `None` until the run has been found or made."""
        return self._run.id

    def _destination(self) -> "_Tracker":
        mlflow, run = client("mlflow"), self._run
        run.uri = run.uri or mlflow.get_tracking_uri()
        # The active run belongs to a thread, so it is looked up on this one.
        active = mlflow.active_run() if run.uri == mlflow.get_tracking_uri() else None
        if self._follows and not run.ours:
            run.id = os.environ.get("MLFLOW_RUN_ID") if active is None else active.info.run_id
        else:
            run.ours = active is None or active.info.run_id != run.id
        scheme = urlparse(without_secrets(run.uri)).scheme  # its errors quote the address
        in_folder = scheme == "file" or len(scheme) < 2  # one letter is a Windows drive
        if in_folder:  # which newer clients refuse unless told that it is meant
            os.environ.setdefault("MLFLOW_ALLOW_FILE_STORE", "true")
        if without_secrets(run.uri) != run.uri:  # the client prints the address when a run ends
            os.environ.setdefault("MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT", "true")
        if self._series is None:
            separator = self._separator or ("." if in_folder else "/")
            self._series = Series(self._patterns, partial(spell, separator=separator))
        return _Tracker(run, self._series)


def spell(key: str, separator: str = "/") -> str:
    """Rewrite a key in the characters that MLflow takes on any system, as a normalised path.

    >>> spell("valid/top-1 (%)"), spell("/a//../b")
    ('valid/top-1 ___', '_/a/_/__/b')
    """
    short = key.replace("/", separator).encode(errors="replace")[:_LONGEST_NAME]
    parts = re.sub(r"[^/\w.\- ]", "_", short.decode(errors="ignore")).split("/")
    name = "/".join(re.sub(r"^\.\.|^\.?$", lambda m: "_" * len(m[0] or "_"), p) for p in parts)
    return name if len(name) <= _LONGEST_NAME else name[: _LONGEST_NAME - 1] + "_"


@dataclass
class _Run:
    uri: str | None
    experiment: str | None
    name: str | None
    tags: dict[str, str]
    id: str | None
    ours: bool = False  # the sink sets its status; otherwise whoever started it does
    milliseconds: int = 0  # the latest timestamp used


class _Tracker(Destination):
    batch = 256  # the client cuts these into requests of 1,000 metrics
    interval = 5.0  # most of the cost of a request is the same however little it carries

    def __init__(self, run: _Run, series: Series) -> None:
        self._run = run
        self._series = series
        self._client: Any = None

    def send(self, parcels: Sequence[Parcel]) -> None:
        run, entities = self._run, client("mlflow.entities")
        if self._client is None:
            self._client = self._connect(resumed=parcels[0].resumed is not None)
        metrics, tags, milliseconds = [], {}, run.milliseconds
        for report, wall_time, resumed, finding in parcels:
            if resumed is not None:
                tags[RESUMED_TAG] = str(resumed)
            if finding is not None:
                tags[f"truetally.{finding.kind}.{finding.step}"] = str(finding)[:_LONGEST_TAG]
            # At one step the latest timestamp wins, and on a tie the largest value would. A retry
            # repeats the timestamps, which lets the store drop what it has already.
            milliseconds = max(int(wall_time * 1000), milliseconds + 1)
            for name, value in self._series.scalars(report).items():
                metrics.append(entities.Metric(name, as_float(value), milliseconds, report.step))
        labels = [entities.RunTag(*tag) for tag in tags.items()]
        self._client.log_batch(run.id, metrics=metrics, tags=labels, synchronous=True)
        run.milliseconds = milliseconds

    def finish(self, failed: bool) -> None:
        if self._client is not None and self._run.ours:
            self._client.set_terminated(self._run.id, "FAILED" if failed else "FINISHED")

    def secrets(self) -> list[str]:
        user_info = (self._run.uri or "").partition("://")[2].rpartition("@")[0]
        password = user_info.split(":", 1)[-1]
        given = (os.environ.get(f"MLFLOW_TRACKING_{name}", "") for name in ("PASSWORD", "TOKEN"))
        # A parser that stumbles on a sign in the password quotes the part that it has read.
        return [
            password,
            unquote(password),
            quote(password),
            *re.split(r"[/?#@:]", password),
            *given,
        ]

    def _connect(self, resumed: bool) -> Any:
        run = self._run
        tracker = client("mlflow").MlflowClient(run.uri)
        if run.id is None:
            experiment = _experiment_id(tracker, run.experiment)
            if resumed and run.name is not None:
                run.id = _latest_run(tracker, experiment, run.name)
            run.id = run.id or tracker.create_run(experiment, run_name=run.name).info.run_id
            run.ours = True
        if run.ours:
            tracker.update_run(run.id, status="RUNNING")
        for key, value in run.tags.items():
            tracker.set_tag(run.id, key, value, synchronous=True)
        return tracker


def _experiment_id(tracker: Any, name: str | None) -> Any:
    name = name or os.environ.get("MLFLOW_EXPERIMENT_NAME")
    if not name:  # `mlflow.set_experiment` sets this variable too
        return os.environ.get("MLFLOW_EXPERIMENT_ID", "0")
    found = tracker.get_experiment_by_name(name)
    return tracker.create_experiment(name) if found is None else found.experiment_id


def _latest_run(tracker: Any, experiment: str, name: str) -> Any:
    # The filter language cannot escape a quote, so a wildcard stands for each.
    query = "attributes.run_name LIKE '{}'".format(re.sub(r"""['"\\]""", "_", name))
    runs = tracker.search_runs([experiment], query, order_by=["attributes.start_time DESC"])
    return next((run.info.run_id for run in runs if run.info.run_name == name), None)

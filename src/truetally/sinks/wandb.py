"""Scalars and histograms in a Weights & Biases run."""

import atexit
import inspect
import os
import re
import threading
from collections.abc import Iterable, Sequence
from typing import Any

from truetally.errors import without_secrets
from truetally.sinks.courier import Destination, Parcel
from truetally.sinks.series import Series
from truetally.sinks.service import TIMEOUT, ServiceSink, client
from truetally.states.arithmetic import as_float

STEP, RESUMED = "step", "resumed_from"
_LONGEST_ALERT = 4096
_RESERVED = (STEP, RESUMED, "_step", "_runtime", "_timestamp", "_wandb")


class WandB(ServiceSink):
    """Logs scalars and histograms to a Weights & Biases run, in the background.

    The run is `run`; or, if there are no `options`, the active one; or else the sink calls
    `wandb.init(**options)`, and `close` finishes that run. W&B drops a row whose own step is not
    above the last, so each report is a new row, charted against its column `step`. `keys` are
    shell-style patterns that pick what is logged. `close` waits at most `timeout` seconds.

    >>> sink = WandB(project="en-de", mode="offline")  # nothing starts before the first report
    """

    def __init__(
        self,
        run: Any = None,
        *,
        keys: Iterable[str] | None = None,
        timeout: float = TIMEOUT,
        **options: Any,
    ) -> None:
        super().__init__(keys, timeout)
        if run is not None and not hasattr(run, "define_metric"):
            given = without_secrets(repr(run))
            raise TypeError(
                f"run is what wandb.init() returns, not {given}; did you mean project=?"
            )
        if run is not None and options:
            raise ValueError(f"this run has started already, so leave out {', '.join(options)}")
        # A misspelt option raises here, and not as a warning from the background.
        inspect.signature(client("wandb").init).bind(**options)
        self._run = run
        self._options = options
        self._series = Series(self._patterns, spell, _RESERVED)

    def _destination(self) -> "_History":
        run = self._run if self._run is not None or self._options else client("wandb").run
        return _History(run, self._options, self._series, self._timeout)


def spell(key: str) -> str:
    """Rewrite a key so that W&B can sort and filter by it. Slashes stay: they make its sections.

    >>> spell("valid/layers.0/top-1"), spell("5_shot")
    ('valid/layers_0/top_1', '_5_shot')
    """
    return re.sub(r"[^\w/]|^(?=\d|$)", "_", key)


class _History(Destination):
    batch = 1  # a row cannot be taken back, so a retry must not repeat any
    interval = 0.0  # the client batches by itself

    def __init__(self, run: Any, options: dict[str, Any], series: Series, timeout: float) -> None:
        self._wandb = client("wandb")
        self._run = run
        self._ours = run is None
        self._options = options
        self._series = series
        self._timeout = timeout
        self._charted = {STEP}
        self._starts_the_first = False  # `wandb.run` is set before `wandb.init` returns it

    def send(self, parcels: Sequence[Parcel]) -> None:
        if self._run is None:
            self._starts_the_first = self._wandb.run is None
            try:
                self._run = self._start()
            finally:
                self._starts_the_first = False
        ((report, _, resumed, finding),) = parcels
        if finding is not None:
            level = "ERROR" if finding.severity == "error" else "WARN"
            title = f"{finding.kind} at step {finding.step:,}"
            self._run.alert(title, finding.message[:_LONGEST_ALERT], level, wait_duration=0)
        row: dict[str, Any] = {
            name: value if abs(value) < 2**63 else as_float(value)
            for name, value in self._series.scalars(report).items()
        }
        for name, (_, edges, counts) in self._series.histograms(report).items():
            row[name] = self._wandb.Histogram(np_histogram=(counts, edges))
        if resumed is not None:
            row[RESUMED] = resumed
        for name in [name for name in row if name not in self._charted]:
            self._run.define_metric(name, step_metric=STEP)
            self._charted.add(name)
        if row:
            self._run.log({STEP: report.step, **row})

    def finish(self, failed: bool) -> None:
        if self._ours and self._run is not None:
            self._run.finish(exit_code=int(failed))

    def abandon(self) -> None:
        # W&B's exit handler waits for its helper process without limit, but `teardown` takes that
        # handler's place. The thread starts now because Python 3.12 starts none at exit.
        def tear_down() -> None:
            exiting.wait()
            self._wandb.teardown()

        def at_exit() -> None:
            # Another run is for its owner to wait for.
            if self._starts_the_first or self._wandb.run in (None, self._run):
                exiting.set()
                thread.join(max(self._timeout, 1.0))

        if self._ours:
            exiting = threading.Event()
            thread = threading.Thread(target=tear_down, daemon=True)
            thread.start()
            atexit.register(at_exit)

    def secrets(self) -> list[str]:
        given = self._options.get("settings") or {}
        key = given.get("api_key") if isinstance(given, dict) else getattr(given, "api_key", "")
        return [str(key or ""), os.environ.get("WANDB_API_KEY", "")]

    def _start(self) -> Any:
        options = dict(self._options)
        if self._wandb.run is not None:
            options.setdefault("reinit", "create_new")  # the default would take over that run
        # W&B's own exit handler waits for uploads, by default for ever.
        if "finish_timeout" in self._wandb.Settings.model_fields and self._timeout < 2**31:
            given = options.get("settings") or {}
            settings = self._wandb.Settings(**given) if isinstance(given, dict) else given
            limit = {"finish_timeout": settings.finish_timeout or max(self._timeout, 1.0)}
            options["settings"] = settings.model_copy(update=limit)
        run = self._wandb.init(**options)
        self._options.update(id=run.id, resume="allow")  # for a write after `close`
        return run

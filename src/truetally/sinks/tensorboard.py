"""Scalars and histograms in TensorBoard's event files."""

import io
import os
import socket
import time
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from truetally.errors import printable
from truetally.sinks.courier import Destination, Parcel
from truetally.sinks.series import Series
from truetally.sinks.service import TIMEOUT, ServiceSink, client
from truetally.states.arithmetic import as_float

_NEVER = 2**63 - 1


class TensorBoard(ServiceSink):
    """Writes scalars and histograms to an event file in `log_dir`, in the background.

    `keys` are shell-style patterns that pick what is written. `close` waits at most `timeout`
    seconds. After a resume, TensorBoard hides the steps that were superseded. Alarms are text.

    >>> import tempfile, truetally as tt
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     with tt.Tally(sinks=[TensorBoard(folder)]) as tally:
    ...         tally.distribution("length", [3, 5, 8])
    ...     os.listdir(folder)[0].startswith("events.out.tfevents.")
    True
    """

    def __init__(
        self,
        log_dir: str | os.PathLike[str],
        *,
        keys: Iterable[str] | None = None,
        timeout: float = TIMEOUT,
    ) -> None:
        super().__init__(keys, timeout)
        client("tensorboard.summary.writer.record_writer")
        folder = os.fspath(log_dir)
        self._folder = folder if "://" in folder else os.path.abspath(os.path.expanduser(folder))
        self._series = Series(self._patterns, printable)

    def _destination(self) -> "_EventFile":
        return _EventFile(self._folder, self._series)


class _EventFile(Destination):
    """Uses TensorBoard's record writer without its `EventFileWriter`, whose own thread dies at
    the first failed write.
    """

    batch = 256
    interval = 1.0

    def __init__(self, folder: str, series: Series) -> None:
        self._folder = folder
        self._series = series
        self._protos = client("tensorboard.compat.proto.event_pb2")
        self._files = client("tensorboard.compat.tensorflow_stub.io.gfile")
        self._records = client("tensorboard.summary.writer.record_writer")
        self._file: Any = None

    def send(self, parcels: Sequence[Parcel]) -> None:
        events = [event for parcel in parcels for event in self._events(parcel)]
        # A failed write may leave half a record, which ends a file for its readers. So the file
        # is kept only once the write has succeeded, and a retry starts another.
        file, self._file = self._file, None
        if file is None:
            file = self._new_file()
            header = self._protos.Event(wall_time=parcels[0].time, file_version="brain.Event:2")
            events.insert(0, header)
        buffer = io.BytesIO()
        writer = self._records.RecordWriter(buffer)
        for event in events:
            writer.write(event.SerializeToString())
        file.write(buffer.getvalue())
        file.flush()
        self._file = file

    def finish(self, failed: bool) -> None:
        if self._file is not None:
            self._file.close()

    def _new_file(self) -> Any:
        self._files.makedirs(self._folder)
        # Files are read in the order of their names, which must hold within a second too.
        seconds, nanoseconds = divmod(time.time_ns(), 10**9)
        name = f"events.out.tfevents.{seconds}.{nanoseconds:09}.{socket.gethostname()}"
        return self._files.GFile(os.path.join(self._folder, f"{name}.{os.getpid()}"), "wb")

    def _events(self, parcel: Parcel) -> Iterator[Any]:
        report, wall_time, resumed, finding = parcel
        if resumed is not None:
            # A session's start purges its own step and all later ones, but TensorBoard ignores
            # the first start that it meets. One that purges nothing takes that place.
            start = self._protos.SessionLog(status=self._protos.SessionLog.START)
            for step in (_NEVER, resumed + 1):
                yield self._protos.Event(wall_time=wall_time, step=step, session_log=start)
        event = self._protos.Event(wall_time=wall_time, step=report.step)
        add = event.summary.value.add
        for tag, value in self._series.scalars(report).items():
            add(tag=tag, simple_value=as_float(value))
        for tag, (_, edges, counts) in self._series.histograms(report).items():
            bounds = {"min": edges[0], "max": edges[-1], "num": sum(counts)}
            add(tag=tag, histo={**bounds, "bucket_limit": edges[1:], "bucket": counts})
        if finding is not None:
            # Indented, since the text is read as Markdown.
            text = f"    {printable(str(finding))}".encode()
            plugin = {"plugin_data": {"plugin_name": "text"}}
            tensor = {"dtype": "DT_STRING", "string_val": [text]}
            add(tag=f"truetally/{finding.kind}", metadata=plugin, tensor=tensor)
        if event.summary.value:
            yield event

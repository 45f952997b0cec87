"""A service that is slow, down or hung costs training nothing but warnings."""

import socket
import subprocess
import sys
import threading

import pytest

import truetally as tt
from truetally.sinks import courier
from truetally.sinks.service import ServiceSink


class Gated(ServiceSink, courier.Destination):
    """A service that holds each delivery until `gate` opens, and fails the first `failures`."""

    batch, interval = 2, 0.0

    def __init__(self, failures=0, timeout=30):
        super().__init__(None, timeout)
        self.failures, self.received = failures, []
        self.entered, self.gate, self.delivered = (threading.Event() for _ in range(3))

    def _destination(self):
        return self

    def send(self, parcels):
        self.entered.set()
        self.gate.wait()
        self.failures -= 1
        if self.failures >= 0:
            raise ConnectionError("down")
        self.received += [(parcel.report.step, parcel.resumed) for parcel in parcels]
        self.delivered.set()


def run(program, *args, cwd=None):
    command = [sys.executable, "-c", f"import sys, truetally as tt\n{program}", *args]
    return subprocess.run(command, cwd=cwd, capture_output=True, text=True, timeout=120, check=True)


def test_an_outage_is_told_once_and_loses_nothing(monkeypatch):
    monkeypatch.setattr(courier, "FIRST_RETRY", 0.001)
    sink = Gated(failures=3)
    for step in range(5):
        sink.write(tt.Report(step=step))
    sink.gate.set()
    assert sink.delivered.wait(60)
    with pytest.warns(tt.TallyWarning, match="keep trying: ConnectionError") as told:
        sink.write(tt.Report(step=5))
        sink.write(tt.Report(step=6))
        sink.close()
    assert len(told) == 1 and sink.received == [(step, None) for step in range(7)]


def test_the_backlog_is_bounded_and_keeps_a_rewind(monkeypatch):
    monkeypatch.setattr(courier, "BACKLOG", 3)
    sink = Gated()
    sink.write(tt.Report(step=9))
    assert sink.entered.wait(60)
    sink.rewind(0)
    with pytest.warns(tt.TallyWarning, match="dropping the oldest"):
        for step in range(1, 6):
            sink.write(tt.Report(step=step))
    sink.gate.set()
    with pytest.warns(tt.TallyWarning, match="2 reports undelivered: it fell behind"):
        sink.close()
    assert sink.received == [(9, None), (3, 0), (4, None), (5, None)]


def test_close_gives_up_on_a_hung_service_and_the_log_is_whole(tmp_path):
    sink = Gated(timeout=0.05)
    told = pytest.warns(tt.TallyWarning, match="20 reports undelivered.*timeout=0.05")
    with told, tt.Tally(tmp_path, sinks=[sink]) as tally:
        for step in range(20):
            tally.sum("n", 1)
            tally.flush(step)
    assert not sink.received and tt.read(tmp_path).total()["n"] == 20
    sink.gate.set()


def test_a_server_that_never_answers_does_not_hold_the_exit(tmp_path):
    program = """
tally = tt.Tally(".", sinks=[tt.sinks.MLflow(tracking_uri=sys.argv[1], timeout=0.5)])
for step in range(3):
    tally.sum("n", 1)
    tally.flush(step)
"""
    with socket.create_server(("127.0.0.1", 0)) as silent:
        done = run(program, f"http://127.0.0.1:{silent.getsockname()[1]}", cwd=tmp_path)
    assert "MLflow closed with 3 reports undelivered: it was still busy" in done.stderr
    assert "Traceback" not in done.stderr and len(tt.read(tmp_path)) == 3


def test_the_end_of_any_process_or_thread_delivers_what_is_left_once(tmp_path):
    program = """
import multiprocessing, threading

def train(folder, wait=lambda: None):
    sink = tt.sinks.TensorBoard(folder)
    for step in range(3):
        sink.write(tt.Report(values={"n": 1}, step=step))
        wait()

train("parent")
child = multiprocessing.get_context("fork").Process(target=train, args=["child"])
child.start()
child.join()
threading.Thread(target=train, args=["thread", threading.main_thread().join]).start()
"""
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    assert "TallyWarning" not in run(program, cwd=tmp_path).stderr
    for folder in (tmp_path / "parent", tmp_path / "child", tmp_path / "thread"):
        steps = [event.step for event in EventAccumulator(str(folder)).Reload().Scalars("n")]
        assert steps == [0, 1, 2] and len(list(folder.iterdir())) == 1


def test_no_client_is_imported_until_used_and_a_missing_one_names_its_extra():
    program = """
assert not {"torch", "tensorboard", "mlflow", "wandb"} & sys.modules.keys()
sys.modules.update(tensorboard=None, mlflow=None, wandb=None)
for make in (lambda: tt.sinks.TensorBoard("."), tt.sinks.MLflow, tt.sinks.WandB):
    try:
        make()
    except ImportError as error:
        print(error)
"""
    lines = run(program).stdout.splitlines()
    for line, extra in zip(lines, ("tensorboard", "mlflow", "wandb"), strict=True):
        assert "pip install" in line and f"[{extra}]" in line


def test_a_step_that_no_service_can_hold_spoils_no_other():
    sink = Gated()
    sink.gate.set()
    with pytest.raises(ValueError, match="64 bits"):
        sink.write(tt.Report(step=2**64))
    sink.write(tt.Report(step=1))
    sink.close()
    assert sink.received == [(1, None)]

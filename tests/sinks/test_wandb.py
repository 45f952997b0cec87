"""Runs are read back from the files of W&B's offline mode."""

import contextlib
import json
import math
import os
import signal
import struct
import subprocess
import sys

import pytest
import wandb
from wandb.proto.wandb_internal_pb2 import Record

import truetally as tt
from truetally.sinks import WandB


@pytest.fixture(scope="module", autouse=True)
def service(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        for name in ("DIR", "CONFIG_DIR", "CACHE_DIR", "DATA_DIR"):
            patch.setenv(f"WANDB_{name}", str(tmp_path_factory.mktemp("wandb")))
        patch.setenv("WANDB_CONSOLE", "off")
        patch.setenv("WANDB_SILENT", "true")
        patch.setattr(sys, "exit", sys.exit)  # W&B replaces these two for good
        patch.setattr(sys, "excepthook", sys.excepthook)
        yield
        wandb.teardown()


def records(folder, kind):
    """Parse a `.wandb` file: a LevelDB log, in blocks of 32 KiB, after a header of 7 bytes."""
    (path,) = folder.glob("wandb/offline-run-*/*.wandb")
    data, position, pending, found = path.read_bytes(), 7, b"", []
    while position + 7 <= len(data):
        if -position % 32768 < 7:
            position += -position % 32768
        _, length, part = struct.unpack_from("<IHB", data, position)
        pending += data[position + 7 : position + 7 + length]
        position += 7 + length
        if part in (1, 4):  # a whole record, or the last piece of one
            found.append(Record.FromString(pending))
            pending = b""
    return [getattr(record, kind) for record in found if record.HasField(kind)]


def rows(folder):
    return [
        {
            key: json.loads(item.value_json)
            for item in row.item
            if (key := item.key or ".".join(item.nested_key))
            not in ("_step", "_runtime", "_timestamp")
        }
        for row in records(folder, "history")
    ]


def errors_of(program, folder):
    """Run a program with a W&B helper process of its own, and return its standard error."""
    environment = {k: v for k, v in os.environ.items() if k != "WANDB_SERVICE"}
    with open(folder / "stderr", "w") as file:
        command = [sys.executable, "-c", program]
        subprocess.run(command, cwd=folder, env=environment, stderr=file, timeout=90)
    return (folder / "stderr").read_text()


def test_rows_survive_shared_steps_and_a_rewind(tmp_path):
    with tt.Tally(sinks=[WandB(dir=tmp_path, keys=["loss", "bleu"])]) as tally:
        saved = []
        for step, key, value in [(1, "loss", 3), (1, "bleu", 20), (2, "loss", 9), (3, "loss", 9)]:
            tally.sum(key, value)
            tally.flush(step)
            saved.append(tally.state_dict())
        tally.load_state_dict(saved[1])
        tally.sum("loss", 2)
        tally.flush(2)
    assert rows(tmp_path) == [
        {"step": 1, "loss": 3},
        {"step": 1, "bleu": 20},
        {"step": 2, "loss": 9},
        {"step": 3, "loss": 9},
        {"step": 2, "loss": 2, "resumed_from": 1},
    ]
    axes = {metric.name: metric.step_metric for metric in records(tmp_path, "metric")}
    assert axes["loss"] == axes["bleu"] == "step"
    assert records(tmp_path, "exit")[0].exit_code == 0 and wandb.run is None


def test_the_active_run_gets_every_kind_of_figure_and_stays_open(tmp_path):
    with wandb.init(dir=tmp_path) as run:
        run.log({"theirs": 1}, step=500, commit=True)
        with tt.Tally(sinks=[WandB()]) as tally:
            tally.mean("empty", 1.0, weight=0)
            tally.max("fc.0/top-1", math.nan)
            tally.sum("huge", 2**80)
            tally.sum("step", 77)
            tally.sum("_step", 88)
            tally.distribution("length", [3, 3, 4])
            tally.flush(5)
        run.log({"theirs": 2})
    before, row, after = rows(tmp_path)
    assert (before["theirs"], after["theirs"], row["step"], row["huge"]) == (1, 2, 5, 2.0**80)
    assert "empty" not in row and math.isnan(float(row["fc_0/top_1"]))
    assert {77, 88} == {value for key, value in row.items() if "step_" in key}
    counts, edges = row["length/histogram.values"], row["length/histogram.bins"]
    assert (counts[0], counts[-1], sum(counts), edges[0], edges[-1]) == (2, 1, 3, 3, 4)


def test_options_start_a_run_beside_the_active_one(tmp_path):
    with wandb.init(dir=tmp_path / "theirs") as run:
        with tt.Tally(sinks=[WandB(dir=tmp_path, settings={"quiet": True})]) as tally:
            tally.sum("ours", 1)
        run.log({"theirs": 1})
    assert (rows(tmp_path), rows(tmp_path / "theirs")) == (
        [{"step": 0, "ours": 1}],
        [{"theirs": 1}],
    )


def test_a_finished_run_is_a_warning_and_the_log_is_whole(tmp_path):
    with wandb.init(dir=tmp_path) as run:
        pass
    told = pytest.warns(tt.TallyWarning, match="WandB")
    with told as warnings, tt.Tally(tmp_path, sinks=[WandB(run)]) as tally:
        tally.sum("n", 1)
    assert "1 report undelivered" in str(warnings[-1].message) and tt.read(tmp_path)[0]["n"] == 1


def test_a_crash_without_close_delivers_and_fails_the_run(tmp_path):
    program = """
import truetally as tt
tally = tt.Tally(sinks=[tt.sinks.WandB(dir=".")])
tally.sum("n", 1)
tally.flush(1)
raise RuntimeError("out of memory")
"""
    assert errors_of(program, tmp_path).endswith("RuntimeError: out of memory\n")
    assert rows(tmp_path) == [{"step": 1, "n": 1}] and records(tmp_path, "exit")[0].exit_code == 1


@pytest.mark.parametrize("init_returns_after", [0, 600])
def test_a_frozen_client_does_not_hold_the_exit(tmp_path, init_returns_after):
    program = f"""
import functools, os, pathlib, signal, time, wandb, truetally as tt
init = wandb.init
wandb.init = functools.wraps(init)(lambda **o: (init(**o), time.sleep({init_returns_after}))[0])
tt.sinks.WandB(dir=".", timeout=0.2).write(tt.Report(values=dict(n=1)))
while wandb.run is None:
    time.sleep(0.01)
pid = wandb.setup()._connection._proc._process.pid
pathlib.Path("pid").write_text(str(pid))
os.kill(pid, signal.SIGSTOP)
"""
    try:
        assert "still busy after timeout=0.2" in errors_of(program, tmp_path)
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.kill(int((tmp_path / "pid").read_text()), signal.SIGKILL)


def test_misuse_raises_at_once():
    with pytest.raises(TypeError, match="project="):
        WandB("en-de")
    with pytest.raises(TypeError, match="projct"):
        WandB(projct="en-de")


def test_an_alarm_is_an_alert(tmp_path):
    with tt.Tally(sinks=[WandB(dir=tmp_path, mode="offline")]) as tally:
        for step in range(1, 5):
            tally.mean("loss", math.nan)
            tally.flush(step)
    (alert,) = records(tmp_path, "alert")
    assert (alert.title, alert.level) == ("nonfinite at step 1", "ERROR")

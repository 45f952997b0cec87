"""A program that never calls `close()` loses nothing in silence."""

import gc
import math
import re
import subprocess
import sys
from pathlib import Path

import pytest
from ranks import on_ranks

import truetally as tt

README = Path(__file__).parents[2] / "README.md"

TAIL = """
import atexit, os, sys, truetally as tt
def train(tally):
    for step in range(1, 251):
        with tally.step():
            tally.loss("loss", 2.0 if step <= 200 else float("nan"), weight=3)
        if step % 100 == 0:
            tally.flush(step)
"""
ENDINGS = {
    "global": "tally = tt.Tally('run'); train(tally)",
    "local": "train(tt.Tally('run'))",
    "exception": "tally = tt.Tally('run'); train(tally); raise SystemExit(3)",
    "fork": "tally = tt.Tally('run'); train(tally); os.wait() if os.fork() else None",
    "own handler": "atexit.register(lambda: t.flush(250))\ntrain(t := tt.Tally('run'))",
}


def run(folder, program):
    done = subprocess.run(
        [sys.executable, "-c", program], cwd=folder, capture_output=True, text=True
    )
    assert not done.stderr
    return done.stdout


@pytest.mark.parametrize("ending", ENDINGS)
def test_the_tail_is_logged_once(tmp_path, ending):
    printed = run(tmp_path, TAIL + ENDINGS[ending])
    log = tt.read(tmp_path / "run")
    assert [report.step for report in log] == [100, 200, 250 if "own" in ending else 200]
    assert (log.total()["steps"], log.total()["loss/nonfinite"]) == (250, 50)
    assert printed.count("loss     nan") == 1


@pytest.mark.parametrize("flushes", [True, False])
def test_the_tail_reaches_a_service(tmp_path, flushes):
    loader = pytest.importorskip("tensorboard.backend.event_processing.event_file_loader")
    program = f"""
import truetally as tt
tally = tt.Tally(sinks=[tt.sinks.TensorBoard("board")])
if {flushes}:
    tally.flush(1)
tally.sum("tail", 7)
"""
    run(tmp_path, program)
    (file,) = (tmp_path / "board").iterdir()
    events = loader.LegacyEventFileLoader(str(file)).Load()
    assert [(v.tag, v.simple_value) for e in events for v in e.summary.value] == [("tail", 7)]


def test_the_tail_of_a_child_process_is_logged(tmp_path):
    program = f"""{TAIL}
import multiprocessing
def child():
    global tally
    train(tally := tt.Tally("run"))
multiprocessing.get_context("fork").Process(target=child).start()
"""
    run(tmp_path, program)
    assert tt.read(tmp_path / "run").total()["steps"] == 250


def test_without_pythons_early_exit_hook_the_tail_is_still_logged(tmp_path):
    pytest.importorskip("tensorboard")
    program = """
import threading, truetally as tt
del threading._register_atexit
tally = tt.Tally("run", sinks=[tt.sinks.TensorBoard("board")])
tally.flush(1)
tally.sum("tail", 7)
"""
    done = subprocess.run([sys.executable, "-c", program], cwd=tmp_path, capture_output=True)
    assert done.returncode == 0 and done.stderr.count(b"needs threading._register_atexit") == 1
    assert tt.read(tmp_path / "run").total()["tail"] == 7


def test_the_readmes_loop_flushes_its_tail(tmp_path):
    (sample,) = re.findall(r"```python\n(.*?)```", README.read_text(), re.DOTALL)
    setup = """
from types import SimpleNamespace
losses = [2.0] * 200 + [float("nan")] * 50
loader = [SimpleNamespace(n_labels=3, n_tokens=8, loss=loss) for loss in losses]
train_on = lambda batch: batch.loss
"""
    assert run(tmp_path, setup + sample).endswith("perplexity over the run: nan\n")
    log = tt.read(tmp_path / "runs" / "en-de")
    assert [report.step for report in log] == [100, 200, 250] and math.isnan(log[-1]["loss"])


def test_ranks_warn_of_their_tail(tmp_path):
    def train(rank):
        whole, cut = tt.Tally(tmp_path / "whole", sinks=[]), tt.Tally(tmp_path / "cut", sinks=[])
        for tally in (whole, cut):
            tally.sum("n", 1)
            tally.flush(7)
        cut.sum("n", 1)
        with pytest.warns(tt.TallyWarning) as caught:
            del whole, cut, tally
            gc.collect()
        return [str(warning.message) for warning in caught]

    for rank, (message,) in enumerate(on_ranks(2, train)):
        assert f"rank {rank} ended without logging what it recorded after step 7" in message


def test_a_forgotten_tally_does_not_displace_a_later_run(tmp_path, tensor):
    earlier, later = tt.Tally(tmp_path, sinks=[]), tt.Tally(tmp_path, sinks=[])
    earlier.sum("earlier", tensor(1))
    later.sum("later", tensor(1))
    del later
    with pytest.warns(tt.TallyWarning, match="a later one has written"):
        del earlier
    assert [report.to_dict() for report in tt.read(tmp_path)] == [{"later": 1}]

"""Real processes finish, raise, are interrupted, are killed and hang."""

import contextlib
import json
import os
import re
import signal
import subprocess
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

import truetally as tt
from truetally.analysis import check
from truetally.analysis.curves import Curves
from truetally.analysis.stalls import Place, stalled
from truetally.analysis.verdict import verdict

JOB = Path(__file__).with_name("ending_job.py")


@pytest.fixture
def webhook():
    """A server on loopback: its address, and the messages that it has been sent."""
    messages = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            messages.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            self.send_response(200)
            self.end_headers()

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/only-for-us", messages
        server.shutdown()


@contextlib.contextmanager
def job(folder, *arguments):
    command = [sys.executable, JOB, folder, *map(str, arguments)]
    with (folder / "printed").open("w") as printed:
        process = subprocess.Popen(command, stdout=printed, stderr=printed, start_new_session=True)
    try:
        yield process
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def judged(folder):
    run = tt.read(folder)
    return run, verdict(Curves(run), findings := check(run)), findings


def until(is_done):
    deadline = time.monotonic() + 120
    while not is_done():
        assert time.monotonic() < deadline
        time.sleep(0.05)


@pytest.mark.parametrize(
    ("ranks", "how", "ending", "words", "status"),
    [
        (1, "finish", "finished", "No problems found", 0),
        (1, "raise", "failed", "1 error", 1),
        (1, "raise exit", "failed", "1 error", 1),
        (1, "raise child", "failed", "1 error", 0),
        (1, "ctrl-c", "interrupted", "No alarms, but it was interrupted", -signal.SIGINT),
        (1, "ctrl-c with", "interrupted", "No alarms, but it was interrupted", -signal.SIGINT),
        (1, "kill", "killed", "1 error", -signal.SIGKILL),
        (3, "finish with", "finished", "No problems found", 0),
        (3, "ctrl-c", "interrupted", "No alarms, but it was interrupted", 0),
        (3, "kill torchrun", "killed", "1 error", 0),
    ],
)
def test_each_ending_is_told(tmp_path, ranks, how, ending, words, status):
    with job(tmp_path, ranks, how) as process:
        assert process.wait(120) == status
    run, said, findings = judged(tmp_path)
    assert (run.ending, said, run.origin["world_size"]) == (ending, words, ranks)
    assert ("died" in [f.kind for f in findings]) == (ending in ("failed", "killed"))


@pytest.mark.parametrize(
    ("ranks", "how"), [(1, "raise"), (3, "raise with"), (3, "raise early torchrun")]
)
def test_a_crash_is_logged_with_its_rank_and_sent_once(tmp_path, webhook, ranks, how):
    url, messages = webhook
    with job(tmp_path, ranks, how, url) as process:
        process.wait(120)
    run, _, (finding,) = judged(tmp_path)
    assert (run.ending, run.source.runs) == ("failed", 1)
    (message,) = messages
    for text in (finding.message, message["message"]):
        assert "ran out of memory" in text and re.search(r"job.py:\d+ in fail .`raise Run", text)
        assert ("on rank 2" in text) == (ranks == 3)
    assert message["type"] == "failure" and str(tmp_path) in message["title"]
    assert "only-for-us" not in (tmp_path / "tally.jsonl").read_text()


@pytest.mark.parametrize(
    ("ranks", "how", "waiting"),
    [(1, "hang", ""), (3, "hang", "tally.flush(step)"), (3, "hang collective", "the others' line")],
)
def test_a_hang_is_named_while_it_lasts(tmp_path, webhook, ranks, how, waiting):
    url, messages = webhook
    with job(tmp_path, ranks, how, url) as process:
        until(lambda: any("after step 14" in message["message"] for message in messages))
        until(lambda: any(f.is_alarm and f.step == 14 for f in tt.read(tmp_path).noted))
        run, said, (finding, *_) = judged(tmp_path)
        assert (run.ending, said, finding.kind) == ("running", "1 warning", "stalled")
        late, _, others = finding.evidence.partition("Waiting: ranks 0 and 1, ")
        assert re.search(r"ending_job.py:\d+ in fail", late) and waiting in others
        assert ("The others wait for rank 2," in late) == (ranks == 3)
        assert finding.evidence in (tmp_path / "printed").read_text()
        if "collective" in how:
            os.killpg(process.pid, signal.SIGKILL)
            until(lambda: tt.read(tmp_path).ending == "killed")
            assert judged(tmp_path)[1] == "1 error and 1 warning"
        else:
            (tmp_path / "go").touch()
            assert process.wait(120) == 0
            assert judged(tmp_path)[1] == "No problems found"
            assert "The run went on after" in judged(tmp_path)[2][-1].evidence
    assert sum("after step 14" in message["message"] for message in messages) == 1


def test_under_nccl_the_count_of_collectives_tells_who_is_late():
    places = {rank: Place("a.py:9", collectives=40 - (rank == 1)) for rank in range(3)}
    assert "The others wait for rank 1," in stalled(places, 300, 7).evidence
    assert "wait for rank 2, without an answer" in stalled({0: places[0], 2: None}, 9, 7).evidence


def test_each_alarm_reaches_a_webhook_once_though_another_is_down(webhook):
    url, messages = webhook
    down = url.replace("only-for-us", "x").replace("http:", "https:")  # the same port, and no TLS
    with (
        pytest.warns(tt.TallyWarning, match="Notify .URL 1") as caught,
        tt.Tally(sinks=[tt.sinks.Notify(f"{down}/hush-hush", url, name="en-de")]) as tally,
    ):
        for step in range(1, 40):
            tally.mean("loss", 2.0 if step < 5 else float("nan"))
            tally.flush(step)
    assert [message["title"] for message in messages] == ["en-de: nonfinite at step 5"]
    assert not any("hush" in str(warning.message) for warning in caught)
    with pytest.raises(ValueError, match="URL 1 is none") as error:
        tt.sinks.Notify("slak://hush-hush")
    assert "hush" not in str(error.value)

"""No message quotes the credentials of a service."""

import json
import logging
import socket
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

import truetally as tt

pytest.importorskip("mlflow")


@pytest.fixture
def messages(monkeypatch, recwarn, caplog, capfd):
    """Returns all that has been warned of, logged or printed."""
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    monkeypatch.setenv("MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT", "")  # to have it put back
    monkeypatch.delenv("MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT")
    caplog.set_level(logging.INFO)
    return lambda: "\n".join([*(str(w.message) for w in recwarn), caplog.text, *capfd.readouterr()])


def log_to(uri):
    with tt.Tally(sinks=[tt.sinks.MLflow(tracking_uri=uri, run_id="7")]) as tally:
        tally.sum("n", 1)
        tally.flush(1)


@pytest.mark.parametrize(
    "uri",
    [
        "http://ada:hunter2@{}",
        "http://ada:x%40hunter2@{}/mlflow",
        "http://ada:it's hunter2@{}",
        "http://hunter2@{}",
        "http://{}/?access_token=hunter2",
    ],
)
def test_a_server_that_is_down(messages, uri):
    with socket.socket() as reserved:  # it never listens
        reserved.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{reserved.getsockname()[1]}"
        log_to(uri.format(address))
    text = messages()
    assert "undelivered" in text and address in text and "hunter2" not in text


@pytest.mark.parametrize("status", [200, 401])
def test_a_server_that_answers(messages, monkeypatch, status):
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers.get("Content-Length", 0)))
            paths.append(self.path)
            run = {"run": {"info": {"run_id": "7", "experiment_id": "0", "status": "RUNNING"}}}
            body = json.dumps(run) if status == 200 else f"bad {self.headers['Authorization']}"
            self.send_response(status)
            self.end_headers()
            self.wfile.write(body.encode())

        do_GET = do_POST

        def log_message(self, *_):
            pass

    paths = []
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        monkeypatch.setenv("MLFLOW_TRACKING_TOKEN", "hunter3")
        try:
            log_to(f"http://{'ada:hunter2@' * (status == 200)}127.0.0.1:{server.server_port}")
        finally:
            server.shutdown()
    text = messages()
    assert "hunter" not in text
    assert paths[-1].endswith("runs/update") if status == 200 else "bad Bearer ***" in text


def test_any_sink_that_fails_or_is_refused(messages):
    address = "https://ada:hunter2@host/hook?run=7&signature=hunter2"

    class Webhook:
        def write(self, report):
            raise OSError(f"no answer from {address}")

    tt.Tally(sinks=[Webhook()]).flush(1)
    with pytest.raises(TypeError) as refusal:
        tt.Tally(sinks=[address])
    for text in (messages(), str(refusal.value)):
        assert "https://***@host/hook?run=7&signature=***" in text and "hunter2" not in text

"""What was run is in the log, and no secret is."""

import argparse
import dataclasses
import enum
import json
import shutil
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

import truetally as tt
from truetally.analysis import check, write_report
from truetally.cli import main
from truetally.runlog.record import Record, flat

SECRET = "s3cr3t-Zq81-xy7k-0042"


def train(folder, steps=12, close=True, **options):
    now = [0.0]
    tally = tt.Tally(folder, sinks=[], clock=lambda: now[0], **options)
    for step in range(1, steps + 1):
        now[0] += 6
        tally.mean("loss", 1 + 1 / step)
        tally.flush(step)
    return tally.close() if close else tally


def test_settings_come_back_flat_whatever_held_them(tmp_path):
    @dataclasses.dataclass
    class Optimizer:
        lr: float = 3e-4
        betas: tuple = (0.9, np.float32(0.5))

    Size = enum.Enum("Size", {"SMALL": "small"})
    layers = [{"width": np.int64(8)}]
    config = argparse.Namespace(
        optim=Optimizer(), size=Size.SMALL, data=Path("a/b"), layers=layers, clip=float("inf")
    )
    config.model, config.seed, config.resume = object(), 7, None
    began = time.time()
    train(tmp_path, config=config, total_steps=np.int32(12))
    run = tt.read(tmp_path)
    assert run.config == {
        "optim.lr": 3e-4,
        "optim.betas": [0.9, 0.5],
        "size": "small",
        "data": "a/b",
        "layers.0.width": 8,
        "clip": "inf",
        "model": "<object object>",
        "seed": 7,
        "resume": None,
    }
    assert (run.planned_steps, run.ending, run.origin["seed"]) == (12, "finished", 7)
    assert began - 1 < run.times[0] <= run.times[-1] < time.time() + 1


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"config": "lr=3"}, "config is a mapping"),
        ({"total_steps": 2.5}, "whole number"),
        ({"stall_after": 0}, "number of seconds"),
        ({"stop": {"divergance"}}, "cannot stop on 'divergance'; the kinds are divergence"),
    ],
)
def test_a_bad_option_is_refused_at_once(options, words):
    with pytest.raises((TypeError, ValueError), match=words):
        tt.Tally(**options)


@pytest.mark.parametrize(
    "config",
    [
        *({name: SECRET} for name in ("token", "hub_token", "wandbKey", "API_KEY", "db_pass")),
        *({name: SECRET} for name in ("aws_access_key_id", "hftoken", "token_for_the_hub")),
        {"secrets": {"openai": SECRET}},
        {"api_keys": [SECRET]},
        {"services": [{"password": SECRET}]},
        {"data": f"s3://ann:{SECRET}@bucket/x"},
        {"data": [f"https://host/x?X-Amz-Signature={SECRET}"]},
        {"alerts": f"https://hooks.slack.com/services/T0/B0/{SECRET}"},
        {"client": ValueError(f"Client(api_key='{SECRET}')")},
        {"key": SECRET, "note": f"pasted {SECRET} here"},
    ],
)
def test_a_secret_setting_is_hidden(config):
    assert SECRET not in json.dumps(flat(config))


def test_what_only_sounds_secret_is_kept():
    config = {"max_new_tokens": 64, "tokenizer": "gpt2", "eos_token": "</s>", "use_token": True}
    config |= {"num_key_value_heads": 2, "token_pooling": "mean", "bytes_per_token": 4}
    config |= {"second_pass": "beam", "data": "https://host/a/b.json", "monkey": "x", "sep": " "}
    assert flat(config) == config


def test_a_command_keeps_all_but_its_secrets():
    command = ["env", "RATE=x1", "python", "a.py", "--hf-token", SECRET, f"--apiKey={SECRET}"]
    command += [f"+wandb.key={SECRET}", "--max-tokens", "5", "-c", f"b.py --password {SECRET}x"]
    assert Record(command=command).fields()["origin"]["command"] == (
        "env 'RATE=***' python a.py --hf-token '***' '--apiKey=***' '+wandb.key=***' "
        "--max-tokens 5 -c 'b.py --password ***'"
    )


def test_a_program_records_its_origin_and_no_secret(tmp_path, monkeypatch):
    (tmp_path / "train.py").write_text(
        "import os, sys, truetally as tt\n"
        "tally = tt.Tally('run', sinks=[], config={'env': dict(os.environ), 'lr': 1})\n"
        "tally.mean('loss', 1); tally.flush(1)\n"
        "raise OSError(f'refused {os.environ[\"MY_TOKEN\"]} and {sys.argv[2]}')\n"
    )

    def git(*arguments):
        who = ["-c", "user.name=x", "-c", "user.email=x@example.com"]
        return subprocess.check_output(["git", *who, *arguments], cwd=tmp_path, text=True).strip()

    git("init", "-q"), git("add", "."), git("commit", "-qm", "x")
    with (tmp_path / "train.py").open("a") as file:
        file.write("# changed\n")
    monkeypatch.setenv("MY_TOKEN", SECRET)
    command = [sys.executable, "train.py", "--password", SECRET[::-1]]
    subprocess.run(command, cwd=tmp_path, capture_output=True)
    run = tt.read(tmp_path / "run")
    assert (run.origin["commit"], run.origin["dirty"]) == (git("rev-parse", "HEAD"), True)
    assert run.origin["command"] == f"{sys.executable} train.py --password '***'"
    assert (run.config, run.errors[0].text) == ({"lr": 1}, "OSError: refused *** and ***")
    page = write_report([run], tmp_path / "page.html")
    for text in (page.read_text(), (tmp_path / "run" / "tally.jsonl").read_text()):
        assert SECRET not in text and SECRET[::-1] not in text


def test_show_leads_with_the_record_and_the_time_left(tmp_path, capsys, monkeypatch):
    tally = train(tmp_path, close=False, config={"lr": 0.5, "note": "a\x1b[2J"}, total_steps=42)
    assert main(["show", str(tmp_path)]) == 0
    lines = capsys.readouterr().out.splitlines()
    assert lines[1] == "  ending   running; step 12 of 42, about 3 min left"
    assert "  settings lr=0.5, note=a\\x1b[2J" in lines
    assert lines[-1].startswith("No problems found so far")
    later = time.time() + 3 * 3600
    monkeypatch.setattr("time.time", lambda: later)
    main(["show", str(tmp_path)])
    assert "No alarms, but nothing has been logged for 3 h" in capsys.readouterr().out
    tally.close()


def test_a_copy_of_a_live_log_is_not_called_killed_for_certain(tmp_path, monkeypatch):
    tally = train(tmp_path / "live", close=False)
    copy = shutil.copytree(tmp_path / "live", tmp_path / "copy")
    assert tt.read(copy).ending == "running"
    monkeypatch.setattr("platform.node", lambda: "a laptop")
    assert tt.read(copy).ending == "running"
    later = time.time() + 3600
    monkeypatch.setattr("time.time", lambda: later)
    (finding,) = check(tt.read(copy))
    assert finding.kind == "died" and "unless this is a copy" in finding.evidence
    tally.close()


def test_a_resume_outlives_the_failure_before_it(tmp_path):
    with pytest.raises(MemoryError), train(tmp_path, close=False, config={"batch": 8}) as tally:
        saved = tally.state_dict()
        raise MemoryError
    assert "ran out of memory after step 12" in check(tt.read(tmp_path))[0].evidence
    with pytest.raises(KeyError), tt.Tally(tmp_path, sinks=[]) as tally:
        tally.load_state_dict(saved)
        raise KeyError("before its first flush")
    run = tt.read(tmp_path)
    assert (len(run), run.source.runs, run.errors[0].text[:8]) == (12, 1, "KeyError")
    with tt.Tally(tmp_path, sinks=[], config={"batch": 4}) as tally:
        tally.load_state_dict(saved)
        tally.flush(13)
    run = tt.read(tmp_path)
    assert (len(run), run.ending, run.errors, run.config) == (13, "finished", (), {"batch": 4})


def test_a_tally_that_did_nothing_hides_no_run(tmp_path):
    train(tmp_path)
    tt.Tally(tmp_path).close()
    assert (len(tt.read(tmp_path)), tt.read(tmp_path).source.runs) == (12, 1)


def test_a_log_from_before_endings_is_not_called_dead():
    (log,) = (Path(__file__).parents[1] / "compatibility" / "format1").rglob("tally.jsonl")
    run = tt.read(log)
    assert (run.ending, run.config, run.origin, set(run.times)) == ("unknown", {}, {}, {None})
    assert "died" not in [finding.kind for finding in check(run)]


def test_a_key_that_is_a_plain_word_is_hidden_only_where_it_is_named():
    record = Record({"metric": "loss"}, command=["a.py", "--sort-key", "loss", "--token", "hunter"])
    assert (record.config, record.hide("loss hunter")) == ({"metric": "loss"}, "loss ***")

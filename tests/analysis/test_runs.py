"""`truetally runs`, on sweeps whose order is known."""

import csv
import json
import math
import random
import statistics
import subprocess
import sys
from contextlib import suppress

import pytest

import truetally as tt
from truetally.cli import main

SECRET = "hf_" + "x7" * 17
TRACEBACK = 'Traceback (most recent call last):\n  File "a.py", line 1\nRuntimeError: no room\n'


def log(folder, best, dies=False, steps=12, key="loss", **config):
    """Log a run whose validation loss is lowest, at `best`, just before its end."""
    with suppress(MemoryError), tt.Tally(folder, sinks=[], config=config) as tally:
        for step in range(1, steps + 1):
            tally.loss("loss", 1 + 4 / step, weight=1)
            tally.mean(f"valid/{key}", best + abs(steps - 1 - step) / 64)
            tally.flush(step)
        if dies:
            raise MemoryError("no room")


@pytest.fixture
def runs(capsys):
    def runs(*words, status=0):
        assert main(["runs", *map(str, words)]) == status
        output, runs.errors = capsys.readouterr()
        return json.loads(output, parse_constant=pytest.fail) if "--json" in words else output

    return runs


def test_settings_are_ranked_by_their_mean_over_seeds(runs, tmp_path):
    rng, levels = random.Random(0), {0.1: 3.0, 0.01: 2.0, 0.02: 2.001}
    bests = {lr: [rng.gauss(level, 0.01) for _ in range(3)] for lr, level in levels.items()}
    bests[0.5] = [4.0]
    for lr, figures in bests.items():
        for seed, best in enumerate(figures):
            folder = tmp_path / f"job{rng.random()}"
            names = {"output_dir": str(folder), "name": folder.name, "hub_token": SECRET}
            log(folder, best, optim={"lr": lr}, width=64, seed=seed, **names)
    found = runs(tmp_path, "--json")
    every = sorted(best for figures in bests.values() for best in figures)
    assert [(run["best"], run["last"]) for run in found["runs"]] == [(x, x + 1 / 64) for x in every]
    assert list(found["runs"][0]) == ["path", "config", "best", "last", "ending", "findings"]
    assert tt.read(found["runs"][0]["path"]).config == found["runs"][0]["config"]
    assert [g["verdict"] for g in found["groups"]] == ["best", "tied", "worse", "unknown"]
    for group in found["groups"]:
        figures = bests[group["config"]["optim.lr"]]
        assert group["mean"] == pytest.approx(statistics.mean(figures))
        stderr = statistics.stdev(figures) / math.sqrt(3) if figures[1:] else None
        assert (group["stderr"], len(group["runs"])) == (pytest.approx(stderr), len(figures))
    output = runs(tmp_path)
    assert output.splitlines()[2].split() == ["verdict", "optim.lr", "seeds", "mean", "stderr"]
    assert "no sure winner" in output and "width" not in output
    assert SECRET not in output + json.dumps(found)


def test_a_run_that_died_or_still_runs_is_named_and_is_in_no_mean(runs, tmp_path):
    for seed, best in enumerate([2.0, 2.5, 0.5]):
        log(tmp_path / str(seed), best, dies=seed == 2, lr=1, seed=seed)
    with tt.Tally(tmp_path / "3", sinks=[], config={"lr": 1, "seed": 3}) as tally:
        tally.mean("valid/loss", 9.0)
        tally.flush(1)
        found, output = runs(tmp_path, "--json"), runs(tmp_path)
    assert [r["ending"] for r in found["runs"]] == ["failed", "finished", "finished", "running"]
    assert found["runs"][0]["findings"][0]["kind"] == "died"
    (group,) = found["groups"]
    assert (group["mean"], group["left_out"]) == (2.25, [str(tmp_path / n) for n in "23"])
    assert "left out: 1 failed, 1 running" in output and "failed, died" in output


def test_a_seed_that_is_run_again_is_still_one_seed(runs, tmp_path):
    for n in range(6):
        log(tmp_path / "named" / str(n), 1 + n % 2 + n / 999, lr=n % 2, seed=42)
        log(tmp_path / "copied" / str(n), 1 + n % 2, lr=n % 2)
    for folder in ("named", "copied"):
        assert [g["verdict"] for g in runs(tmp_path / folder, "--json")["groups"]] == [
            "unknown"
        ] * 2


def test_runs_without_settings_are_alike_only_if_their_paths_differ_in_a_seed(runs, tmp_path):
    for n, name in enumerate(["a/seed0", "a/seed1", "b_seed_0", "b_seed_1", "c0", "c1"]):
        log(tmp_path / name, n)
    assert [g["mean"] for g in runs(tmp_path, "--json")["groups"]] == [0.5, 2.5, 4, 5]


@pytest.mark.parametrize(
    ("setting", "value", "groups"),
    [
        ("model_name", "{}", 2),
        ("model_path", "hub/{}", 2),
        ("data.root_dir", "data/{}", 2),
        ("checkpoint_dir", "sweep/{}/checkpoints", 1),
        ("model_dir", "sweep/{}", 1),
    ],
)
def test_an_input_is_a_setting_even_if_it_names_the_folder(runs, tmp_path, setting, value, groups):
    for n, name in enumerate(["bert", "gpt"]):
        log(tmp_path / "sweep" / name, n, steps=2, seed=n, **{setting: value.format(name)})
    assert len(runs(tmp_path, "--json")["groups"]) == groups


def test_a_sweep_that_used_one_folder_keeps_each_settings_latest_run(runs, tmp_path):
    for best, lr in [(1, 0.1), (2, 0.2), (3, 0.1)]:
        log(tmp_path, best, lr=lr)
    found = runs(tmp_path, "--json")["runs"]
    assert [(run["path"], run["best"]) for run in found] == [
        (f"{tmp_path}#{n}", n + 1) for n in (1, 2)
    ]


def test_the_key_says_which_way_is_better_or_the_mode_must(runs, tmp_path):
    for n in (1, 2):
        log(tmp_path / "acc" / str(n), n / 4, key="acc")
        log(tmp_path / "odd" / str(n), n, key="odd")
    for key in ("valid/acc", "val_acc"):
        assert runs(tmp_path / "acc", "--key", key, "--json")["runs"][0]["best"] == 0.5 + 10 / 64
    runs(tmp_path / "odd", "--key=valid/odd", status=2)
    assert "--mode" in runs.errors
    assert runs(tmp_path, "--key=valid/odd", "--mode=min", "--json")["runs"][0]["best"] == 1
    runs(tmp_path, "--key=valid/ac", status=2)
    assert "try valid/acc" in runs.errors


@pytest.mark.filterwarnings("always::truetally.TallyWarning")
def test_what_cannot_be_read_is_named_and_the_rest_is_ranked(runs, tmp_path):
    runs(tmp_path, status=2)
    runs(tmp_path / "absent", status=2)
    log(tmp_path / "a", math.nan, lr="\x1b[31m")
    log(tmp_path / "b", 1e308, lr=2)
    (tmp_path / "notes.log").write_text("nothing to see\n")
    output = runs(tmp_path)
    assert "not ranked" in runs.errors and "notes.log" in runs.errors
    assert "no figure, nonfinite" in output and "\x1b" not in output
    assert [run["last"] for run in runs(tmp_path, "--json")["runs"]] == [1e308, {"float": "nan"}]


@pytest.mark.filterwarnings("always::truetally.TallyWarning")
def test_each_job_counts_once_and_one_that_died_in_silence_is_left_out(runs, tmp_path):
    for seed, (steps, printed) in enumerate(
        [(20, ""), (20, ""), (3, ""), (15, TRACEBACK), (0, "")]
    ):
        job = tmp_path / "multirun" / str(seed)
        (job / ".hydra").mkdir(parents=True)
        (job / ".hydra" / "config.yaml").write_text(f"lr: 1e-3\nseed: {seed}\n")
        if steps:
            rows = "".join(f"{step},{seed + 20 / step}\n" for step in range(1, steps + 1))
            (job / "csv" / "version_0").mkdir(parents=True)
            (job / "csv" / "version_0" / "metrics.csv").write_text(f"step,train_loss\n{rows}")
            (job / "train.log").write_text(f"[INFO] - Starting training!\n{printed}")
    found = runs(tmp_path, "--json")
    (group,) = found["groups"]
    assert (group["config"], group["mean"], len(found["runs"])) == ({"lr": 0.001}, 1.5, 4)
    assert "left out: 1 stopped short, 1 failed" in runs(tmp_path)
    assert runs.errors.count("not ranked") == 1 and "4 has settings and no log" in runs.errors


def test_many_runs_are_read_alike_on_all_cores(tmp_path):
    for n in range(40):
        log(tmp_path / str(n), n * n % 41, steps=2, lr=n // 4, seed=n % 4)
    command = [sys.executable, "-m", "truetally", "runs", tmp_path, "--json"]
    found = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    assert [run["best"] for run in found["runs"]] == sorted(n * n % 41 for n in range(40))
    assert [len(group["runs"]) for group in found["groups"]] == [4] * 10


def test_a_real_export_of_eight_runs(runs, shared_data):
    file = shared_data / "logs" / "wandb-eight-runs.csv"
    rows = list(csv.DictReader(file.read_text().splitlines()))
    columns = [name for name in rows[0] if name.endswith("train/loss")]
    lowest = sorted(min(float(row[name]) for row in rows if row[name]) for name in columns)
    found = runs(file, "--json")
    assert [run["best"] for run in found["runs"]] == lowest and len(lowest) == 8
    assert {group["verdict"] for group in found["groups"]} == {"unknown"}

"""Other tools' settings, from the files that their own code writes beside a log."""

import argparse
import os
from pathlib import Path

import pytest
import torch

import truetally as tt

ROWS = "step,train_loss\n1,2.5\n2,2.0\n3,1.5\n"


def test_lightnings_hparams_with_pythons_objects_in_them(tmp_path):
    loggers = pytest.importorskip("lightning.pytorch.loggers")
    logger = loggers.CSVLogger(tmp_path)
    objects = {"net": torch.nn.Linear(2, 2), "data": Path("a/b"), "act": torch.nn.GELU}
    args = argparse.Namespace(lr=1e-5, hf_token="abc123")
    logger.log_hyperparams({"betas": (0.9, 0.99), "args": args, **objects})
    logger.log_metrics({"train_loss": 2.5}, step=1)
    logger.save()
    assert tt.read(tmp_path).config == {
        "betas": [0.9, 0.99],
        "args.class": "argparse.Namespace",
        "args.lr": 1e-5,
        "args.hf_token": "***",
        "net": "torch.nn.modules.linear.Linear",
        "data": "a/b",
        "act": "torch.nn.modules.activation.GELU",
    }


def test_the_trainers_pickled_arguments(tmp_path):
    transformers = pytest.importorskip("transformers")
    given = {"learning_rate": 3e-4, "lr_scheduler_type": "cosine", "seed": 7}
    arguments = transformers.TrainingArguments(tmp_path, hub_token="abc123", use_cpu=True, **given)
    (checkpoint := tmp_path / "checkpoint-3").mkdir()
    state = transformers.TrainerState(log_history=[{"step": 3, "loss": 2.5, "epoch": 1.0}])
    state.save_to_json(checkpoint / "trainer_state.json")
    torch.save(arguments, checkpoint / "training_args.bin")
    transformers.GPT2Config(n_layer=3).save_pretrained(checkpoint)
    expected = given | {"hub_token": "***", "n_layer": 3, "output_dir": str(tmp_path)}
    config = tt.read(tmp_path).config
    assert {name: config[name] for name in expected} == expected


def test_no_file_of_settings_runs_code(tmp_path):
    class Call:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    (tmp_path / "metrics.csv").write_text(ROWS)
    torch.save({"lr": 1, "call": Call()}, tmp_path / "training_args.bin")
    assert tt.read(tmp_path).config["lr"] == 1
    (tmp_path / "hparams.yaml").write_text(f"x: !!python/object/apply:os.mkdir [{tmp_path}/made]")
    assert tt.read(tmp_path).config == {"x": "os.mkdir"} and not (tmp_path / "made").exists()


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("args.yaml", "password: [hunter2"),
        ("args.yaml", "lr: !!float hunter2"),
        ("args.yaml", "- hunter2"),
        ("args.json", "{"),
        ("training_args.bin", "hunter2"),
    ],
)
def test_damaged_settings_cost_only_a_warning_that_quotes_nothing(tmp_path, name, text):
    (tmp_path / "metrics.csv").write_text(ROWS)
    (tmp_path / name).write_text(text)
    with pytest.warns(tt.TallyWarning, match=f"settings in .*{name} are left out") as caught:
        run = tt.read(tmp_path)
    assert (len(run), run.config) == (3, {}) and "hunter2" not in str(caught[0].message)


def test_settings_beside_several_logs_belong_to_none(tmp_path):
    (tmp_path / "config.yaml").write_text("lr: 1e-3")
    (tmp_path / "a.csv").write_text(ROWS)
    assert tt.read(tmp_path / "a.csv").config == {"lr": 0.001}
    (tmp_path / "b.csv").write_text(ROWS)
    assert tt.read(tmp_path / "a.csv").config == {}

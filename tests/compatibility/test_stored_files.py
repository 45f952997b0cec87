"""Files of the first formats load, whole, for ever. Never regenerate them.

The Tally in them took windows k = 1, 9 (superseded by a resume) and 2, and was saved with k = 3
still open. Each has a discarded step and a real one, 2 s of training and 1 s of validation, a loss
of 4k over k + 1 labels, and one metric of every other kind.
"""

import math
import pickle
import shutil
from pathlib import Path

import pytest
import torch

import truetally as tt
from truetally.cli import main

FORMAT_1 = Path(__file__).with_name("format1")


def assert_whole(report, windows):
    ks, n = sum(windows), len(windows)
    assert math.isnan(report["mean"]) and isinstance(report["none"], tt.Undefined)
    expected = {
        "loss": 4 * ks / (ks + n),
        "mean/finite": ks / n,
        "min": -windows[-1],
        "max": math.inf,
        "lr": windows[-1] / 2,
        "tokens/per_s": 100 * ks / (2 * n),
        "flops/mfu": 10 * ks / (20 * 2 * n),
        "norm": 5,
        "lengths/count": 3 * n,
        "lengths/p99": 100,
        "forward": 2,
        "steps": 2 * n,
        "steps/discarded/overflow": n,
        "tensor/underflows": 2 * n,
        "valid/bleu": 72.3127,
        "valid/ter": 12.5,
        "valid/wer": 12.5,
        "valid/cer": 100 / 14,
        "valid/chrf": tt.text.chrf(["a b c d", "e f g x"], ["a b c d", "e f g h"]).score,
        "wall_share/valid": 1 / 3,
    }
    assert {key: report[key] for key in expected} == pytest.approx(expected, rel=1e-6)
    assert report["sum"] == ks * 2**70


def test_the_run_log():
    run = tt.read(FORMAT_1)
    assert [report.step for report in run] == [10, 20] and run[0]["double"] == 4
    assert_whole(run[1], [2])
    assert_whole(run.total(), [1, 2])


def test_the_state_dicts(tmp_path):
    saved = torch.load(FORMAT_1 / "state_dicts.pt", weights_only=True)
    shutil.copy(FORMAT_1 / "tally.jsonl", tmp_path)
    tally, best = tt.Tally(tmp_path, sinks=[], clock=lambda: 0.0), tt.Best("loss")
    tally.load_state_dict(saved["tally"])
    assert_whole(tally.flush(30), [3])
    for total in (tally.total(), tally.total("epoch"), tt.read(tmp_path).total()):
        assert_whole(total, [1, 2, 3])

    best.load_state_dict(saved["best"])
    assert (best.value, best.step) == (8 / 3, 20)

    weights, averager = torch.full((2,), 2.0), tt.bmuf.BlockMomentumAverager(1, 0)
    averager.load_state_dict(saved["averager"])
    averager.average_parameters([weights])
    assert (averager.step, weights.tolist()) == (2, [2.875, 2.875])


def test_a_recipes_checkpoint(tmp_path, capsys):
    shutil.copy(FORMAT_1 / "checkpoint_last.pt", tmp_path)
    flags = (
        "--encoder-embed-dim 8 --encoder-ffn-embed-dim 8 --encoder-layers 1 --vocab-size 60 --cpu"
    )
    command = ["train", "mlm", str(FORMAT_1 / "corpus.txt"), *flags.split(), "--max-update", "3"]
    assert main([*command, "--save-dir", str(tmp_path)]) == 0
    assert "after update 2" in capsys.readouterr().out
    tally = tt.Tally(sinks=[])
    tally.load_state_dict(torch.load(tmp_path / "checkpoint_last.pt", weights_only=True)["tally"])
    assert tally.total()["steps"] == 3


def test_a_hook_in_a_model_that_was_pickled_whole_loads_and_does_nothing():
    model = torch.nn.Identity()
    model.register_forward_hook(pickle.loads(b"ctruetally.guarding.hooks\nHook\n(tR."))
    assert model(3) == 3 and b"truetally" not in pickle.dumps(model)

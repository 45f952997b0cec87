import argparse
import collections
import io
import sys
import types

import numpy as np
import pytest
import torch

import truetally as tt
from truetally.integrations.fairseq import metrics


def average(val, total, count, digits=None):
    return {"val": val, "sum": total, "count": count, "round": digits}


def saved_by_fairseq():
    """fairseq's meters hold whatever was logged to them: tensors, arrays and NumPy's scalars."""
    train = [
        (10, "loss", "AverageMeter", average(torch.tensor(3.0), torch.tensor(4.0), np.int64(1), 3)),
        (10, "_counts", "AverageMeter", average(np.array([1, 0]), np.array([7, 3]), 2)),
        (10, "words", "SumMeter", {"sum": torch.tensor(10), "round": None}),
        (90, "wps", "TimeMeter", {"init": 1e6, "n": torch.tensor(5e6), "round": 1}),
        (300, "lr", "AverageMeter", average(0.001, 0, 0)),
        (800, "train_wall", "StopwatchMeter", {"sum": 227.4, "n": 0.0, "round": 0}),
    ]
    return collections.OrderedDict(default=train, train=train)


@pytest.fixture(autouse=True)
def fresh():
    metrics.reset()


@pytest.mark.parametrize("zipped", [True, False])
def test_a_checkpoint_loads_without_the_classes_that_it_names(tmp_path, monkeypatch, zipped):
    with monkeypatch.context() as patch:
        module = types.ModuleType("their_config")
        module.Config = type("Config", (dict,), {"__module__": "their_config"})
        patch.setitem(sys.modules, "their_config", module)
        checkpoint = {
            "args": argparse.Namespace(arch="transformer", seen={1, 2}),
            "cfg": module.Config(cache=collections.defaultdict(dict, a={}), dtype=torch.float16),
            "model": torch.nn.Linear(2, 2).bfloat16().state_dict(),
            "extra_state": {"metrics": saved_by_fairseq()},
        }
        torch.save(checkpoint, tmp_path / "last.pt", _use_new_zipfile_serialization=zipped)
    metrics.load_checkpoint(tmp_path / "last.pt")
    metrics.log_scalar("loss", 2.0, 3)
    metrics.log_scalar("_counts", np.array([1, 1]))
    expected = {"loss": 2.5, "words": 10, "wps": 5.0, "lr": 0.001, "train_wall": 227}
    assert metrics.get_smoothed_values("default") == expected
    assert metrics.get_smoothed_values("train") == expected | {"loss": 4.0}
    assert metrics.get_meter("default", "_counts").sum.tolist() == [8, 4]


def test_reading_a_checkpoint_calls_none_of_its_functions(tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return (tmp_path / "made").mkdir, ()

    torch.save({"cfg": MakesAFolder(), "extra_state": {"metrics": {}}}, tmp_path / "last.pt")
    metrics.load_checkpoint(tmp_path / "last.pt")
    assert not (tmp_path / "made").exists()


def test_the_saved_shape_is_fairseqs_and_needs_no_pickled_class():
    theirs = saved_by_fairseq()["train"]
    del theirs[1]  # a NumPy array is a pickled class
    metrics.load_state_dict({"default": theirs})
    metrics.log_derived("ppl", lambda _: 1.0)
    torch.save(metrics.state_dict(), file := io.BytesIO())
    ours = torch.load(io.BytesIO(file.getvalue()), weights_only=True)["default"]
    assert [(*row[:3], list(row[3])) for row in ours] == [
        (*row[:3], list(row[3])) for row in theirs
    ]
    assert ours[0][3] == average(3.0, 4.0, 1, 3)


def test_bad_input_names_its_cause_and_changes_nothing(tmp_path):
    metrics.log_scalar("loss", 1.0)
    torch.save({"model": {}}, tmp_path / "weights.pt")
    (tmp_path / "cut.pt").write_bytes((tmp_path / "weights.pt").read_bytes()[:200])
    (tmp_path / "text.pt").write_text("version https://git-lfs")
    (tmp_path / "empty.pt").touch()
    causes = {"weights": "holds no metrics", "absent": "No such file"}
    for name in ("weights", "absent", "cut", "text", "empty"):
        with pytest.raises(tt.InputError, match=causes.get(name, "not a checkpoint")):
            metrics.load_checkpoint(tmp_path / f"{name}.pt")
    damaged = saved_by_fairseq() | {"valid": [(10, "loss", "AverageMeter", {})]}
    for saved in (damaged, {"extra_state": {"metrics": {}}}, None):
        with pytest.raises(tt.InputError, match="extra_state"):
            metrics.load_state_dict(saved)
    assert metrics.get_smoothed_values("default") == {"loss": 1.0}
    assert metrics.get_meters("train") is None

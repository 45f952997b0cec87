"""Misuse raises at the call that made it, says what to do, and spoils nothing."""

import numpy as np
import pytest
import torch
from devices import on_cuda

import truetally as tt


@pytest.mark.parametrize(
    ("misuse", "error", "message"),
    [
        (lambda t: t.mean("x", "1.5"), TypeError, "must be a number, array or tensor, not str"),
        (lambda t: t.sum("x", None), TypeError, "not NoneType"),
        (lambda t: t.sum("x", ["a"]), TypeError, "real numbers"),
        (lambda t: t.mean("x", 1j), TypeError, "not complex"),
        (lambda t: t.mean("x", torch.tensor(1j)), TypeError, "not complex"),
        (lambda t: t.mean("x", torch.tensor([1j])), TypeError, "must be real"),
        (lambda t: t.mean("x", np.ma.masked_equal([1, 2], 2)), TypeError, "masked array"),
        (lambda t: t.mean("x"), TypeError, "either a value or total="),
        (lambda t: t.mean("x", 1, total=1), TypeError, "either a value or total="),
        (lambda t: t.mean("x", 1.0, -1), ValueError, "negative"),
        (lambda t: t.mean("x", on_cuda(1.0), -1), ValueError, "negative"),
        (lambda t: t.mean("x", [1, 2], [1, -1], mask=[1, 1]), ValueError, "negative"),
        (lambda t: t.loss("x", 1.0), TypeError, "needs weight="),
        (lambda t: t.loss("x", torch.tensor(1.0)), TypeError, "needs weight="),
        (lambda t: t.mean("x", np.ones(3), np.ones((3, 1))), ValueError, r"shape \(3, 1\)"),
        (lambda t: t.mean("x", np.ones(3), mask=np.ones(2)), ValueError, "mask of shape"),
        (lambda t: t.mean("x", total=np.ones(3), weight=3), ValueError, "sum them first"),
        (lambda t: t.last("x", [1, 2]), ValueError, "one number"),
        (lambda t: t.sum("x", [1], by=[0]), TypeError, "go together"),
        (lambda t: t.sum("x", [1], by=[0.0], labels=["a"]), TypeError, "integer group ids"),
        (lambda t: t.sum("x", [1], by=[1], labels=["a"]), ValueError, "outside 0 to 0"),
        (lambda t: t.sum("x", [1], by=[1], labels=["a", "a"]), ValueError, "must differ"),
        (lambda t: t.sum("x", 1, replicated="tp"), ValueError, "needs a mesh"),
        (lambda t: t.mean(1.5, "x"), TypeError, "name is a string"),
        (lambda t: t.add("x", 1.0), TypeError, "expected a State"),
        (lambda t: t.derive("x", 1.0), TypeError, "function of the report"),
        (lambda t: t.mean("kept", 1.0), TypeError, r"already recorded with sum\(\)"),
        (lambda t: t.derive("kept", len), TypeError, "another name"),
        (lambda t: t.flops(1, peak=0), ValueError, "above 0"),
        (lambda t: t.flush(1.5), TypeError, "takes an integer"),
        (lambda t: t.total("epoch"), KeyError, r"reset\(\) starts one"),
    ],
)
def test_misuse_raises_and_leaves_the_window_as_it_was(tally, misuse, error, message):
    tally.sum("kept", 1)
    with pytest.raises(error, match=message):
        misuse(tally)
    assert tally.flush(1).to_dict() == {"kept": 1}


def test_a_name_keeps_its_kind_and_settings_from_window_to_window(tally):
    tally.sum("x", 1)
    tally.add("bleu", tt.text.bleu(["a"], ["a"]))
    tally.flush(1)
    with pytest.raises(TypeError, match="already recorded"):
        tally.max("x", 1)
    with pytest.raises(ValueError, match="tokenize='13a' and tokenize='none'"):
        tally.add("bleu", tt.text.bleu(["a"], ["a"], tokenize="none"))


@pytest.mark.parametrize("repeats", [1, 600])
def test_a_negative_weight_on_a_device_is_undefined_at_the_flush(tally, repeats):
    for _ in range(repeats):
        tally.mean("x", 1.0, weight=on_cuda(-1))
    tally.mean("y", 1.0)
    with pytest.warns(tt.TallyWarning, match="'x' is undefined: a weight is negative"):
        report = tally.flush(1)
    assert "negative" in report["x"].reason and report["y"] == 1.0


def test_a_stray_group_id_on_a_device_spoils_only_the_groups(tally):
    tally.sum("x", on_cuda([1, 2]), by=on_cuda([0, 5]), labels=["a"])
    with pytest.warns(tt.TallyWarning, match="outside 0 to 0"):
        report = tally.flush(1)
    assert report["x"] == 3 and isinstance(report["x/a"], tt.Undefined)


def test_a_metric_hides_a_reading_with_one_warning(tally):
    def record():
        tally.sum("loss/ppl", 7)
        tally.loss("loss", 1.0, weight=1)
        return tally.flush(1)["loss/ppl"]

    with pytest.warns(tt.TallyWarning, match="'loss/ppl' hides"):
        assert record() == 7
    assert record() == 7


@pytest.mark.parametrize(
    "options",
    [
        {"group": object(), "distributed": False},
        {"group": object(), "mesh": object()},
        {"replicated_dims": ("tp",)},
        {"timeout": 0},
    ],
)
def test_conflicting_options_are_refused(options):
    with pytest.raises(ValueError):
        tt.Tally(**options)


def test_an_unwritable_folder_is_refused_before_any_work(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(tt.InputError, match="cannot write the run log"):
        tt.Tally(tmp_path / "file" / "run")


def test_a_closed_tally_does_not_swallow_observations(tally):
    tally.sum("x", 1)
    tally.close()
    with pytest.raises(RuntimeError, match="closed"):
        tally.sum("x", 1)
    assert tally.total()["x"] == 1

import io
import math

import pytest
import torch

import truetally as tt


def wins(best, values, start=0):
    reports = (tt.Report(values={"loss": v}, step=s) for s, v in enumerate(values, start))
    return [best.update(report) for report in reports]


def test_the_best_survives_a_restart():
    best, restarted, file = tt.Best("loss"), tt.Best("loss"), io.BytesIO()
    wins(best, [0.3, 0.5])
    torch.save(best.state_dict(), file)
    restarted.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    assert wins(restarted, [0.4], start=2) == [False]
    assert (restarted.value, restarted.step) == (0.3, 0)


def test_nan_and_undefined_never_win():
    best = tt.Best("loss")
    assert isinstance(best.value, tt.Undefined) and best.step is None
    assert wins(best, [math.nan, 0.5, 0.4, math.nan, tt.Undefined(), 0.4]) == [0, 1, 1, 0, 0, 0]
    assert best.value == 0.4
    assert wins(tt.Best("loss", "max"), [math.nan, -2, -1, -3]) == [0, 1, 1, 0]


def test_an_absent_key_warns_once_with_the_keys_that_there_are():
    best = tt.Best("valid/loss")
    with pytest.warns(tt.TallyWarning, match="has only: loss"):
        assert wins(best, [1.0]) == [False]
    assert wins(best, [1.0]) == [False]


def test_the_best_of_another_key_is_no_yardstick():
    saved, best = tt.Best("loss", "max"), tt.Best("loss")
    wins(saved, [0.1])
    with pytest.warns(tt.TallyWarning, match="the max of 'loss'"):
        best.load_state_dict(saved.state_dict())
    assert wins(best, [5.0]) == [True]

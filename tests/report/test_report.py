import copy
import json
import math
import pickle

import pytest

import truetally as tt
from truetally.states import Elapsed, Last, Loss, Mean, Sum


@pytest.mark.parametrize("spec", ["", ".3f", ".1%", ",d", "+.2e", "s", "#x"])
def test_undefined_prints_under_any_format(spec):
    assert format(tt.Undefined("why"), spec) == "n/a"


@pytest.mark.parametrize(
    ("spec", "text"),
    [("6.3f", "   n/a"), ("<5", "n/a  "), ("*^7,d", "**n/a**"), ("+06.1f", "   n/a")],
)
def test_undefined_keeps_a_column_aligned(spec, text):
    assert format(tt.Undefined("why"), spec) == text


def test_undefined_is_a_nan_that_survives_copying():
    value = tt.Undefined("why")
    assert math.isnan(value) and not value < 1 and not value > 1 and str(value) == "n/a"
    assert pickle.loads(pickle.dumps(value)).reason == copy.deepcopy(value).reason == "why"


def test_an_absent_key_suggests_near_ones_and_otherwise_acts_as_in_a_dict():
    report = tt.Report({"valid/perplexed/bleu": Sum(1), "loss": Mean(1, 1)})
    assert "'loss'" in report["Loss"].reason and "'valid/perplexed/bleu'" in report["bleu"].reason
    assert "Loss" not in report and report.get("Loss") is None and report.get("Loss", 0) == 0
    assert ("Loss", 1) not in report.items()


def test_to_dict_is_builtins():
    values = tt.Report({"a": Loss(), "b": Sum(2)}).to_dict()
    assert json.loads(json.dumps(values)) == {
        "a": None,
        "a/weight": 0,
        "a/ppl": None,
        "a/bits": None,
        "b": 2,
    }


def test_reports_are_equal_when_their_states_are():
    def report(value, **options):
        return tt.Report({"x": Last.of([float(value)])}, **options)

    assert report("nan") == report("nan", step=3, elapsed=Elapsed(2.0)) != report(1)
    assert pickle.loads(pickle.dumps(report("nan"))) == report("nan")


def test_a_report_is_immutable():
    report = tt.Report({"x": Sum(1)})
    for target in (report, report.states):
        with pytest.raises(TypeError):
            target["x"] = 2
    with pytest.raises(AttributeError):
        report.step = 2
    with pytest.raises(AttributeError):
        report.states["x"].total = 2


def test_windows_with_two_kinds_under_one_name_lose_only_that_key():
    merged = tt.Report({"x": Sum(1), "y": Sum(1)}).then(tt.Report({"x": Mean(1, 1), "y": Sum(1)}))
    assert "Sum with Mean" in merged["x"].reason and merged["y"] == 2

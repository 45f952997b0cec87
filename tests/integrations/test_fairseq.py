import copy
import gc
import math
import sys
import time
import weakref
from fractions import Fraction

import numpy as np
import pytest
import sacrebleu
import torch
from devices import Clock, on_cpu, on_cuda, transfers, waiting

import truetally as tt
from truetally.integrations.fairseq import meters, metrics

anywhere = pytest.mark.parametrize("tensor", [on_cpu, on_cuda])


@pytest.fixture(autouse=True)
def fresh():
    metrics.reset()


@pytest.fixture
def clock(monkeypatch):
    monkeypatch.setattr(time, "perf_counter", clock := Clock())
    return clock


def values(name="default"):
    with waiting():
        return dict(metrics.get_smoothed_values(name))


@anywhere
def test_narrow_dtypes_neither_stall_nor_overflow(tensor):
    for _ in range(1000):
        metrics.log_scalar("bf16", tensor(3.0, torch.bfloat16))
        metrics.log_scalar("fp16", tensor(5.0, torch.float16), 40_000)
        metrics.log_scalar_sum("int32", tensor(2_000_000_000, torch.int32))
    assert values() == {"bf16": 3.0, "fp16": 5.0, "int32": 2_000_000_000_000}
    assert type(values()["int32"]) is int


@pytest.mark.parametrize("tensor", [lambda x, _: x, on_cpu, on_cuda])
def test_a_long_mean_equals_exact_arithmetic(tensor):
    random = np.random.default_rng(0)
    pairs = list(zip(random.lognormal(0, 5, 1500).tolist(), range(1500), strict=True))
    for value, weight in pairs:
        metrics.log_scalar("x", tensor(value, torch.float64), tensor(weight, torch.int64))
    exact = sum(Fraction(v) * w for v, w in pairs) / sum(w for _, w in pairs)
    assert values()["x"] == pytest.approx(float(exact), rel=1e-14)


def test_logging_never_reads_a_device():
    before = transfers()
    with metrics.aggregate("train"):
        for _ in range(600):
            metrics.log_scalar("loss", on_cuda(2.0), on_cuda(3))
            metrics.log_scalar("_counts", on_cuda([1, 2]))
            metrics.log_speed("wps", on_cuda(3))
    assert transfers() == before
    with waiting():
        assert metrics.get_meter("train", "_counts").sum.tolist() == [600, 1200]


@anywhere
def test_a_value_is_copied_and_its_graph_freed(tensor):
    value, array = tensor(2.0), tensor([1.0, 2.0], torch.float64)
    metrics.log_scalar("x", value)
    metrics.log_scalar("array", array)
    value += 1
    array += 1
    leaf = tensor(1.0).requires_grad_()
    metrics.log_scalar("loss", leaf * leaf)
    leaf = weakref.ref(leaf)
    gc.collect()
    assert leaf() is None and values()["x"] == 2.0
    with waiting():
        assert metrics.get_meter("default", "array").val.tolist() == [1.0, 2.0]


@anywhere
def test_weight_zero_shows_the_latest_value_and_spoils_no_mean(tensor):
    for rate in (0.5, 0.25):
        metrics.log_scalar("lr", tensor(rate), weight=0)
    metrics.log_scalar("loss", 2.0, 3)
    metrics.log_scalar("loss", tensor(math.nan), tensor(0))
    metrics.log_scalar("loss", None)
    metrics.log_scalar("diverged", tensor(math.inf), round=3)
    metrics.log_scalar("diverged", tensor(1.0))
    assert values() == {"lr": 0.25, "loss": 2.0, "diverged": math.inf}


def test_values_reach_every_active_aggregator_once():
    @metrics.aggregate("train")
    def step(loss):
        metrics.log_scalar_sum("n", loss)

    step(1)
    with metrics.aggregate("train"), metrics.aggregate() as inner:
        step(2)
        with metrics.aggregate("valid", new_root=True) as valid:
            metrics.log_scalar_sum("n", 4)
            assert metrics.get_active_aggregators() == [valid]
        metrics.log_scalar_sum("n", 8)
    metrics.log_scalar_sum("n", 16)
    assert [values(name)["n"] for name in ("default", "train", "valid")] == [27, 11, 4]
    assert inner.get_smoothed_value("n") == 10
    assert list(metrics.state_dict()) == ["default", "train", "valid"]


@pytest.mark.parametrize("new_root", [False, True])
def test_an_exception_leaves_the_stack_as_it_was(new_root):
    with metrics.aggregate("train"):
        with pytest.raises(MemoryError), metrics.aggregate("valid", new_root):
            raise MemoryError
        metrics.log_scalar("loss", 1.0)
    assert values("valid") == {} and values("train") == values() == {"loss": 1.0}


def test_active_aggregators_go_on_from_what_was_loaded():
    with metrics.aggregate("train") as train:
        metrics.log_scalar("loss", 4.0, 1)
        metrics.log_derived("twice", lambda m: 2 * m["loss"].avg)
        saved = metrics.state_dict()
        metrics.log_scalar("loss", 99.0, 1)
        metrics.load_state_dict(saved)
        metrics.log_scalar("loss", 2.0, 3)
    assert values() == values("train") == train.get_smoothed_values() == {"loss": 2.5, "twice": 5}


def test_keys_sort_by_priority_then_by_first_use():
    metrics.log_start_time("wall", priority=800)
    metrics.log_derived("ppl", lambda _: 1)
    for key in ("z", "_hidden", "a"):
        metrics.log_scalar(key, 1 / 3, round=2)
    assert list(values()) == ["z", "a", "ppl", "wall"] and values()["a"] == 0.33
    assert metrics.get_smoothed_value("default", "_hidden") == 0.33
    assert list(copy.deepcopy(metrics.get_meters("default"))) == [
        "z",
        "_hidden",
        "a",
        "ppl",
        "wall",
    ]


def test_absent_things_are_none_or_key_errors():
    assert metrics.get_meter("default", "x") is metrics.get_meters("train") is None
    metrics.reset_meter("train", "x")
    metrics.reset_meters("train")
    with pytest.raises(KeyError):
        metrics.get_smoothed_values("train")


def test_what_has_no_value_is_undefined_and_never_raises(clock):
    metrics.log_scalar("loss", 2.0, round=3)
    metrics.log_scalar_sum("_tokens", 5)
    metrics.log_speed("wps", 10, round=1)
    metrics.log_derived("ppl", lambda m: round(2 ** m["loss"].avg, 2))
    metrics.log_derived("per_token", lambda m: 1 / m["_tokens"].sum)
    metrics.reset_meters("default")
    metrics.log_speed("wps", 10)
    assert [f"{value:g}" for value in values().values()] == ["n/a"] * 4
    assert values()["wps"].reason == "no time has passed" and "'loss'" in values()["ppl"].reason
    metrics.log_scalar("loss", math.nan)
    assert f"{values()['ppl']}" == "nan"


def test_a_faulty_derived_function_is_told_once():
    metrics.log_derived("ppl", lambda m: m["typo"].avg)
    with pytest.warns(tt.TallyWarning, match="deriving 'ppl' raised KeyError"):
        values()
    assert isinstance(values()["ppl"], tt.Undefined)


def test_speeds_and_stopwatches(clock):
    def synchronize():
        clock.now += 1

    with metrics.aggregate("train"):
        metrics.log_start_time("wall")
        metrics.log_speed("wps", 999)
        for _ in range(2):
            metrics.log_start_time("train_wall")
            metrics.log_start_time("per_sentence")
            clock.now += 2
            metrics.log_stop_time("per_sentence", weight=4)
            metrics.log_stop_time("train_wall", prehook=synchronize)
            metrics.log_speed("wps", 30)
    expected = {"wps": 10, "wall": 6, "train_wall": 6, "per_sentence": 0.5}
    assert values() == values("train") == expected


@anywhere
def test_bleu_from_logged_counts_is_corpus_bleu(tensor):
    pairs = [("a b c d", "a b c d"), ("e f g x", "e f g h")]
    for hypothesis, reference in pairs:
        part = sacrebleu.corpus_bleu([hypothesis], [[reference]])
        metrics.log_scalar("_counts", np.array(part.counts))
        metrics.log_scalar("_totals", np.array(part.totals))
        metrics.log_scalar("_sys", tensor(part.sys_len))
        metrics.log_scalar("_ref", tensor(part.ref_len))
    keys = ("_counts", "_totals", "_sys", "_ref")
    metrics.log_derived(
        "bleu", lambda m: sacrebleu.BLEU.compute_bleu(*(m[k].sum for k in keys)).score
    )
    assert values() == {"bleu": pytest.approx(72.3127, abs=1e-4)}
    with waiting():
        assert repr(metrics.get_meter("default", "_sys").sum) == "8"


def test_misuse_raises_at_the_call_and_harms_nothing():
    metrics.log_scalar("x", np.ones(2))
    metrics.log_scalar_sum("n", 1)
    for error, call in [
        (TypeError, lambda: metrics.log_scalar("x", "1.0")),
        (TypeError, lambda: metrics.log_scalar("n", 1.0)),
        (ValueError, lambda: metrics.log_scalar("x", np.ones(3))),
        (ValueError, lambda: metrics.log_scalar("x", 1.0, np.ones(2))),
        (ValueError, lambda: metrics.aggregate("default").__enter__()),
    ]:
        with pytest.raises(error):
            call()
    assert values()["x"].tolist() == [1, 1] and values()["n"] == 1


class Longest(meters.Meter):
    def __init__(self, floor):
        self.longest = floor

    def update(self, text):
        self.longest = max(self.longest, len(text))

    def state_dict(self):
        return {"longest": self.longest}

    def load_state_dict(self, state_dict):
        self.longest = state_dict["longest"]

    smoothed_value = property(lambda self: self.longest)


def test_a_custom_meter_survives_restarts():
    metrics.log_custom(lambda: Longest(0), "longest", "abcde")
    for _ in range(2):
        saved = metrics.state_dict()
        metrics.reset()
        metrics.load_state_dict(saved)
    metrics.log_custom(lambda: Longest(0), "longest", text="abc")
    assert values() == {"longest": 5}


def test_a_report_takes_the_figures_to_any_sink():
    metrics.log_scalar("loss", 2.0)
    metrics.log_scalar("array", torch.ones(2))
    metrics.log_derived("text", lambda _: "words")
    report = metrics.get_report("default", step=3)
    assert (report.step, report.to_dict()) == (3, {"loss": 2.0})


def test_tensors_are_joined_across_a_checkpoint_for_a_derived_figure():
    metrics.reset()
    rows = torch.arange(6.0).view(2, 3).requires_grad_()
    metrics.log_concat_tensor("_scores", rows[:, :1], dim=1)
    metrics.log_concat_tensor("_scores", rows[:, 1:2], dim=1)
    saved = metrics.state_dict()
    assert saved["default"][0][:3] == (10, "_scores", "ConcatTensorMeter")
    metrics.reset()
    metrics.load_state_dict(saved)
    metrics.log_concat_tensor("_scores", rows[:, 2:], dim=1)
    metrics.log_derived("top", lambda meters: meters["_scores"].tensor.max().item())

    joined = metrics.get_meter("default", "_scores").tensor
    assert torch.equal(joined, rows) and not joined.requires_grad
    assert metrics.get_smoothed_values("default") == {"top": 5}
    metrics.reset_meters("default")
    assert metrics.get_meter("default", "_scores").tensor is None


def test_the_xla_report_is_silent_without_xla(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "torch_xla", None)
    metrics.xla_metrics_report()
    assert capsys.readouterr().out == ""

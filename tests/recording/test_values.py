"""One rank: each call gives the direct calculation, on the host's path and the devices'."""

import gc
import math
import weakref
from fractions import Fraction

import numpy as np
import pytest
import torch

import truetally as tt

NAN, INF = math.nan, math.inf


def test_micro_batches_are_weighted_by_their_tokens(tally, tensor):
    tally.loss("loss", total=tensor(4.0), weight=1)
    tally.loss("loss", tensor(2.0), weight=tensor(3))
    assert tally.flush(1).to_dict() == {
        "loss": 2.5,
        "loss/weight": 4,
        "loss/ppl": math.exp(2.5),
        "loss/bits": 2.5 / math.log(2),
    }


@pytest.mark.parametrize("batch_size", [1, 2, 3])
def test_evaluation_loss_does_not_depend_on_the_batch_size(tally, tensor, batch_size):
    losses = tensor([[4.0, NAN, NAN], [2.0, 2.0, 2.0], [1.0, 1.0, INF]])
    mask = tensor([[1, 0, 0], [1, 1, 1], [1, 1, 0]])
    for rows, kept in zip(losses.split(batch_size), mask.split(batch_size), strict=True):
        tally.loss("loss", rows, mask=kept)
    report = tally.flush(1)
    assert (report["loss"], report["loss/weight"]) == (2.0, 6)
    assert type(report["loss/weight"]) is int
    assert "loss/nonfinite" not in report


def test_evaluation_is_not_divided_by_the_accumulation_factor(tally):
    for _ in range(4):
        tally.loss("loss", 1.0, weight=5)
    with tally.phase("valid"):
        tally.loss("loss", 2.0, weight=5)
    assert tally.flush(1)["valid/loss"] == 2.0


def test_a_nan_loss_stays_visible_and_is_counted(tally, tensor):
    for loss in (2.0, NAN, 4.0):
        tally.loss("loss", tensor(loss), weight=1)
    report = tally.flush(1)
    assert math.isnan(report["loss"]) and not isinstance(report["loss"], tt.Undefined)
    assert (report["loss/nonfinite"], report["loss/finite"], report["loss/weight"]) == (1, 3.0, 3)


@pytest.mark.parametrize(
    ("call", "values", "value", "finite"),
    [
        ("mean", [1.0, INF, 3.0], INF, 2.0),
        ("mean", [-INF, INF, 3.0], NAN, 3.0),
        ("sum", [1.0, -INF, 3.0], -INF, 4.0),
        ("min", [NAN, 1.0, 3.0], NAN, 1.0),
        ("min", [1.0, INF, 3.0], 1.0, 1.0),
        ("max", [1.0, NAN, 3.0], NAN, 3.0),
        ("max", [1.0, 3.0, NAN], NAN, 3.0),
    ],
)
@pytest.mark.parametrize("together", [False, True])
def test_non_finite_values_follow_ieee(tally, tensor, call, values, value, finite, together):
    for observation in [values] if together else values:
        getattr(tally, call)("x", tensor(observation))
    report = tally.flush(1)
    assert report["x"] == pytest.approx(value, nan_ok=True)
    assert report["x/finite"] == finite
    assert report["x/nonfinite"] == sum(not math.isfinite(v) for v in values)


def test_a_batch_whose_labels_are_all_ignored_has_no_loss(tally, tensor):
    labels = torch.full((3,), -100)
    loss = torch.nn.functional.cross_entropy(torch.zeros(3, 5), labels)
    tally.loss("loss", tensor(loss), weight=tensor((labels != -100).sum()))
    report = tally.flush(1)
    assert isinstance(report["loss"], tt.Undefined) and isinstance(report["loss/ppl"], tt.Undefined)
    assert "loss/nonfinite" not in report


def test_a_summary_needs_no_optimizer_step(tally):
    assert isinstance(tally.total()["loss"], tt.Undefined)
    tally.loss("loss", total=6, weight=3)
    tally.flush(0)
    assert tally.total()["loss"] == 2.0


def test_empty_arrays_get_an_answer(tally, tensor):
    for call in ("mean", "min", "max", "sum", "distribution"):
        getattr(tally, call)(call, tensor([]))
    report = tally.flush(1)
    assert report["sum"] == 0
    for call in ("mean", "min", "max", "distribution"):
        assert isinstance(report[call], tt.Undefined)


def test_narrow_floats_are_widened_before_they_are_added(tally, tensor):
    for _ in range(1000):
        tally.sum("ones", tensor(1.0, torch.bfloat16))
    tally.loss("loss", tensor(5.0, torch.float16), weight=40_000)
    tally.sum("array", tensor([60_000.0] * 4, torch.float16))
    tally.sum("fp8", tensor([448.0] * 4).to(torch.float8_e4m3fn))
    tally.sum("float32", tensor(16_777_216.0))
    tally.sum("float32", tensor(1.0))
    report = tally.flush(1)
    assert [report[key] for key in ("ones", "loss", "array", "fp8", "float32")] == [
        *(1000, 5.0, 240_000, 1792, 16_777_217)
    ]


@pytest.mark.parametrize("repeats", [2, 1500])
@pytest.mark.parametrize(
    ("number", "dtype"),
    [
        (2_000_000_000, torch.int32),
        (2**63 - 1, torch.int64),
        (-(2**63) + 7, torch.int64),
        (255, torch.uint8),
        (True, torch.bool),
    ],
)
def test_integers_neither_wrap_nor_round(tally, tensor, number, dtype, repeats):
    for _ in range(repeats):
        tally.sum("scalars", tensor(number, dtype))
        tally.max("max", tensor(number, dtype))
    tally.sum("array", tensor([number] * repeats, dtype))
    report = tally.flush(1)
    assert report.to_dict() == {
        "scalars": number * repeats,
        "max": number,
        "array": number * repeats,
    }
    assert {type(value) for value in report.values()} == {int}


@pytest.mark.parametrize("repeats", [2, 600])
def test_unsigned_integers_are_summed_exactly(tally, tensor, repeats):
    for _ in range(repeats):
        tally.sum("n", tensor(2**63 + 1, torch.uint64))
    assert tally.flush(1)["n"] == repeats * (2**63 + 1)


def test_numbers_beyond_float64_do_not_crash(tally):
    for _ in range(2):
        tally.sum("exact", 10**400)
        tally.mean("mean", 10**400)
        tally.sum("floats", 1e308)
    tally.loss("loss", 2000.0, weight=1)
    report = tally.flush(1)
    assert report["exact"] == 2 * 10**400
    assert report["mean"] == report["floats"] == report["loss/ppl"] == INF


def test_lists_may_be_empty_or_hold_tensors(tally, tensor):
    tally.sum("n", [], by=[], labels=["a"])
    tally.sum("n", 2**53 + 1)
    tally.mean("x", [tensor(1.0).requires_grad_(), tensor(2.0, torch.bfloat16), 6])
    assert tally.flush(1).to_dict() == {"n": 2**53 + 1, "n/a": 0, "x": 3.0, "x/weight": 3}


def test_integers_beyond_int64_stay_exact_in_every_form(tally):
    tally.sum("list", [2**63, -1, 2**70])
    tally.sum("mixed signs", [2**63, -1])
    tally.sum("options", 2**70 + 1, mask=True, by=0, labels=["a"], replicated=True)
    tally.max("max", [2**70 + 1, 2**70])
    tally.mean("mean", [1.0, 3.0], weight=2**70)
    assert tally.flush(1).to_dict() == {
        "list": 2**63 - 1 + 2**70,
        "mixed signs": 2**63 - 1,
        "options": 2**70 + 1,
        "options/a": 2**70 + 1,
        "max": 2**70 + 1,
        "mean": 2.0,
        "mean/weight": 2**71,
    }


@pytest.mark.parametrize(
    "value",
    [
        np.float16(2),
        np.int8(2),
        np.array(2.0),
        np.array([1, 3]),
        [1.0, 3],
        Fraction(2),
        range(1, 4),
    ],
    ids=repr,
)
def test_python_and_numpy_values_are_accepted(tally, value):
    tally.mean("x", value, weight=np.int64(2))
    report = tally.flush(1)
    assert report["x"] == 2.0 and type(report["x/weight"]) is int


def test_weights_broadcast_over_the_values(tally, tensor):
    tally.mean("x", tensor([[1.0, 3.0], [NAN, 9.0], [5.0, 7.0]]), np.array([[3.0], [0.0], [1.0]]))
    tally.mean("totals", total=tensor([4.0, 6.0]), weight=tensor([1, 3]))
    report = tally.flush(1)
    assert (report["x"], report["x/weight"], report["totals"]) == (3.0, 8.0, 2.5)


@pytest.mark.parametrize("shape", [(), (2,)])
def test_a_tensor_counts_as_it_was_when_recorded(tally, tensor, shape):
    value, weight = tensor(torch.ones(shape), torch.float64), tensor(torch.ones(shape), torch.int64)
    tally.mean("mean", value, weight)
    tally.max("max", value)
    value.add_(5)
    weight.add_(5)
    report = tally.flush(1)
    assert (report["mean"], report["mean/weight"], report["max"]) == (1.0, math.prod(shape), 1.0)


@pytest.mark.parametrize("reduce", [torch.sum, torch.clone])
def test_recording_lets_the_graph_go(tally, tensor, reduce):
    class Activation:
        pass

    class Holds(torch.autograd.Function):
        @staticmethod
        def forward(context, x, activation):
            context.activation = activation
            return x * 2

    activation = Activation()
    alive = weakref.ref(activation)
    loss = reduce(Holds.apply(tensor([1.0, 2.0]).requires_grad_(), activation))
    del activation
    tally.loss("loss", loss, weight=1)
    assert alive() is not None
    del loss
    gc.collect()
    assert alive() is None


def test_a_recorded_tensor_can_still_be_freed_as_fsdp_does(tally):
    weights = torch.ones(4)
    tally.norm("norm", weights)
    weights.untyped_storage().resize_(0)
    assert tally.flush(1)["norm"] == 2.0


def test_recording_may_begin_under_inference_mode(tally, tensor):
    with torch.inference_mode():
        tally.mean("x", tensor([1.0, 2.0]))
    tally.mean("x", tensor([3.0, 6.0]))
    assert tally.flush(1)["x"] == 3.0


def test_last_keeps_the_order_of_calls_across_host_and_device(tally, tensor):
    for step in range(1200):
        tally.last("lr", tensor(float(step)))
    tally.last("lr", 0.5)
    tally.last("scale", 7)
    for value in (*[1.0] * 600, 3.0, INF):
        tally.last("scale", tensor([value]))
    assert tally.flush(1).to_dict() == {
        "lr": 0.5,
        "scale": INF,
        "scale/nonfinite": 1,
        "scale/finite": 3.0,
    }


def test_a_long_window_does_not_drift(tally):
    for _ in range(1_000_000):
        tally.sum("x", 0.1)
    assert tally.flush(1)["x"] == float(Fraction(0.1) * 1_000_000)


def test_many_windows_do_not_drift(tally):
    tally.sum("x", 1.0)
    for step in range(3000):
        tally.flush(step)
        tally.sum("x", 1e-17)
    assert tally.total()["x"] == float(1 + Fraction(1e-17) * 2999)


def test_many_batches_on_a_device_do_not_drift(tally, tensor):
    tally.sum("x", tensor([1.0, 0], torch.float64))
    for _ in range(300):
        tally.sum("x", tensor([1e-17, 0], torch.float64))
    assert tally.flush(1)["x"] == float(1 + Fraction(1e-17) * 300) > 1


def test_groups_get_figures_of_their_own(tally, tensor):
    losses, ids = tensor([[1.0, 3.0, NAN], [6.0, 8.0, 10.0]]), tensor([[0, 0, -100], [1, 1, 1]])
    for _ in range(2):
        tally.loss("loss", losses, mask=ids >= 0, by=ids, labels=["web", "code", "maths"])
    tally.sum("rows", tensor([2**62, 2**62, 1]), by=[1, 1, 0], labels=["a", "b"])
    report = tally.flush(1)
    assert [report[f"loss{key}"] for key in ("", "/web", "/code", "/code/weight")] == [5.6, 2, 8, 6]
    assert isinstance(report["loss/maths"], tt.Undefined)
    assert (report["rows"], report["rows/a"], report["rows/b"]) == (2**63 + 1, 1, 2**63)


def test_a_norm_is_the_root_mean_square_over_calls(tally, tensor):
    tally.norm("g", [tensor([3.0]), None, tensor([[4.0]], torch.bfloat16)])
    tally.norm("g", tensor([0.0, 12.0]))
    tally.norm("large", tensor([60_000.0] * 4, torch.float16))
    tally.norm("huge", tensor([2.0**100] * 4))
    assert tally.flush(1).to_dict() == {
        "g": math.sqrt((25 + 144) / 2),
        "large": 120_000,
        "huge": 2.0**101,
    }


@pytest.mark.parametrize("scale", [1e-200, 1.0, 1e100])
def test_quantiles_are_within_one_percent(tally, tensor, scale):
    rng = np.random.default_rng(0)
    values = scale * rng.lognormal(0, 4, 5000) * rng.choice([-1, 0, 1, 1, 1], 5000)
    for part in np.array_split(values[600:], 7):
        tally.distribution("x", tensor(part))
    for value in values[:600]:
        tally.distribution("x", tensor(value))
    report = tally.flush(1)
    for percent in (50, 90, 99):
        exact = np.sort(values)[50 * percent - 1]
        assert abs(report[f"x/p{percent}"] - exact) <= 0.01 * abs(exact)
    assert (report["x/min"], report["x/max"], report["x/count"]) == (min(values), max(values), 5000)
    assert report["x"] == pytest.approx(math.fsum(values) / 5000, rel=1e-12, abs=0)
    assert report["x/std"] == pytest.approx(values.std(ddof=1), rel=1e-12)


def test_a_spread_survives_a_large_mean_and_a_nan(tally, tensor):
    for values in ([1e9 + 1], [NAN], [1e9 + 2, 1e9 + 3]):
        tally.distribution("x", tensor(values, torch.float64))
    tally.distribution("one", 5)
    report = tally.flush(1)
    assert (report["x/std"], report["x/finite"], report["x/nonfinite"]) == (1.0, 1e9 + 2, 1)
    assert math.isnan(report["x"]) and isinstance(report["one/std"], tt.Undefined)

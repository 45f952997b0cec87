"""Any function gets all ranks' rows, and every rank gets its figures."""

import io
import random
import statistics
import warnings

import numpy as np
import pandas as pd
import pytest
import torch
from devices import never_waiting, on_cuda, transfers
from ranks import on_ranks
from scipy import stats
from sklearn import metrics

import truetally as tt
from truetally import limits
from truetally.distributed import channel, topology


def total(rows):
    return sum(rows)


def given(tally, *calls, **options):
    """Return the columns that a function gets of these calls."""
    seen = []
    for columns in calls:
        tally.collect("x", lambda *joined: seen.extend(joined) or 0, *columns, **options)
    assert tally.flush(1)["x"] == 0
    return seen


def test_columns_come_back_as_they_were_given(tally, tensor):
    rows = [{"box": (1, 2**80), 3: None}, "é\ud800", [np.float32(0.5), b"\0", True]]
    call = tensor([[1.5], [2.5]], torch.bfloat16), np.int8([1, 2]), rows, np.array(["a"])
    other = tensor([[3.0]]), np.int8([3]), (), pd.Series(["bc"])
    floats, integers, nested, text = given(tally, call, other)
    assert floats.dtype == torch.float32 and floats.tolist() == [[1.5], [2.5], [3]]
    assert integers.dtype == np.int8 and integers.tolist() == [1, 2, 3]
    assert nested == rows and text.tolist() == ["a", "bc"]


def test_a_scalar_is_a_row_and_a_row_may_hold_tensors(tally, tensor):
    calls = [(tensor(n / 2), "word", [{"boxes": tensor(np.ones((n, 4)))}]) for n in range(3)]
    halves, words, images = given(tally, *calls, ([], [], []))
    assert (halves.tolist(), words) == ([0, 0.5, 1], ["word"] * 3)
    assert [image["boxes"].shape for image in images] == [(0, 4), (1, 4), (2, 4)]


def test_rows_are_copied_without_a_wait_or_a_graph(tally):
    on_device, array, rows = on_cuda([1.0]).requires_grad_(), np.ones(1), [1]
    with never_waiting():
        for _ in range(3000):
            tally.collect("x", lambda *c: [*map(total, c)], on_device, array, rows)
    on_device.data.zero_(), array.fill(0), rows.clear()
    before = transfers()
    assert tally.flush(1).to_dict() == {"x/0": 3000, "x/1": 3000, "x/2": 3000}
    assert transfers() == before + 1


def test_a_mask_picks_rows_or_tokens(tally, tensor):
    numbers, words = given(tally, (tensor([1, 2]), ["a", "b"]), mask=tensor([0, 1]))
    assert (numbers.tolist(), words) == ([2], ["b"])
    for width in (2, 3):
        tokens = tensor(np.arange(2 * width).reshape(2, width))
        tally.collect("tokens", np.median, tokens, mask=tokens > 2)
    tally.collect("none", np.median, tensor([1]), mask=[False])
    report = tally.flush(2)
    assert report["tokens"] == 3.5 and report["none"].reason == "no row was collected"


def test_phases_pauses_and_discarded_steps(tally, tensor):
    for value in (1, 10, 100):
        with tally.paused(value == 100), tally.step() as step:
            tally.collect("x", total, tensor([value]))
            with tally.phase("valid"):
                tally.collect("x", len, tensor([value] * 2))
            step.discard("overflow", when=tensor(value == 10))
    report = tally.flush(1)
    assert (report["x"], report["valid/x"]) == (1, 2)


def test_the_log_has_figures_and_no_rows(tmp_path):
    with tt.Tally(tmp_path, sinks=[]) as tally:
        tally.collect("x", len, ["private"] * 10_000)
        assert tally.peek()["x"] == tally.flush(1)["x"] == 10_000
        tally.collect("x", len, [])
        tally.flush(2)
        assert tally.total()["x"] == 10_000
        tally.collect("x", len, ["private"])  # which `close` logs
    run = tt.read(tmp_path)
    assert (run[0]["x"], run[-1]["x"]) == (10_000, 1)
    assert "do not merge" in run.total()["x"].reason
    assert (tmp_path / "tally.jsonl").stat().st_size < 10_000


def test_the_console_shows_each_figure(capsys):
    tally = tt.Tally()
    tally.collect("x", lambda rows: {"low": min(rows), "high": max(rows)}, [123, 456])
    tally.flush(1)
    printed = "".join(capsys.readouterr())
    assert "123" in printed and "456" in printed


def test_an_open_windows_rows_survive_a_restart(tally):
    tally.collect("x", np.median, torch.tensor([1.0, 2.0]))
    tally.collect("forgotten", len, [1])
    torch.save(tally.state_dict(), file := io.BytesIO())
    resumed = tt.Tally(sinks=[])
    resumed.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    resumed.collect("x", np.median, torch.tensor([9.0]))
    with pytest.warns(tt.TallyWarning, match="'forgotten' is undefined: its rows were restored"):
        assert resumed.flush(1)["x"] == 2


def test_each_background_flush_has_its_own_rows_and_function(tally):
    futures = []
    for step in range(20):
        tally.collect("x", lambda rows, step=step: sum(rows) + step, [step])
        futures.append(tally.flush_async(step))
    assert [future.result()["x"] for future in futures] == list(range(0, 40, 2))


def test_a_function_may_read_the_tally(tally):
    tally.sum("n", 5)
    tally.collect("x", lambda rows: len(rows) + tally.peek()["n"], [1])
    assert tally.flush(1)["x"] == 6


def test_compiled_code_may_collect(tally):
    torch.compiler.reset()
    step = torch.compile(lambda x: tally.collect("x", total, x * 2), backend="eager")
    step(torch.ones(2)), step(torch.ones(3))
    assert tally.flush(1)["x"] == 10


@pytest.mark.parametrize(
    ("function", "calls", "message"),
    [
        (lambda rows: 1 / 0, [[[1]]], "ZeroDivisionError"),
        (lambda rows: None, [[[1]]], "expected a number"),
        (lambda rows: np.ones(20_000), [[[1]]], "1 to 10,000 numbers"),
        (len, [[np.ones((1, 2))], [np.ones((1, 3))]], r"rows of shape \(2,\) and of shape \(3,\)"),
        (len, [[[1]], [[1], [2]]], "1 columns, and others 2"),
    ],
)
def test_a_failure_costs_that_key_alone(tally, function, calls, message):
    for columns in calls:
        tally.collect("x", function, *columns)
    tally.collect("y", len, [1])
    with pytest.warns(tt.TallyWarning, match=message):
        report = tally.flush(1)
    assert isinstance(report["x"], tt.Undefined) and report["y"] == 1


@pytest.mark.parametrize(
    ("arguments", "mask", "message"),
    [
        (([1], [1]), None, "is a function"),
        ((len,), None, "one or more columns"),
        ((len, {"a": 1}), None, "not dict"),
        ((len, [object()]), None, "a row holds a object"),
        ((len, [1, 2]), [True], "does not fit"),
    ],
)
def test_misuse_raises_at_the_call(tally, arguments, mask, message):
    tally.collect("x", len, [1])
    with pytest.raises((TypeError, ValueError), match=rf"collect\('x'\).*{message}"):
        tally.collect("x", *arguments, mask=mask)
    assert tally.flush(1)["x"] == 1


def test_too_many_rows_are_refused_at_once_and_before_any_copy(tally):
    huge = torch.zeros(1).expand(10**12)
    tally.collect("small", len, [1])
    with pytest.warns(tt.TallyWarning, match="256 MiB"):
        tally.collect("x", len, huge)
    tally.collect("x", len, [1])
    report = tally.flush(1)
    assert "256 MiB" in report["x"].reason and report["small"] == 1
    tally.collect("x", len, [1])
    assert tally.flush(2)["x"] == 1


RNG = np.random.default_rng(0)
TRUTH = RNG.integers(0, 2, 101)
SCORES = RNG.normal(size=101) + TRUTH


def with_peers(rank, two_levels):
    warnings.simplefilter("ignore", tt.TallyWarning)
    if two_levels:
        topology.FLAT_AT_MOST = 1
    sent, load = [], channel.OwnChannel._load
    channel.OwnChannel._load = lambda self, data: sent.append(self._capacity) or load(self, data)
    tally, seen = tt.Tally(sinks=[]), {}

    def flush(name):
        tally.sum("ranks", 1)
        sent.clear()
        seen[name] = tally.flush(1), list(sent)

    flush("before")
    if rank:  # the rank that writes the log never calls
        own = slice(7) if rank == 1 else slice(7, None) if rank == 2 else slice(0)
        truth, scores = torch.tensor(TRUTH[own]), torch.tensor(SCORES[own])
        tally.collect("auc", metrics.roc_auc_score, truth, scores)
        tally.collect("tau", stats.kendalltau, truth, scores)
        tally.collect("random", lambda _: random.Random(rank).random(), truth)
        tally.collect("fails", lambda _: 1 / (rank - 2), truth)
        tally.collect("copies", len, [1, 2], replicated=True)
    seen["async"] = tally.flush_async(1).result()
    tally.collect("small", len, [1])
    flush("small")
    tally.collect("large", len, np.zeros(100_000 * rank))
    flush("large")
    flush("after")

    tally.collect("median", statistics.median, [rank])
    tally.share()
    seen["peek"], saved = tally.peek(), tally.state_dict()
    tally.load_state_dict(saved)
    if rank == 1:
        tally.collect("median", statistics.median, [50, 60])
    flush("resumed")

    limits.COLLECTED_BYTES = 4000
    tally.collect("refused", len, np.zeros(300 if rank == 1 else 1))
    flush("refused")
    return seen | {"saved": saved}


@pytest.mark.parametrize("world_size", [3, 4])
def test_every_rank_gets_the_figures_of_all_rows(world_size):
    ranks = on_ranks(world_size, with_peers, world_size == 4)
    for seen in ranks:
        report, tau = seen["async"], stats.kendalltau(TRUTH, SCORES)
        assert report == ranks[0]["async"] and seen["saved"] == ranks[0]["saved"]
        assert report["auc"] == metrics.roc_auc_score(TRUTH, SCORES)
        assert (report["tau"], report["tau/pvalue"]) == (tau.statistic, tau.pvalue)
        assert (report["random"], report["copies"]) == (random.Random(1).random(), 2)
        assert "ZeroDivisionError" in report["fails"].reason
        assert seen["large"][0]["large"] == 100_000 * sum(range(world_size))
        assert seen["peek"]["median"] == statistics.median(range(world_size))
        assert seen["resumed"][0]["median"] == statistics.median([*range(world_size), 50, 60])
        assert "equal share" in seen["refused"][0]["refused"].reason
        usual = len(seen["before"][1])
        assert (len(seen["small"][1]), len(seen["after"][1])) == (2 * usual, usual)
        assert max(seen["after"][1]) < 10_000

"""`classify`, `auroc` and `score` against scikit-learn and exact arithmetic, on any split."""

import gc
import io
import math
import random
import statistics
import tracemalloc
from collections import defaultdict
from fractions import Fraction

import numpy as np
import pytest
import torch
from devices import device_bytes, on_cpu, on_cuda, transfers
from ranks import on_ranks
from sklearn import metrics

import truetally as tt
from truetally import cli
from truetally.testing import check_laws

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:sklearn")
LABELS = ["ant", "bee", "cat", "dog", "eel", "fox"]
SEEDS = range(12)


def samples(seed):
    """Columns of samples. Class 4 is never a target, and class 5 never occurs at all."""
    rng = np.random.default_rng(seed)
    count = int(rng.integers(30, 120))
    logits = rng.normal(size=(count, 6)) - [0, 0, 0, 0, 0, 99]
    binary = rng.integers(2, size=count)
    scores = rng.normal(size=count) * 3 + binary
    return {
        "logits": logits,
        "targets": np.where(rng.random(count) < 0.1, -100, rng.integers(4, size=count)),
        "scores": [scores, 1 / (1 + np.exp(-scores)), scores.round()][seed % 3],
        "binary": binary,
        "graded": rng.random(count) + 10 * (seed % 2),
        "ids": rng.permutation(count) % 7 * 10**15,
        "mask": rng.random(count) < 0.9,
    }


def record_a_share(seed, rank, ranks):
    """Record this rank's batches of `samples(seed)`, in steps, windows and restarts."""
    data, rng, tally = samples(seed), random.Random(seed), tt.Tally(sinks=[])
    start = 0
    while start < len(data["mask"]):
        stop, owner = start + rng.choice([0, 1, 3, 20]), rng.randrange(ranks - seed % 2 or 1)
        make, discarded = rng.choice([np.array, on_cpu, on_cuda]), rng.random() < 0.2
        if owner == rank:
            part = {name: make(column[start:stop]) for name, column in data.items()}
            mask, names = part["mask"], [f"q{each}" for each in data["ids"][start:stop]]
            with tally.step() as step:
                options = {"labels": LABELS, "top_k": (1, 3), "mask": mask}
                tally.classify("c", part["logits"], part["targets"], **options)
                tally.classify("ids", part["logits"].argmax(-1), part["targets"], classes=6)
                tally.auroc("a", part["scores"], part["binary"], mask=mask)
                tally.score("plain", part["graded"], mask=mask)
                tally.score("graded", part["graded"], ids=part["ids"], mask=mask)
                tally.score("right", part["binary"], ids=names, k=(1, 2), mask=mask)
                step.discard("overflow", when=make(discarded))
        start = start if discarded else stop
        if rng.random() < 0.2:
            tally.flush(start)
        if rng.random() < 0.1:
            tally.share()
            tally.load_state_dict(tally.state_dict())
    tally.flush(start)
    return dict(tally.total())


def exact_score(values, ids):
    problems = defaultdict(list)
    for value, problem in zip(values.tolist(), ids, strict=True):
        problems[problem].append(Fraction(value))
    mean = sum(map(sum, problems.values())) / len(values)
    squares = sum((sum(own) - len(own) * mean) ** 2 for own in problems.values())
    stderr = math.sqrt(squares * len(problems) / (len(problems) - 1)) / len(values)
    return float(mean), stderr, list(problems.values())


def assert_direct(report, seed):
    data = samples(seed)
    labelled = data["targets"] != -100
    everyone = data["targets"][labelled], data["logits"][labelled].argmax(-1)
    data = {name: column[data["mask"]] for name, column in data.items()}
    labelled = data["targets"] != -100
    targets, logits = data["targets"][labelled], data["logits"][labelled]
    pair = targets, logits.argmax(-1)
    macro = metrics.precision_recall_fscore_support(*pair, average="macro", zero_division=0)
    each = metrics.precision_recall_fscore_support(*pair, labels=range(6), zero_division=np.nan)
    expected = {
        "c": metrics.accuracy_score(*pair),
        "c/count": len(targets),
        "c/top1": metrics.accuracy_score(*pair),
        "c/top3": metrics.top_k_accuracy_score(targets, logits, k=3, labels=range(6)),
        "c/mcc": metrics.matthews_corrcoef(*pair),
        "ids/macro_f1": metrics.f1_score(*everyone, average="macro", zero_division=0),
        "a/count": len(data["binary"]),
        "right/count": len(data["binary"]),
    }
    for index, reading in enumerate(["precision", "recall", "f1"]):
        expected[f"c/macro_{reading}"] = macro[index]
        expected |= {f"c/{label}/{reading}": each[index][i] for i, label in enumerate(LABELS)}
    for name, values, ids in [
        ("plain", data["graded"], range(len(data["ids"]))),
        ("graded", data["graded"], data["ids"]),
        ("right", data["binary"], data["ids"]),
    ]:
        expected[name], expected[f"{name}/stderr"], problems = exact_score(values, ids)
    pairs = [[a or b for i, a in enumerate(own) for b in own[:i]] for own in problems]
    expected["right/pass@1"] = float(statistics.mean(map(statistics.mean, problems)))
    expected["right/pass@2"] = float(statistics.mean(map(statistics.mean, pairs)))
    assert {key: report[key] for key in expected} == pytest.approx(expected, 1e-12, nan_ok=True)
    assert isinstance(report["c/fox/f1"], tt.Undefined)
    for key, error, exact in [
        ("a", "a/error", metrics.roc_auc_score),
        ("a/average_precision", "a/average_precision_error", metrics.average_precision_score),
    ]:
        assert abs(report[key] - exact(data["binary"], data["scores"])) <= report[error] + 1e-14


@pytest.mark.parametrize("seed", SEEDS)
def test_any_batches_steps_flushes_and_restarts_give_the_direct_figures(seed, monkeypatch):
    monkeypatch.setattr("truetally.recording.samples.REDUCE_AT", [1, 100, 10**6][seed // 4])
    assert_direct(record_a_share(seed, 0, 1), seed)


def test_any_ranks_give_the_direct_figures_and_the_same_bits():
    first, *others = on_ranks(3, lambda rank: [record_a_share(s, rank, 3) for s in range(4)])
    assert all(repr(other) == repr(first) for other in others)
    for seed, report in enumerate(first):
        assert_direct(report, seed)


def test_replicas_count_once():
    def replica(rank):
        tally = tt.Tally(sinks=[])
        tally.classify("c", [0, 1], [0, 0], classes=2, replicated=True)
        tally.auroc("a", on_cuda([0.1, 0.9]), on_cuda([0, 1]), replicated=True)
        tally.score("s", on_cuda([0, 1]), ids=["p", "q"], replicated=True)
        report = tally.flush(1)
        return [report[f"{name}/count"] for name in "cas"]

    assert on_ranks(2, replica) == [[2, 2, 2]] * 2


def record_all(tally, tensor, scores=(0.2, 0.7, 0.4), targets=(0, 1, 1)):
    scores, targets = tensor(scores), tensor(targets)
    tally.classify("c", torch.stack([1 - scores, scores], -1), targets, top_k=1)
    tally.auroc("a", scores, targets)
    tally.score("s", scores, ids=targets)


def test_recording_reads_no_device_and_a_flush_reads_it_once(tally):
    before = transfers()
    for _ in range(3):
        record_all(tally, on_cuda)
    assert transfers() == before
    assert tally.flush(1)["s/count"] == 9 and transfers() == before + 1


def test_inputs_and_masks_may_lie_partly_on_the_host(tally):
    mask = [True, True, False]
    tally.classify("c", on_cuda([[0.0, 1.0]] * 3), [1, 0, 0], mask=mask)
    tally.auroc("a", [0.1, 0.9, 0.95], np.array([0, 1, 0]), mask=on_cuda(mask))
    tally.score("s", [1, 0, 0], ids=on_cuda([4, 5, 6]), mask=mask)
    tally.score("s", on_cuda([1, 0, 0]), ids=[2**70, 5, 6], mask=on_cuda(mask))
    report = tally.flush(1)
    assert (report["c"], report["a"]) == (0.5, 1.0)
    assert report.states["s"].problems == {4: (1, 1), 5: (2, 0), 2**70: (1, 1)}


def test_what_is_changed_after_the_call_counts_as_it_was(tally, tensor):
    values, ids = tensor([1, 0] * 20_000), tensor([0, 1] * 20_000)
    small = np.array([1, 0])
    tally.score("s", values, ids=ids)
    tally.classify("c", small, small, classes=2)
    values.zero_(), ids.zero_(), small.fill(0)
    report = tally.flush(1)
    assert report.states["s"].problems == {0: (20_000, 20_000), 1: (20_000, 0)}
    assert report["c/mcc"] == 1


def test_samples_on_a_device_do_not_pile_up_for_ever(tally, monkeypatch):
    monkeypatch.setattr("truetally.recording.observations.SEND_AT", 200)
    for _ in range(50):
        with tally.step():
            tally.score("s", on_cuda([1, 0, 1]), ids=on_cuda([0, 1, 1]))
        assert sum(p.size for p in tally._scopes.observations.window.pending.values()) < 400
    report = tally.flush(1)
    assert report.states["s"].problems == {0: (50, 50), 1: (100, 50)} and report["steps"] == 50


def test_they_record_inside_a_compiled_graph(tally):
    torch.compile(lambda: record_all(tally, torch.tensor), fullgraph=True, backend="eager")()
    eager = tt.Tally(sinks=[])
    record_all(eager, torch.tensor)
    assert tally.flush(1) == eager.flush(1)


def test_a_nan_spoils_every_figure_and_is_counted_even_in_a_discarded_step(tally, tensor):
    record_all(tally, tensor, scores=[0.2, 0.7, math.nan])
    report = tally.flush(1)
    for key in ("c", "c/macro_f1", "c/top1", "a", "a/average_precision", "s", "s/stderr"):
        assert math.isnan(report[key]) and not isinstance(report[key], tt.Undefined)
    assert [report[f"{name}/finite"] for name in "cas"] == pytest.approx([1, 1, 0.45])
    assert [report[f"{name}/count"] for name in "cas"] == [3, 3, 3]
    record_all(tally, tensor)
    with tally.step() as step:
        record_all(tally, tensor, scores=[0.9, 0.1, math.nan])
        step.discard("overflow", when=tensor(True))
    report = tally.flush(2)
    assert [report[name] for name in "cas"] == pytest.approx([2 / 3, 1, 1.3 / 3])
    assert [report[f"{name}/nonfinite"] for name in "cas"] == [1, 1, 1]


def test_figures_that_do_not_exist_are_undefined(tally, tensor):
    tally.classify("none", tensor([]), tensor([]), top_k=2)
    tally.classify("one class", tensor([1, 1]), tensor([1, 1]), classes=2)
    tally.auroc("no positive", tensor([0.3]), tensor([0]))
    tally.score("one problem", tensor([1, 0]), ids="q", k=3)
    tally.score("graded", tensor([1, 0.5]), k=1)
    tally.score("empty", [], ids=[], k=1)
    report = tally.flush(1)
    for key in [
        *("none", "none/macro_f1", "none/top2", "one class/mcc", "no positive"),
        *("no positive/average_precision", "one problem/stderr", "one problem/pass@3"),
        *("graded/pass@1", "empty", "empty/stderr", "empty/pass@1"),
    ]:
        assert key in report and isinstance(report[key], tt.Undefined), key


@pytest.mark.parametrize(
    ("call", "predictions", "targets", "cause"),
    [
        ("classify", [[0.0, 1.0]], [2], "a target is outside the classes"),
        ("classify", [[0.0, 1.0]], [-1], "a target is outside the classes"),
        ("classify", [0.7], [1], "a prediction is outside the classes"),
        ("auroc", [0.3], [2], "neither 0 nor 1"),
        ("auroc", [0.3], [0.5], "neither 0 nor 1"),
    ],
)
def test_an_unknown_class_raises_or_if_only_a_device_knows_is_undefined(
    tally, call, predictions, targets, cause
):
    record, options = getattr(tally, call), {"classes": 2} if call == "classify" else {}
    with pytest.raises(ValueError, match=cause):
        record("x", predictions, targets, **options)
    record("x", on_cuda(predictions), on_cuda(targets), **options)
    record("masked", predictions, targets, mask=[False], **options)
    with pytest.warns(tt.TallyWarning, match=cause):
        report = tally.flush(1)
    assert isinstance(report["x"], tt.Undefined) and report["masked/count"] == 0


@pytest.mark.parametrize(
    ("misuse", "cause"),
    [
        (lambda t: t.classify("x", [0], [0]), "need classes= or labels="),
        (lambda t: t.classify("x", [0], [0], classes=2, top_k=2), "needs scores"),
        (lambda t: t.classify("x", [[0.3]], [0]), "always predicts class 0"),
        (lambda t: t.classify("x", np.zeros((2, 3, 4)), np.zeros((2, 4))), "do not fit"),
        (lambda t: t.classify("x", [[0, 1]], [0], labels=list("abc")), "2 scores .* 3 classes"),
        (lambda t: t.classify("x", [0], [0], labels={"a", "b"}), "a set has no order"),
        (lambda t: t.classify("x", ["a"], ["a"], labels=["a", "b"]), "not text"),
        (lambda t: t.classify("x", [0, 1], [0, 1], classes=2, mask=[1, 0, 1]), "does not fit"),
        (lambda t: [t.classify("x", [[0, 1]], [0], top_k=k) for k in (1, 2)], "already recorded"),
        (lambda t: t.auroc("x", [[0.1], [0.2]], [0, 1]), "one score"),
        (lambda t: t.score("x", [1], ids=[0.5]), "integers or strings"),
        (lambda t: t.score("x", [1, 0], ids=["a", None]), "integers or strings"),
        (lambda t: t.score("x", [1, 0], ids=["a", "b", "c"]), "does not fit"),
        (lambda t: t.score("x", np.eye(2), ids=["a", "b"]), r"\(rows, 1\)"),
        (lambda t: t.score("x", ["right"]), "not text"),
        (lambda t: t.score("x", [1], k=0), "from 1 up"),
    ],
)
def test_misuse_raises_at_the_call_and_names_its_cause(tally, misuse, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        misuse(tally)


def test_the_lower_class_wins_a_tie_in_top_k_as_in_argmax(tally, tensor):
    tally.classify(
        "c", tensor([[[0.0] * 4] * 4]), tensor([[0, 1, 2, 3]], torch.uint8), top_k=(1, 3), axis=-1
    )
    report = tally.flush(1)
    assert (report["c"], report["c/top1"], report["c/top3"]) == (0.25, 0.25, 0.75)


def test_top_k_of_a_large_batch_is_what_sorting_gives(tally, tensor):
    rng = np.random.default_rng(0)
    scores, targets = rng.random((500, 700)), rng.integers(700, size=500)
    tally.classify("c", tensor(scores), tensor(targets), top_k=300)
    expected = (scores.argsort()[:, -300:] == targets[:, None]).any(1).mean()
    assert tally.flush(1)["c/top300"] == expected


def test_128_000_classes_take_under_10_mb(tally, tensor):
    ids = tensor(np.arange(128_000))
    tally.classify("warm", ids[:2], ids[:2], classes=2)
    tally.flush(0)
    tensors = device_bytes()
    tracemalloc.start()
    tally.classify("c", ids, ids, classes=128_000)
    tally.flush(1)
    tally.classify("c", ids[:30_000], ids[:30_000], classes=128_000)
    tally.peek()
    gc.collect()
    held = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert held + device_bytes() - tensors < 10e6
    assert tally.total()["c/count"] == 128_000


def test_their_states_obey_the_laws(tally):
    reports = []
    for scores, targets in [([0.2, 0.7], [0, 1]), ([0.9], [0]), ([1, 0, math.nan], [1, 1, 0])]:
        record_all(tally, on_cpu, scores, targets)
        tally.score("s", scores[1:], k=1)
        reports.append(tally.flush(1))
    for name in "cas":
        check_laws([report.states[name] for report in reports])


def test_samples_without_ids_are_a_problem_each_beside_named_ones(tally):
    tally.score("s", [[1, 0], [1, 1]], ids=[["a"], ["b"]], k=1)
    tally.score("s", [0, 0, 1])
    mean, stderr, _ = exact_score(np.array([1, 0, 1, 1, 0, 0, 1]), "aabbxyz")
    report = tally.flush(1)
    assert [report["s"], report["s/stderr"]] == pytest.approx([mean, stderr], 1e-14)
    assert report["s/pass@1"] == 2.5 / 5


def test_two_runs_are_compared_on_the_problems_that_both_scored(tally):
    tally.score("ours", [1, 1, 0, 1, 0.5, 9], ids=["a", "b", "b", 1, "c", "ours alone"])
    tally.score("theirs", [0, 0.25, 1, 0.5, 9], ids=["a", "b", 1, "c", "1"])
    tally.score("one", 1, ids="a")
    tally.score("unnamed", [1, 0])
    states, gaps = tally.flush(1).states, [1, 0.25, 0, 0]
    expected = statistics.mean(gaps), statistics.stdev(gaps) / 2, 4
    assert states["ours"].paired(states["theirs"]) == pytest.approx(expected)
    assert isinstance(states["ours"].paired(states["one"]).stderr, tt.Undefined)
    assert states["ours"].paired(states["unnamed"]) is None


def test_the_console_and_show_print_them_and_the_log_merges_them(tmp_path, capsys):
    stream = io.StringIO()
    with tt.Tally(tmp_path, sinks=[tt.sinks.Console(stream=stream)]) as tally:
        for step in (1, 2):
            record_all(tally, on_cpu)
            tally.score("code", [step - 1], ids=[7], k=1)
            tally.flush(step)
    shown = [cell.split()[0] for cell in stream.getvalue().splitlines()[0].split("|")[1:]]
    assert " ".join(shown) == "c c/macro_f1 c/top1 a s s/stderr code code/stderr code/pass@1"
    assert tt.read(tmp_path).total() == tally.total()
    assert cli.main(["show", str(tmp_path)]) == 0
    printed = capsys.readouterr().out
    assert {key for key in shown if "stderr" not in key} <= set(printed.split())
    assert "±" in printed


def test_one_sample_needs_no_batch(tally, tensor):
    tally.classify("c", tensor([0.1, 0.7, 0.2]), 2, top_k=2)
    tally.classify("ids", 1, tensor(1), classes=2)
    for score in (0, 1):
        tally.auroc("a", tensor(score / 2), score)
        tally.score("s", tensor(score), ids=[7])
    report = tally.flush(1)
    assert [report[key] for key in ("c", "c/top2", "ids", "a", "s")] == [0, 1, 1, 1, 0.5]

"""Event files are read back by TensorBoard's own loader."""

import math
import pickle
import time

import numpy as np
import pytest
from ranks import on_ranks
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator
from tensorboard.util.tensor_util import make_ndarray

import truetally as tt
from truetally.sinks import TensorBoard
from truetally.states.tensor_stats import TensorStats


def charts(folder):
    events = EventAccumulator(str(folder), size_guidance={"tensors": 0}).Reload()
    return {
        tag: [(e.step, make_ndarray(e.tensor_proto).tolist()) for e in events.Tensors(tag)]
        for tag in events.Tags()["tensors"]
    }


def test_figures_arrive_and_undefined_ones_do_not(tmp_path):
    with tt.Tally(sinks=[TensorBoard(tmp_path)]) as tally:
        for step, (loss, weight) in enumerate([(2.5, 1), (9.0, 0), (math.nan, 1), (math.inf, 1)]):
            tally.mean("loss", loss, weight)
            tally.sum("huge\n", 10**400)
            tally.flush(step)
    found = charts(tmp_path)
    assert repr(found["loss"]) == "[(0, 2.5), (2, nan), (3, inf)]"
    assert found["loss/nonfinite"] == [(2, 1), (3, 1)] and "loss/finite" not in found
    assert found["huge\\n"][0] == (0, math.inf)


def test_the_evaluation_calls_arrive_with_their_readings(tmp_path):
    with tt.Tally(sinks=[TensorBoard(tmp_path)]) as tally:
        tally.classify("pets", [0, 1, 1, 1], [0, 1, 0, 1], labels=["cat", "dog"])
        tally.auroc("spam", [-2.0, 0.5, 0.5, 3.0], [0, 0, 1, 1])
        tally.score("gsm", [1, 1, 0, 0], ids=["a", "a", "b", "b"], k=2)
    expected = {"pets": 0.75, "pets/cat/recall": 0.5, "spam": 0.875, "gsm/stderr": 0.5}
    found = charts(tmp_path)
    assert {key: found[key][0][1] for key in expected} == expected


def test_keys_pick_by_pattern(tmp_path):
    with tt.Tally(sinks=[TensorBoard(tmp_path, keys=["valid/*/ppl", "top[1]"])]) as tally:
        tally.loss("valid/loss", 0.0, 1)
        tally.sum("top[1]", 1)
        tally.distribution("length", [1, 2])
    assert charts(tmp_path).keys() == {"valid/loss/ppl", "top[1]"}


def test_histograms_show_a_distribution_and_a_tensors_exponents(tmp_path):
    values = np.random.default_rng(0).normal(size=5000)
    with tt.Tally(sinks=[TensorBoard(tmp_path)]) as tally:
        tally.distribution("noise", values)
        tally.distribution("spoiled", [math.nan])
        tally.add("weight", TensorStats(exponents={-3: 2, -1: 5}))
    found = charts(tmp_path)
    lefts, rights, counts = np.array(found["noise/histogram"][0][1]).T
    edges = [-np.inf, *lefts[1:], np.inf]
    assert len(counts) == 64 and counts.tolist() == np.histogram(values, edges)[0].tolist()
    assert (lefts[0], rights[-1]) == pytest.approx((values.min(), values.max()))
    assert found["weight/log2_magnitude"] == [(0, [[-3, -2, 2], [-2, -1, 0], [-1, 0, 5]])]
    assert "spoiled/histogram" not in found


@pytest.mark.parametrize("restart", [False, True])
def test_a_resume_hides_the_superseded_steps(tmp_path, restart):
    tally = tt.Tally(sinks=[TensorBoard(tmp_path)])
    for step in range(1, 6):
        tally.mean("loss", step)
        tally.sum(f"only_at_{step}", 1)
        tally.flush(step)
        if step == 3:
            saved = tally.state_dict()
    if restart:
        tally.close()
        tally = tt.Tally(sinks=[TensorBoard(tmp_path)])
    with tally:
        tally.load_state_dict(saved)
        for step in (4, 5, 6):
            tally.mean("loss", 10 * step)
            tally.flush(step)
    found = charts(tmp_path)
    assert found["loss"] == [(1, 1), (2, 2), (3, 3), (4, 40), (5, 50), (6, 60)]
    assert found["only_at_3"] == [(3, 1)] and not found["only_at_4"]


def test_a_shared_step_and_a_second_tally_purge_nothing(tmp_path):
    sink = TensorBoard(tmp_path)
    for name in ("loss", "valid/loss"):
        with tt.Tally(sinks=[sink]) as tally:
            tally.sum(name, 1)
            tally.flush(7)
            tally.sum(f"{name}2", 2)
            tally.flush(7)
            copy = pickle.loads(pickle.dumps(sink))
    copy.close()
    assert charts(tmp_path) == {
        f"{name}{suffix}": [(7, value)]
        for name in ("loss", "valid/loss")
        for suffix, value in (("", 1), ("2", 2))
    }


def test_a_folder_that_comes_back_gets_everything(tmp_path):
    (tmp_path / "board").write_text("a file, where the folder should be")
    tally = tt.Tally(tmp_path, sinks=[TensorBoard(tmp_path / "board", keys="step")])
    with pytest.warns(tt.TallyWarning, match="TensorBoard failed and will keep trying") as told:
        for step in range(1, 3000):
            tally.last("step", step)
            tally.flush(step)
            time.sleep(0.01)
            if told:
                break
    (tmp_path / "board").unlink()
    tally.close()
    assert charts(tmp_path / "board")["step"] == [(n, n) for n in range(1, step + 1)]
    assert len(tt.read(tmp_path)) == step


def record_on_rank(rank, folder):
    with tt.Tally(sinks=[TensorBoard(folder)]) as tally:
        tally.mean("loss", 2.0 * rank)
        tally.flush(1)


def test_two_ranks_write_one_file(tmp_path):
    on_ranks(2, record_on_rank, tmp_path)
    assert len(list(tmp_path.iterdir())) == 1 and charts(tmp_path)["loss"] == [(1, 1.0)]


def test_an_alarm_is_text(tmp_path):
    with tt.Tally(sinks=[TensorBoard(tmp_path)]) as tally:
        for step in range(1, 5):
            tally.mean("loss", math.nan)
            tally.flush(step)
    ((step, text),) = charts(tmp_path)["truetally/nonfinite"]
    assert step == 1 and text.startswith(b"    error: nonfinite: loss is NaN")

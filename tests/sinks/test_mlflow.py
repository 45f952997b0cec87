"""Runs are read back from real local stores by MLflow's own client."""

import math
import time

import mlflow
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from mlflow.utils.validation import _validate_metric

import truetally as tt
from truetally.sinks import MLflow
from truetally.sinks.mlflow import spell
from truetally.sinks.series import Series


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mlflow")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        patch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{folder}/mlflow.db")
        yield mlflow.MlflowClient()


def history(store, run_id, key):
    points = sorted(store.get_metric_history(run_id, key), key=lambda point: point.timestamp)
    return [(point.step, point.value) for point in points]


def train(sink, losses, saved=None):
    with tt.Tally(sinks=[sink]) as tally:
        if saved:
            tally.load_state_dict(saved)
        for step, loss in losses:
            tally.mean("loss", loss or 0.0, weight=loss is not None)
            tally.flush(step)
        return tally.state_dict()


def test_a_new_run_gets_the_figures_and_is_ended(store):
    sink = MLflow("en-de", run_name="first", tags={"seed": 1})
    train(sink, [(1, 2.5), (2, None), (3, math.nan)])
    run = store.get_run(sink.run_id)
    assert repr(history(store, sink.run_id, "loss")) == "[(1, 2.5), (3, nan)]"
    assert (run.info.status, run.info.run_name, run.data.tags["seed"]) == ("FINISHED", "first", "1")
    assert store.get_experiment(run.info.experiment_id).name == "en-de"
    assert run.data.metrics["loss/nonfinite"] == 1 and mlflow.active_run() is None


def test_an_exception_marks_the_run_as_failed(store):
    sink = MLflow()
    with pytest.raises(ZeroDivisionError), tt.Tally(sinks=[sink]) as tally:
        tally.sum("n", 1)
        raise ZeroDivisionError
    assert store.get_run(sink.run_id).info.status == "FAILED"


def test_the_active_run_is_used_and_left_running(store):
    with mlflow.start_run() as active:
        train(MLflow(), [(1, 2.0)])
        run = store.get_run(active.info.run_id)
    assert (run.info.status, run.data.metrics["loss"]) == ("RUNNING", 2.0)


def test_the_experiment_that_was_set_is_the_default(store, monkeypatch):
    monkeypatch.setattr(mlflow.tracking.fluent, "_active_experiment_id", None)
    monkeypatch.setenv("MLFLOW_EXPERIMENT_ID", "0")  # both are put back afterwards
    experiment, sink = mlflow.set_experiment("chosen"), MLflow()
    train(sink, [(1, 2.0)])
    assert store.get_run(sink.run_id).info.experiment_id == experiment.experiment_id


def test_of_two_flushes_at_one_step_the_later_is_the_latest(store, monkeypatch):
    monkeypatch.setattr(time, "time", lambda: 1.7e9)
    sink = MLflow()
    train(sink, [(1, 5.0), (1, 3.0)])
    assert store.get_run(sink.run_id).data.metrics["loss"] == 3.0


@pytest.mark.parametrize("by", ["name", "id"])
def test_a_resume_continues_the_run_and_says_where(store, by):
    name = f"""it's "{by}" 100%"""
    first = MLflow("resumes", run_name=name)
    saved = train(first, [(1, 1.0)])
    train(first, [(2, 9.0)])
    train(MLflow("resumes", run_name=name.replace("'", "x")), [(1, 7.0)])
    second = MLflow("resumes", run_name=name) if by == "name" else MLflow(run_id=first.run_id)
    train(second, [(2, 2.0)], saved)
    run = store.get_run(first.run_id)
    assert history(store, first.run_id, "loss") == [(1, 1.0), (2, 9.0), (2, 2.0)]
    assert (run.data.metrics["loss"], run.data.tags["truetally.resumed_from"]) == (2.0, "1")


def test_many_and_awkward_keys_all_arrive(store):
    keys = [f"layer{n}/amax" for n in range(1100)]
    keys += ["top%", "top_", "top@", "../up", "a//b", "损失", "x" * 300, "x" * 301]
    sink = MLflow()
    with tt.Tally(sinks=[sink]) as tally:
        for value, key in enumerate(keys):
            tally.sum(key, value)
    found = store.get_run(sink.run_id).data.metrics
    assert sorted(found.values()) == list(range(len(keys)))
    assert (found["top_"], found["损失"]) == (keys.index("top_"), keys.index("损失"))


@settings(max_examples=200, derandomize=True, deadline=None)
@given(st.lists(st.text("./ _a%\n损") | st.text(), unique=True), st.sampled_from("/."))
@example(["/" * 300, "." * 300, "..a", "/", "."], "/")
@example(["/" * 300, "." * 300, "..a", "/", "."], ".")
def test_any_keys_get_valid_and_distinct_names(keys, separator):
    series = Series(None, lambda key: spell(key, separator))
    names = series.scalars(tt.Report(values=dict.fromkeys(keys, 1.0)))
    assert len(names) == len(keys)
    for name in names:
        _validate_metric(name, 1.0, 0, 0)


def test_a_file_store_holds_a_metric_beside_its_readings(tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "")  # so that the sink's value is undone too
    monkeypatch.delenv("MLFLOW_ALLOW_FILE_STORE")
    sink = MLflow(tracking_uri=tmp_path / "mlruns")
    train(sink, [(1, 2.0)])
    run = mlflow.MlflowClient(str(tmp_path / "mlruns")).get_run(sink.run_id)
    assert run.data.metrics == {"loss": 2.0, "loss.weight": 1}


def test_an_unknown_run_is_a_warning_with_the_cause(store):
    with pytest.warns(tt.TallyWarning, match="1 report undelivered.*not found"):
        train(MLflow(run_id="0" * 32), [(1, 2.0)])


def test_conflicting_options_are_refused():
    with pytest.raises(ValueError, match="leave out experiment"):
        MLflow("en-de", run_id="0" * 32)


def test_the_evaluation_calls_readings_arrive(store):
    sink = MLflow()
    with tt.Tally(sinks=[sink]) as tally:
        tally.score("code", [1, 0, 0, 0], ids=[1, 1, 2, 2], k=2)
        tally.classify("pets", [0, 0], [0, 1], labels=["cat", "dog?"])
        tally.auroc("spam", [0.1, 0.9], [0, 1])
        tally.flush(1)
    logged = store.get_run(sink.run_id).data.metrics
    keys = "code/pass_2", "code/stderr", "pets/dog_/recall", "spam"
    assert [logged[key] for key in keys] == [0.5, 0.25, 0, 1] and "pets/mcc" not in logged


def test_an_alarm_is_a_tag(store):
    train(sink := MLflow("alarms"), [(step, math.nan) for step in range(1, 5)])
    tag = store.get_run(sink.run_id).data.tags["truetally.nonfinite.1"]
    assert tag.startswith("error: nonfinite: loss is NaN")

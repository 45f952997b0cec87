"""The Trainer, TRL and Lightning are observed only: the true figures go to our log."""

import re

import pytest
from launcher.launching import alarms, curve, finished, launched, python
from pytest import approx

import truetally as tt

COMMAND = python("trainers.py", "stock,one_label_a_row,sft,module")


@pytest.fixture(scope="module")
def launch(tmp_path_factory):
    launch = launched(COMMAND, tmp_path_factory.mktemp("trainers"))
    assert launch.done.returncode == 0, launch.done.stderr
    return launch


def misreported(run):
    (finding,) = [f for f in tt.analysis.check(run) if f.kind == "misreported"]
    return finding


def test_what_they_print_and_save_stays_as_it_is(launch, tmp_path):
    outputs = finished(COMMAND, tmp_path).stdout, launch.done.stdout
    alone, ours = (re.sub(r"\d\d:\d\d:[\d,]+", "", text) for text in outputs)  # DeepSpeed's clock
    assert ours == alone
    assert " is off" not in launch.done.stderr


def test_the_trainers_eval_loss_is_misreported_and_attach_is_the_cure(launch):
    run, told = launch.runs["stock"], launch.told("stock")
    assert curve(run, "valid/loss") == approx({6: told["valid"]}, rel=1e-6)
    assert (run.total()["steps"], run.planned_steps, run.config["num_train_epochs"]) == (6, 6, 2)
    assert told["stock"] != approx(told["valid"], rel=1e-3)
    assert "attach(trainer)" in misreported(run).advice
    assert "attach(trainer)" in misreported(launch.runs["sft"]).advice


def test_an_eval_loss_that_is_right_is_not(launch):
    run, told = launch.runs["one_label_a_row"], launch.told("one_label_a_row")
    assert run[-1]["valid/loss"] == approx(told["valid"]) == told["stock"]
    assert not alarms(run)


def test_trl_with_no_learning_rate_trains_and_evaluates_to_one_loss(launch):
    total = launch.runs["sft"].total()
    assert total["loss"] == approx(total["valid/loss"]) and total["steps"] == 6


def test_lightning_has_its_true_losses_without_the_sanity_check(launch):
    run, told = launch.runs["module"], launch.told("module")
    assert list(curve(run, "valid/loss")) == [8, 16, 24]
    assert (run.total()["loss"], run[-1]["valid/loss"]) == approx((told["loss"], told["valid"]))
    assert "TallyCallback" in misreported(run).advice

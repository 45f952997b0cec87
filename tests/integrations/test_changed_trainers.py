"""A release of a trainer that moves something costs a feature, not the run."""

import inspect
import re
import textwrap

import pytest
import transformers
import trl
from integrations import tiny_trl
from integrations.tiny_models import FAMILIES, close, make
from integrations.trainer_ranks import told

import truetally as tt
from truetally.integrations.transformers import attach, internals
from truetally.private import Private

LLAMA = FAMILIES["llama"]
NAMES = [name for name in Private.declared if name.owner.startswith(("Trainer", "transformers"))]


def rewrite(monkeypatch, cls, name, *changes):
    """Stand in for a newer release, by changing the text of one of its methods."""
    function = inspect.unwrap(getattr(cls, name))
    source = textwrap.dedent(inspect.getsource(function))
    for old, new in changes:
        assert old in source
        source = source.replace(old, new)
    scope = dict(function.__globals__)
    exec(source, scope)
    monkeypatch.setattr(cls, name, scope[name])


def stock_and_ours(build):
    rows, weights = [], []
    with told() as messages:
        for trainer in (build(), attach(build())):
            weights.append(tiny_trl.trained(trainer))
            rows.append(trainer.state.log_history[0] | trainer.evaluate())
    assert weights[0] == weights[1]
    (message,) = messages
    return *rows, message


LEARNING = {"learning_rate": 0.01, "logging_steps": 3, "max_steps": 3}


@pytest.mark.parametrize(
    ("change", "key"),
    [
        (("reward_accuracies", "wins"), "rewards/accuracies"),
        (("agg_margins.mean()", "agg_margins.max()"), "rewards/margins"),
        (("(entropy_sum / total_tokens)", "(entropy_sum / total_tokens / 0.693)"), "entropy"),
        (("per_sequence_loss.mean()", "per_sequence_loss.sum()"), "loss"),
    ],
)
def test_a_figure_that_a_newer_trl_makes_otherwise_stays_its_own(
    tmp_path, monkeypatch, change, key
):
    rewrite(monkeypatch, trl.DPOTrainer, "_compute_loss", change)
    stock, ours, message = stock_and_ours(lambda: tiny_trl.dpo(tmp_path, **LEARNING))
    assert (ours[key], ours[f"eval_{key}"]) == (stock[key], stock[f"eval_{key}"])
    assert key in message and key not in tt.read(tmp_path).total()
    assert abs(ours["eval_logps/chosen"] - stock["eval_logps/chosen"]) > 0.01


def test_a_trl_that_keeps_its_figures_elsewhere_logs_its_own(tmp_path, monkeypatch):
    def build():
        trainer = tiny_trl.dpo(tmp_path, **LEARNING)
        trainer._figures = vars(trainer).pop("_metrics")
        return trainer

    rewrite(monkeypatch, trl.DPOTrainer, "_compute_loss", ("._metrics", "._figures"))
    changes = ("._metrics", "._figures"), ("super()", "super(DPOTrainer, self)")
    rewrite(monkeypatch, trl.DPOTrainer, "log", *changes)
    stock, ours, message = stock_and_ours(build)
    for key in ("loss", "entropy", "eval_loss", "eval_rewards/margins"):
        assert ours[key] == stock[key]
    assert "stays the Trainer's own" in message


def rename(monkeypatch, cls, name):
    """Give a method another name, there and in all methods that call it."""
    for other, method in list(vars(cls).items()):
        if inspect.isfunction(method) and re.search(rf"self\.{name}\b", inspect.getsource(method)):
            rewrite(monkeypatch, cls, other, (f"self.{name}", "self._moved"))
    monkeypatch.setattr(cls, "_moved", getattr(cls, name), raising=False)
    monkeypatch.delattr(cls, name)


@pytest.fixture
def forgetful():
    for name in Private.declared:
        name.forget()
    yield
    for name in Private.declared:
        name.forget()


@pytest.mark.usefixtures("forgetful")
@pytest.mark.parametrize("name", NAMES, ids=str)
def test_each_private_name_costs_only_what_needs_it(tmp_path, monkeypatch, name):
    if name.owner == "Trainer":
        rename(monkeypatch, transformers.Trainer, name.path)
    else:
        monkeypatch.delattr(f"{name}")

    def build():
        return make(transformers.Trainer, LLAMA, tmp_path, save_strategy="steps", **LEARNING)

    with told() as messages:
        stock, ours = build(), attach(build())
        ours.compute_objective = transformers.trainer.default_compute_objective  # as a search does
        assert ours.compute_objective({"eval_loss": 2.0}) == 2
        assert tiny_trl.trained(ours) == tiny_trl.trained(stock)
    assert len(messages) == 1 and name.path in messages[0]
    assert close(ours.evaluate()["eval_loss"], LLAMA.direct_loss(ours.model, LLAMA.data()))
    logged = [trainer.state.log_history[0]["loss"] for trainer in (stock, ours)]
    is_stock = "training's figures stay" in messages[0]
    assert (logged[0] == logged[1]) == is_stock == ("loss" not in tt.read(tmp_path).total())


def test_an_error_of_ours_in_mid_run_leaves_no_part_of_the_loss_as_the_whole(tmp_path, monkeypatch):
    def build():
        trainer = make(transformers.Trainer, LLAMA, tmp_path, **LEARNING | {"logging_steps": 1})
        steps = lambda _: 1 // (trainer.state.global_step < 2)  # noqa: E731
        monkeypatch.setattr(internals, "batches_in_step", steps)
        return trainer

    stock, ours, message = stock_and_ours(build)
    assert "ZeroDivisionError" in message and ours["eval_loss"] == stock["eval_loss"]
    run = tt.read(tmp_path)
    assert run[0]["loss"] == ours["loss"] and isinstance(run.total()["loss"], tt.Undefined)
